import numpy as np
import pytest
import yaml
from support.ensemble import REQUESTS, build_repository
from support.models import add_model
from support.triton import python_model, schedule, step, write_model

import stagewise
from stagewise.cli import main

PORTS = """
input { name: "x" data_type: TYPE_FP32 dims: 2 }
output { name: "y" data_type: TYPE_FP32 dims: 2 }
"""


def run_import(folder, model, *flags):
    command = ["import", "triton", str(folder / "models"), "--model", model]
    return main([*command, "-o", str(folder / "out"), *flags])


def read(folder, name="pipeline.yaml"):
    return yaml.safe_load((folder / "out" / name).read_text())


def onnx_model(folder, config="", name="add"):
    add_model(write_model(folder / "models", name, PORTS + config) / "1/model.onnx", shape=[2])


def test_an_ensemble_is_carried_over_whole(tmp_path, capsys):
    build_repository(tmp_path / "models", onnx=True)
    assert run_import(tmp_path, "score") == 0
    assert capsys.readouterr().err == ""
    assert read(tmp_path)["inputs"] == {
        "TEXT": {"dtype": "bytes", "shape": ["batch", 1]},
        "BONUS": {"dtype": "float32", "shape": ["batch", 1], "optional": True},
    }
    nested = read(tmp_path, "ensembles/twice.yaml")
    assert nested["workers"] == {"affine_v": {"replicas": 2}}
    assert [(m["worker"], m["batch"]) for m in nested["modules"].values()] == 2 * [
        ("affine_v", {"max_size": 8, "max_wait_ms": 0.5})
    ]

    with stagewise.Pipeline(tmp_path / "out/pipeline.yaml") as pipeline:
        one, three = map(pipeline.infer, REQUESTS)
        with pytest.raises(stagewise.ModuleError, match="told to fail"):
            pipeline.infer({"TEXT": [[b"fail"]]})
    # Version 1 adds 10. The newest that the policy serves, version 2, adds 200.
    assert one["TOTAL"].tolist() == [[2 * (5 + 2 + 2 * 210)]]
    assert three["COUNTS"].tolist() == [[6, 1], [0, 0], [11, 3]]
    assert three["TOTAL"].tolist() == [[855], [842], [871]]
    assert three["ECHO"].tolist() == np.tile(REQUESTS[1]["TEXT"], 2).tolist()


def test_whatever_is_not_carried_over_is_listed(tmp_path, capsys):
    config = """
    max_batch_size: 4
    dynamic_batching { preferred_batch_size: [2, 4] }
    instance_group [{ count: 3 kind: KIND_GPU gpus: [1, 0] rate_limiter { priority: 1 } }]
    parameters [
      { key: "intra_op_thread_count" value { string_value: "3" } },
      { key: "execution_mode" value { string_value: "1" } }
    ]
    response_cache { enable: true }
    from_the_future < colour: BLUE; weight: 1.5e3f >
    output { name: "z" data_type: TYPE_FP32 dims: 2 label_filename: "labels.txt" }
    """
    onnx_model(tmp_path, config)
    assert run_import(tmp_path, "add") == 0
    losses = [line.removeprefix("  - ") for line in capsys.readouterr().err.splitlines()[1:]]
    assert sorted(losses) == [
        "add: dynamic_batching.preferred_batch_size",
        "add: from_the_future",
        "add: instance_group.rate_limiter",
        "add: its 3 instance(s) on cuda:0; a worker has one device",
        "add: output.label_filename",
        "add: parameter execution_mode = 1",
        "add: response_cache",
    ]
    text = (tmp_path / "out/pipeline.yaml").read_text()
    assert all(f"# - {loss}\n" in text for loss in losses)
    assert read(tmp_path)["workers"] == {"add": {"replicas": 3, "device": "cuda:1", "threads": 3}}


@pytest.mark.parametrize(
    ("config", "body", "reason"),
    [
        ('platform: "tensorrt_plan"', "pass", "its backend is tensorrt"),
        ("sequence_batching { iterative_sequence: true }", "pass", "it uses iterative_sequence"),
        ("", "request.get_response_sender()", "the adapter lacks get_response_sender"),
        ('input { name: "r" allow_ragged_batch: true }', "pass", "it takes ragged batches"),
        ("", "pb_utils.InferenceRequest()", "the adapter lacks InferenceRequest"),
        ("", "request.parameters().to_dlpack()", "the adapter lacks parameters, to_dlpack"),
    ],
)
def test_what_cannot_run_here_is_a_marked_remote_module(tmp_path, capsys, config, body, reason):
    write_model(tmp_path / "models", "far", PORTS + config, {"1/model.py": python_model(body)})
    assert run_import(tmp_path, "far") == 0
    assert (
        f"far: stays on Triton, at ${{TRITON_ADDRESS}}, because {reason}" in capsys.readouterr().err
    )
    assert f"  # REMOTE: {reason}.\n  far:" in (tmp_path / "out/pipeline.yaml").read_text()
    module = read(tmp_path)["modules"]["far"]
    assert module["remote"] == {"target": "${TRITON_ADDRESS}", "model": "far"}
    assert module["outputs"] == {"y": {"dtype": "float32", "shape": [2]}}


def test_a_model_that_completes_its_configuration_sees_no_token(tmp_path, monkeypatch):
    methods = """
    @staticmethod
    def auto_complete_config(config):
        import os
        name = os.environ.get("STAGEWISE_TOKEN", "hidden")
        config.add_output({"name": name, "data_type": "TYPE_FP32", "dims": [2]})
        return config
    """
    write_model(tmp_path / "models", "m", PORTS, {"1/model.py": python_model("pass", methods)})
    monkeypatch.setenv("STAGEWISE_TOKEN", "s3cret")
    assert run_import(tmp_path, "m") == 0
    assert list(read(tmp_path)["outputs"]) == ["y", "hidden"]


def test_adapted_models_keep_their_neighbours_apart_and_are_finalized(tmp_path):
    methods = """
    @staticmethod
    def auto_complete_config(config):
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [2]})
        return config

    def finalize(self):
        open(pb_utils.get_model_dir() + "/finalized", "w").close()
    """
    body = """
    import for_all_versions, helpers
    assert for_all_versions.FACTOR == helpers.FACTOR
    return {name: read("x") * helpers.FACTOR for name in request.requested_output_names()}
    """
    for name, factor in (("inputs", 3), ("no", 5)):
        files = {"1/model.py": python_model(body, methods), "1/helpers.py": f"FACTOR = {factor}"}
        files["for_all_versions.py"] = files["1/helpers.py"]
        write_model(tmp_path / "models", name, "", files)
    steps = step("inputs", {"x": "x"}, {"y": "$t"}), step("no", {"x": "$t"}, {"y": "y"})
    write_model(tmp_path / "models", "both", PORTS + schedule(*steps))
    assert run_import(tmp_path, "both") == 0
    with stagewise.Pipeline(tmp_path / "out/pipeline.yaml", mode="serial") as pipeline:
        assert pipeline.infer({"x": [1, 2]})["y"].tolist() == [15, 30]
    assert len(list(tmp_path.glob("models/*/1/finalized"))) == 2


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([step("adds", {"x": "x"}, {"y": "y"})], "config.pbtxt:7: there is no model 'adds'"),
        ([step("add", {"x": "x"}, {"y": "y"}, 7)], "has no version 7; it has: 1"),
        ([step("add", {"x": "t"}, {"y": "y"})], "reads 't', which nothing writes"),
        ([step("add", {"x": "y"}, {"y": "y"})], "wait on a cycle: add"),
        ([step("add", {"x": "x"}, {"y": "t"})], "no step writes the output 'y'"),
        ([step("add", {"X": "x"}, {"y": "y"})], "'add' has no input 'X'; it has: x"),
        ([step("add", {}, {"y": "y"})], "'add' needs its input 'x'"),
        (2 * [step("add", {"x": "x"}, {"y": "y"})], "'y' is written twice"),
        ([step("all", {"x": "x"}, {"y": "y"})], "contains itself: all > all"),
        (["step { model_name: 3 }"], "model_name must be text"),
        (["step: 3"], "step must be a block"),
        (["step { model_name }"], "config.pbtxt:7: expected ':' or '{', but found '}'"),
    ],
)
def test_a_broken_ensemble_is_explained(tmp_path, capsys, steps, message):
    onnx_model(tmp_path)
    write_model(tmp_path / "models", "all", "\n" + PORTS.lstrip() + schedule(*steps))
    assert run_import(tmp_path, "all") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_no_file_is_overwritten_unasked(tmp_path, capsys):
    build_repository(tmp_path / "models", onnx=True)
    mine = tmp_path / "out/ensembles/twice.yaml"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert run_import(tmp_path, "score") == 2
    assert f"would overwrite {mine}" in capsys.readouterr().err
    assert (mine.read_text(), list((tmp_path / "out").iterdir())) == ("mine", [mine.parent])
    assert run_import(tmp_path, "score", "--force") == 0
    assert read(tmp_path, "ensembles/twice.yaml")["name"] == "twice"
