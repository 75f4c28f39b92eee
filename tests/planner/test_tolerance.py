"""`tune --tolerance`. Real models give the errors; the search's tests make up the times."""

import json
from itertools import chain, cycle, repeat
from math import inf

import numpy as np
import onnxruntime
import pytest
from support.models import matmul_model

from stagewise import Pipeline
from stagewise.cli import main
from stagewise.executor.config.loader import load_graph
from stagewise.tuning import engines
from stagewise.tuning.accuracy import error_of
from stagewise.tuning.engines import Choice, EngineSearch
from stagewise.tuning.rewrite import PipelineFile

OPENVINO, INT8 = Choice("openvino"), Choice(precision="int8")
SECONDS = {Choice(): 4.0, OPENVINO: 2.0, INT8: 1.0}
RNG = np.random.default_rng(0)
ROWS = list(RNG.normal(size=(24, 1, 64)).astype(np.float32))
# The first row of weights is zero, so this value only ruins the scale of the others.
SPIKE = np.where(np.arange(64) == 0, np.float32(1e4), ROWS[0])


@pytest.fixture
def config(tmp_path):
    weights = RNG.normal(size=(64, 64)).astype(np.float32)
    weights[0] = 0
    matmul_model(tmp_path / "m.onnx", weights)
    (tmp_path / "inner.yaml").write_text(
        "modules: {m: {onnx: m.onnx, inputs: {x: inputs.x}}}\noutputs: {y: m.y}"
    )
    (tmp_path / "p.yaml").write_text(
        "modules:\n  a: {onnx: m.onnx, inputs: {x: inputs.x}, engine: openvino, precision: int8}\n"
        "  b: {pipeline: inner.yaml, inputs: {x: a.y}}\noutputs: {y: b.y}"
    )
    return tmp_path / "p.yaml"


@pytest.fixture
def search(config, monkeypatch):
    file, draft, chosen = PipelineFile(config, "p", config.parent), config.with_stem("draft"), {}

    def start(choices):
        draft.write_text(file.format((), choices=choices))
        chosen[pipeline := Pipeline(draft, mode="serial", optimize=False)] = choices
        return pipeline

    monkeypatch.setattr(engines, "_candidates", lambda say: [OPENVINO, INT8])

    def run(rows, tolerance, seconds=SECONDS.get):
        def time(self, pipeline, *_):
            return {"a": 2 * seconds(chosen[pipeline]["a"]), "b/m": seconds(chosen[pipeline]["b"])}

        monkeypatch.setattr(EngineSearch, "_time", time)
        graph, requests = load_graph(config, mode="serial"), [{"x": row} for row in rows]
        choices, report = EngineSearch(graph, start, requests, tolerance, 0, print).run()
        return list(choices.values()), "\n".join(report)

    return run


def test_the_fastest_within_the_tolerance_is_chosen_and_reported(search):
    choices, report = search(ROWS, 0.1)
    assert choices == [INT8, INT8]
    assert "a: onnxruntime in int8, 4.00 times as fast, error 0.0" in report
    assert "On 12 samples that the search did not use" in report and "few" not in report
    assert search(ROWS, 1e-4)[0] == [OPENVINO, OPENVINO]


def test_a_machine_that_was_busy_at_first_makes_no_choice_look_faster(search):
    times = chain([2.0] * 2, repeat(1.0))
    assert search(ROWS[:2], 0.1, lambda choice: next(times))[0] == [Choice(), Choice()]


def test_a_choice_that_is_faster_only_now_and_then_is_not_taken(search):
    times = cycle([0.5, 0.5, 0.5, 1.0, 1.0])
    choices = search(ROWS[:2], 0.1, lambda choice: 1.0 if choice == Choice() else next(times))[0]
    assert choices == [Choice(), Choice()]


def test_one_disturbed_measurement_does_not_rule_a_choice_out(search):
    times = chain([9.0], repeat(1.0))
    choices = search(ROWS[:2], 0.1, lambda choice: next(times) if choice == INT8 else 4.0)[0]
    assert choices == [INT8, INT8]


def test_the_tolerance_is_for_all_choices_together(search, capsys):
    search(ROWS[:1], 0.1)
    said = capsys.readouterr().out.splitlines()
    first, both = (float(line.split()[-1]) for line in said if "int8" in line)
    assert first < both
    assert search(ROWS[:1], (first + both) / 2)[0] == [INT8, OPENVINO]


def test_a_choice_that_fails_on_a_sample_that_the_search_did_not_use_is_taken_back(search):
    choices, report = search([*ROWS, SPIKE], 0.1)
    assert choices[0] == OPENVINO
    assert "a: onnxruntime in int8 was taken back: in the check, output 'y' has an error" in report


def test_a_model_in_ort_format_keeps_the_defaults(search, config, capsys):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(config.with_name("m.ort"))
    onnxruntime.InferenceSession(config.with_name("m.onnx"), options)
    config.with_name("m.ort").replace(config.with_name("m.onnx"))
    config.write_text(config.read_text().replace(", engine: openvino, precision: int8", ""))
    assert search(ROWS[:2], 0.1)[0] == [Choice(), Choice()]
    assert "ORT format takes no other `engine`" in capsys.readouterr().out


def test_copies_of_a_sample_count_once(search):
    report = search([ROWS[0].copy() for _ in range(30)], 0.1)[1]
    assert "Too few samples to trust: 1 different request" in report
    assert "No sample is left to check this on" in report


def test_without_a_tolerance_both_keys_are_kept(config):
    text = PipelineFile(config, "p", config.parent).format(())
    assert "engine: openvino" in text and "precision: int8" in text


def test_the_command_takes_a_file_of_samples_and_writes_what_keeps_the_tolerance(
    config, capfd, monkeypatch
):
    monkeypatch.setattr(engines, "_candidates", lambda say: [INT8])
    monkeypatch.setattr(engines, "_LEAST_SHARE", 0)
    monkeypatch.setattr("stagewise.tuning.search.cpu_budget", lambda: 1)
    monkeypatch.setenv("STAGEWISE_MEASURE_S", "0")
    config.write_text(
        config.read_text().replace("pipeline: inner.yaml", "python: 'f.py:f', outputs: [y]")
    )
    config.with_name("f.py").write_text("def f(x): return x")
    samples, out = config.with_name("samples.jsonl"), config.with_stem("out")
    samples.write_text("\n".join(json.dumps({"x": row.tolist()}) for row in ROWS[:4]))
    flags = ["--tolerance", "1e-4", "--seconds", "0.01", "--trials", "1"]
    assert main(["tune", str(config), "-o", str(out), "--jsonl", str(samples), *flags]) == 0
    said = capfd.readouterr()
    assert "warning: Too few samples" in said.err
    assert "a: onnxruntime in int8 is left out: output 'y' has an error of" in said.err
    assert "a: onnxruntime in float32, the default" in said.out
    assert "precision:" not in out.read_text() and "tolerance of 0.0001" in out.read_text()


@pytest.mark.parametrize(
    "given, right, error",
    [
        ([[3, 4.5], [300, 400]], [[3.0, 4], [300, 400]], 0.1),
        ([0.0, 1.5], [0.0, 1], 0.5),
        (1.5, 1.0, 0.5),
        ([1e-9], [0.0], inf),
        ([[np.nan, -inf, 3]], [[np.nan, -inf, 2]], 0.5),
        ([[np.nan, 1]], [[1.0, 1]], inf),
        ([1001], [1000], inf),
        (["a"], ["a"], 0),
        ([1.0, 1], [1.0], inf),
        ([], [], 0),
    ],
)
def test_the_error_of_an_output(given, right, error):
    given, right = np.array(given), np.array(right)
    assert error_of({"y": given}, {"y": right}) == (error, "y")
    assert error_of({"y": [right, given]}, {"y": [right, right]}) == (error, "y")
    assert error_of({}, {"y": right}) == error_of({"y": []}, {"y": [right]}) == (inf, "y")
