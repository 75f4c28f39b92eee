"""What is refused at load, and what the commands say of a `generate` module."""

import numpy as np
import onnx
import pytest
from support.decoders import build_decoder, llm, tokens_of, write_export

import stagewise
from stagewise.cli import main
from stagewise.executor.backends.generate.export import read_export


def with_embeddings(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("image_features", 1, [1]))


def with_fixed_cache(graph):
    graph.input[-1].type.tensor_type.shape.dim[2].dim_value = 64


def without_presents(graph):
    del graph.output[1:]


def without_logits(graph):
    del graph.output[0]


def without_cache(graph):
    for port in list(graph.input[4:]):
        empty = np.zeros((1, 2, 0, 16), np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(empty, port.name))
        graph.input.remove(port)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_embeddings, "input 'image_features', which is no part of a token loop"),
        (with_fixed_cache, "with any number of tokens"),
        (without_presents, "has no output 'present.0.key'"),
        (without_logits, "gives `logits`"),
        (without_cache, "no key-value cache"),
    ],
)
def test_a_decoder_that_cannot_be_run_is_refused(start, change, reason):
    change((model := build_decoder("merged")).graph)
    with pytest.raises(stagewise.ConfigError, match=reason):
        start("merged", files={"model": model})


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"files": {"config": None}}, "no genai_config.json or config.json"),
        ({"files": {"config": {"eos_token_id": "2"}}}, "cannot be used"),
        ({"files": {"config": {"suppress_tokens": [259]}}}, "suppresses token 259"),
        ({"files": {"tokenizer": None}}, "no tokenizer.json"),
        ({"files": {"tokenizer": {"model": 1}}}, "tokenizer.json cannot be read"),
        ({"files": {"tokenizer_config": {"chat_template": "{% if"}}}, "template cannot be read"),
        ({"files": {"tokenizer_config": None}}, "no chat template"),
        ({"options": {"model": "onnx/decoder_merged.onnx"}}, "did you mean"),
        ({"options": {"cache": 1}}, "did you mean 'cache_mb'"),
        ({"options": {"cache_mb": 0}}, "above 0"),
        ({"args": {"temperature": -1}}, "`temperature`"),
        ({"args": {"max_token": 1}}, "did you mean 'max_tokens'"),
        ({"inputs": {"seed": "inputs.seed"}}, "needs one of the inputs"),
        ({"batch": {"max_size": 2}}, "it is a generator"),
    ],
)
def test_mistakes_in_the_folder_or_the_file_are_named(start, keys, reason):
    with pytest.raises(stagewise.ConfigError, match=reason):
        start("merged", **keys)


def test_a_logit_that_is_no_number_fails_only_its_request(start, steps):
    model = build_decoder("grouped")
    (words,) = (each for each in model.graph.initializer if each.name == "words")
    table = onnx.numpy_helper.to_array(words).copy()
    table[256] = np.nan
    words.CopyFrom(onnx.numpy_helper.from_array(table, "words"))
    pipeline, good = start(files={"model": model}), {"input_ids": [1, 2], "max_tokens": 5}
    expected = tokens_of(pipeline.infer(good))
    ticket = pipeline.run({"input_ids": [3, 256]})
    assert tokens_of(pipeline.infer(good)) == expected
    with pytest.raises(stagewise.ModuleError, match="logit of nan"):
        pipeline.get_output(ticket)


def test_plan_gives_it_a_worker_with_cores(bench, capfd):
    path = bench.write(**llm(write_export(bench.folder / "model")))
    assert main(["plan", str(path)]) == 0
    text = capfd.readouterr().out
    assert "worker 'llm' takes 16 calls at once: they share each step" in text
    assert "its share of" in text


def test_whisper_takes_turns_and_attends_to_each_requests_own_states(bench, steps):
    module = {
        "generate": "hf://Xenova/whisper-tiny",
        "inputs": {"encoder_hidden_states": "inputs.states"},
        "args": {"prompt": "<|en|><|transcribe|><|notimestamps|>", "max_tokens": 3},
    }
    outputs = {"token": "asr.token", "prompt_tokens": "asr.prompt_tokens"}
    pipeline = bench.start({"asr": module}, outputs, mode="serial")
    assert pipeline.describe()["modules"]["asr"]["concurrency"] == 16
    noise = np.random.default_rng(0).normal(size=(1, 20, 384)).astype(np.float32)
    requests = [{"states": noise * 3}, {"states": np.zeros((9, 384), np.float32)}]
    alone = [tokens_of(pipeline.infer(request)) for request in requests]
    together = steps.together(pipeline, requests)
    assert [tokens_of(result) for result in together] == alone
    assert alone[0] != alone[1]
    assert together[0]["prompt_tokens"] == 4
    assert {tuple(step) for step in steps.fed} == {(4,), (1,)}
    with pytest.raises(stagewise.InputError, match=r"must be \[1, frames, 384\]"):
        pipeline.infer({"states": np.concatenate([noise, noise])})


def test_files_saved_on_windows_read_the_same(tmp_path):
    write_export(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages }}\nassistant:")
    clean = read_export(str(tmp_path / "model"))
    for path in (tmp_path / "model").glob("*.j*"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_export(str(tmp_path / "model")) == clean


def test_an_empty_config_is_not_taken_for_one_with_no_end_tokens(tmp_path):
    (write_export(tmp_path / "model") / "generation_config.json").touch()
    with pytest.raises(stagewise.ConfigError, match=r"generation_config\.json .* is not JSON"):
        read_export(str(tmp_path / "model"))
