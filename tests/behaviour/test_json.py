"""`dtype: json`: plain Python at both ends, exact, and nobody shares a copy."""

import numpy as np
import pytest
from support.behaviour import MODES, Bench, in_both_modes, module

import stagewise

JSON = {"dtype": "json"}
MANY = {"dtype": "json", "sequence": True}
VALUES = {
    "dict": {"role": "user", "naïve 猫 😀": [1, 2.5, True, None, {"file": "\0\n"}], "": {}},
    "empty dict": {},
    "empty list": [],
    "ragged list": [[1], [], ["a", None]],
    "text that looks like JSON": '{"a": 1}',
    "the word null": "null",
    "false": False,
    "zero": 0,
    "numbers": [1.0, -0.0, 1e308, 5e-324, 2**64 + 1, -(10**3999)],
    "large": [{"id": n, "text": "é" * 50} for n in range(5000)],
}


def passing(function="wrap", source="inputs.x", **keys):
    return module(function, {"x": source}, outputs={"y": JSON}, **keys)


@pytest.fixture(scope="module", params=MODES)
def shared(request, tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("json"))
    modules = {
        "a": passing(worker="one"),
        "b": passing(source="a.y", worker="two"),
        "kind": module("type_name", {"x": "b.y"}, worker="one"),
        "each": passing(source="inputs.many", for_each=["x"], worker="two"),
        "whole": module("wrap", {"x": "each.y"}, outputs={"y": MANY}, worker="one"),
        "made": passing("evaluate", "inputs.code", worker="one"),
    }
    inputs = {"x": JSON, "many": MANY, "code": {"dtype": "string"}}
    yield bench.start(
        modules,
        {name: f"{name}.y" for name in modules} | {"straight": "inputs.x"},
        inputs={name: port | {"optional": True} for name, port in inputs.items()},
        workers={"one": {}, "two": {}},
        mode=request.param,
    )
    bench.close()


@pytest.mark.parametrize("name", VALUES)
def test_a_value_arrives_exact(shared, name):
    value = VALUES[name]
    result = shared.infer({"x": value})
    assert repr(result["b"]) == repr(result["straight"]) == repr(value)
    assert result["kind"] == type(value).__name__


def test_none_is_absence(shared):
    assert shared.infer({"x": None}).keys() == {"kind"}


@pytest.mark.parametrize("values", [[], [{}], list(VALUES.values())], ids=len)
def test_for_each_runs_over_a_sequence(shared, values):
    assert repr(shared.infer({"many": values})["whole"]) == repr(values)


def test_numpy_values_become_numbers_and_lists(shared):
    code = "{'y': {'box': np.eye(2, dtype='u1'), 'p': np.float32(0.5), 'ok': (np.True_,)}}"
    made = shared.infer({"code": code})["made"]
    assert repr(made) == repr({"box": [[1, 0], [0, 1]], "p": 0.5, "ok": [True]})
    assert shared.infer({"x": np.arange(3)})["b"] == [0, 1, 2]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("{'y': {'p': [np.nan]}}", r"output 'y' must be json, but has NaN at \['p'\]\[0\]"),
        ("{'role': 'user'}", r"a dict is read by output name, so return \{'y': VALUE\}"),
        ("{'y': None}", "no value for output 'y'"),
    ],
)
def test_a_bad_result_fails_only_its_request(shared, code, cause):
    with pytest.raises(stagewise.ModuleError, match=cause):
        shared.infer({"code": code})
    assert shared.infer({"code": "[1]"})["made"] == [1]


@pytest.mark.parametrize("padding", [0, 100_000])
def test_each_fetch_has_its_own_copy(shared, padding):
    sent = {"marks": [], "padding": " " * padding}
    ticket = shared.run({"x": sent})
    sent["marks"].append("caller")
    first = shared.get_output(ticket)
    first["b"]["marks"].append("first")
    assert first["straight"]["marks"] == shared.get_output(ticket)["b"]["marks"] == []


def test_a_request_id_tells_values_apart(shared):
    ticket = shared.run({"x": {"n": 1}}, request_id="once")
    assert shared.run({"x": {"n": np.int8(1)}}, request_id="once") == ticket
    with pytest.raises(stagewise.InputError):
        shared.run({"x": {"n": True}}, request_id="once")


@in_both_modes
def test_steps_of_one_task_have_their_own_copies(bench, mode):
    modules = {
        "source": passing(worker="one"),
        "left": passing("tamper", "source.y", args={"mark": "left"}, worker="one"),
        "right": passing("tamper", "source.y", args={"mark": "right"}, worker="one"),
        "last": passing("tamper", "right.y", args={"mark": "last"}, worker="one"),
    }
    outputs = {name: f"{name}.y" for name in modules}
    pipeline = bench.start(modules, outputs, inputs={"x": JSON}, workers={"one": {}}, mode=mode)
    assert len(pipeline.stats()["stages"]) < len(modules)
    marks = {name: y["marks"] for name, y in pipeline.infer({"x": {"marks": []}}).items()}
    assert marks == {"source": [], "left": ["left"], "right": ["right"], "last": ["right", "last"]}


@in_both_modes
@pytest.mark.parametrize("padding", [0, 100_000])
def test_a_batch_joins_only_calls_with_equal_json(bench, mode, padding):
    inputs = {"x": "inputs.x", "options": "inputs.options"}
    batch = {"max_size": 4, "max_wait_ms": 200}
    pipeline = bench.start(
        {"a": module("scale_by_options", inputs, args=bench.args, batch=batch)},
        inputs={"x": {"dtype": "int64", "shape": [-1]}, "options": JSON},
        mode=mode,
    )
    factors = [2, 2, 3, 2, 3, 3, 2, 2]
    requests = [{"x": [1], "options": {"by": by, "padding": " " * padding}} for by in factors]
    assert [result["y"].tolist() for result in pipeline.map(requests)] == [[by] for by in factors]
    assert len(bench.lines("batches")) < len(factors)


def test_a_json_output_cannot_be_batched(bench):
    with pytest.raises(stagewise.ConfigError, match="cannot be batched: output 'y' is a scalar"):
        bench.start({"a": passing(batch={"max_size": 4})}, mode="serial")


def test_for_each_over_rows_gives_a_sequence(bench):
    modules = {"a": passing(for_each=["x"]), "b": passing(source="a.y", for_each=["x"])}
    pipeline = bench.start(modules, inputs={"x": {"shape": [-1, 2]}}, mode="serial")
    assert pipeline.describe()["outputs"]["y"]["sequence"] is True
    assert pipeline.infer({"x": [[1, 2], [3, 4]]})["y"] == [[[1, 2]], [[3, 4]]]
    assert pipeline.infer({"x": np.zeros((0, 2))})["y"] == []


def test_a_nested_pipeline_gives_its_type_to_untyped_ports(bench):
    inner = {"a": passing(), "b": module("type_name")}
    bench.write(inner, {"y": "a.y", "kind": "b.y"}, "inner", inputs={"x": JSON})
    modules = {
        "one": {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x"}},
        "each": {"pipeline": "inner.yaml", "inputs": {"x": "inputs.many"}, "for_each": ["x"]},
        "untyped": module("type_name", {"x": "one.y"}),
        "tensor": {"pipeline": "inner.yaml", "inputs": {"x": "untyped.y"}},
    }
    outputs = {"one": "one.y", "each": "each.y", "kind": "tensor.kind"}
    pipeline = bench.start(modules, outputs, mode="serial")
    assert pipeline.describe()["modules"]["untyped"]["inputs"]["x"]["dtype"] == "json"
    result = pipeline.infer({"x": {"a": [1]}, "many": [{"b": 2}, [3]]})
    assert result == {"one": {"a": [1]}, "each": [{"b": 2}, [3]], "kind": "str"}


def test_a_fallback_may_be_json_or_a_tensor(bench):
    inputs = {"x": JSON | {"optional": True}, "other": {"dtype": "int64"}}
    modules = {"a": module("type_name", {"x": ["inputs.x", "inputs.other"]})}
    pipeline = bench.start(modules, inputs=inputs, mode="serial")
    assert pipeline.infer({"x": {}, "other": 1})["y"] == "dict"
    assert pipeline.infer({"other": 1})["y"] == "ndarray"


@pytest.mark.parametrize(
    ("default", "value"),
    [
        ({"top_k": 5, "stop": ["a", None]}, {"top_k": 5, "stop": ["a", None]}),
        ([], []),
        ({"file": "a.txt", "line": 1}, {"file": "a.txt", "line": 1}),
        ([{"file": "a.txt"}], [{"file": "a.txt"}]),
        ({"file": "value.json"}, {"file": "é.txt"}),
    ],
)
def test_defaults_and_warm_up_samples(bench, default, value):
    (bench.folder / "value.json").write_text('{"file": "é.txt"}\r\n', "utf-8-sig")
    inputs = {"x": JSON | {"default": default}}
    pipeline = bench.start({"a": passing()}, inputs=inputs, warmup=[{"x": default}], mode="serial")
    assert pipeline.infer({})["y"] == value


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"default": {"file": "a.txt"}}, "a.txt.*itself, put it in a JSON file"),
        ({"default": {"file": "stages.py"}}, "stages.py is not valid JSON"),
        ({"default": [float("inf")]}, r"an infinite number at \[0\]"),
        ({"shape": [2]}, "a json value has no shape"),
    ],
)
def test_mistakes_in_a_file(bench, keys, cause):
    with pytest.raises(stagewise.ConfigError, match=cause):
        bench.start({"a": passing()}, inputs={"x": JSON | keys}, mode="serial")
