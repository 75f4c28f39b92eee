"""The `torch` kind, on small models in both of its formats."""

import collections
import dataclasses
import warnings
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import Loaded, floats, inspect, load
from torch import Tensor

import stagewise
from stagewise.backends import Resources, TensorType

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

X = np.array([[1, 2], [4, 3]], np.float32)
ROWS = {0: torch.export.Dim("rows", max=8)}
in_both_formats = pytest.mark.parametrize("form", ["exported", "scripted"])


class Extremes(NamedTuple):
    low: Tensor
    high: Tensor


torch.utils._pytree._register_namedtuple(Extremes, serialized_type_name="Extremes")


class Pair(torch.nn.Module):
    def forward(self, input, Shift):
        return input + Shift, input - Shift


class Keyed(torch.nn.Module):
    def forward(self, x):
        return {"twice": x * 2, "total": x.sum(1)}


class Named(torch.nn.Module):
    def forward(self, x):
        return Extremes(x.amin(1), x.amax(1))


class Writer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x.mul_(2), self.calls.add_(1)


@pytest.fixture
def save(tmp_path):
    def save(model, form, *examples, **keys):
        path = tmp_path / f"{type(model).__name__}.{form}"
        if form == "scripted":
            torch.jit.script(model).save(path)
        else:
            examples = examples or (torch.tensor(X),)
            with open(path, "wb") as file:
                torch.export.save(torch.export.export(model, examples, **keys), file)
        return path

    return save


def lists(outputs):
    return {name: value.tolist() for name, value in outputs.items()}


@in_both_formats
def test_results_by_position_are_numbered_or_named(save, form):
    path = save(Pair(), form, torch.ones(2), torch.ones(2))
    given = {"Shift": floats(1, 2), "input": floats(10, 20)}
    assert lists(load("torch", path).run(given)) == {"0": [11, 22], "1": [9, 18]}
    assert lists(load("torch", path, outputs=["1"]).run(given, ["1"])) == {"1": [9, 18]}
    named = load("torch", path, outputs=["sum", "gap"], options={"inputs": ["Shift", "b"]})
    assert lists(named(b=floats(1, 2), Shift=floats(10, 20))) == {"sum": [11, 22], "gap": [9, 18]}
    own_names = load("torch", path, options={"inputs": ["Shift", "input"]})
    assert lists(own_names.run(given))["1"] == [9, 18]
    with pytest.raises(stagewise.ConfigError, match=r"gives 2 output.*`outputs` has 1"):
        inspect("torch", path, outputs=["sum"])
    with pytest.raises(stagewise.ConfigError, match="has 3 names, but the model takes: input, Sh"):
        inspect("torch", path, options={"inputs": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("layer", "name"), [(torch.nn.Dropout(), "dropout"), (torch.nn.BatchNorm1d(2), "batch norm")]
)
def test_an_export_in_training_mode_is_refused(save, layer, name):
    with pytest.raises(stagewise.ConfigError, match=f"training mode, so its {name}"):
        inspect("torch", save(layer, "exported"))
    assert load("torch", save(layer.eval(), "exported")).run({"input": X})["0"] == pytest.approx(
        X, 1e-4
    )


@in_both_formats
def test_results_with_names_are_matched_by_them(save, form):
    keyed = load("torch", save(Keyed(), form), outputs=["total", "twice"])
    assert lists(keyed(x=X)) == {"total": [3, 7], "twice": [[2, 4], [8, 6]]}
    path = save(Named(), form)
    for outputs in ([], ["high", "low"]):
        assert lists(load("torch", path, outputs=outputs)(x=X)) == {"low": [1, 3], "high": [2, 4]}
    with pytest.raises(stagewise.ConfigError, match="no output 'hihg'"):
        inspect("torch", path, outputs=["hihg", "low"])


def test_an_exported_result_class_need_not_be_imported(save, monkeypatch):
    @dataclasses.dataclass
    class Result:
        scores: Tensor
        unused: Tensor | None
        extremes: Extremes

    class Classy(torch.nn.Module):
        def forward(self, x):
            return Result(x * 2, None, Extremes(x.amin(1), x.amax(1)))

    torch.export.register_dataclass(Result, serialized_type_name="elsewhere.Result")
    path = save(Classy(), "exported")
    for name in ("elsewhere.Result", "Extremes"):
        monkeypatch.delitem(torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE, name)
    assert lists(load("torch", path)(x=X)) == {
        "scores": [[2, 4], [8, 6]],
        "extremes_low": [1, 3],
        "extremes_high": [2, 4],
    }


@in_both_formats
def test_nested_tuples_are_flattened(save, form):
    class Nested(torch.nn.Module):
        def forward(self, x):
            return (x + 1, (x + 2, x + 3)), x + 4

    model = load("torch", save(Nested(), form, torch.ones(1)), outputs=list("abcd"))
    assert lists(model(x=floats(0))) == {"a": [1], "b": [2], "c": [3], "d": [4]}


def test_a_script_has_the_types_that_are_declared(save):
    outputs = {"total": TensorType("int64", ("n",))}
    model = load("torch", save(Keyed(), "scripted"), outputs=outputs)
    assert model.signature.outputs == {"total": TensorType("int64", ("n",), False)}
    with pytest.raises(stagewise.InputError, match="'total' must be int64, but is float32"):
        model(x=X)


def test_a_late_replica_does_not_load_a_changed_file(save):
    spec, signature = inspect("torch", path := save(Named(), "scripted"))
    save(Pair(), "scripted").replace(path)
    with pytest.raises(stagewise.ConfigError, match="has changed since it was loaded"):
        Loaded(spec, signature)


def test_an_exported_signature_is_read_and_enforced(save):
    path = save(Keyed(), "exported", dynamic_shapes=(ROWS,))
    model = load("torch", path)
    assert model.signature.inputs == {"x": TensorType("float32", ("m_x_0", 2), False)}
    assert model.signature.outputs["total"] == TensorType("float32", ("m_x_0",), False)
    assert model(x=X[:1])["total"].tolist() == [3]
    with pytest.raises(stagewise.InputError, match="input 'x' must be float32, but is float64"):
        model(x=X.astype(float))
    with pytest.raises(Exception, match="<= 8"):
        model(x=np.ones((9, 2), np.float32))
    with pytest.raises(stagewise.ConfigError, match="'total' is declared int64"):
        inspect("torch", path, outputs={"total": TensorType("int64")})


def test_exported_arguments_may_be_nested_constant_or_keywords(save):
    class Mixed(torch.nn.Module):
        def forward(self, parts, times, count, *, bias, unused=None):
            total = (parts["b"] - parts["a"][0]) * times + bias
            return collections.OrderedDict(y=(total.to(torch.bfloat16), count + 1), nothing=None)

    parts = {"b": torch.ones(1), "a": [torch.ones(1)]}
    free = {"count": torch.export.Dim.DYNAMIC, "parts": {"b": None, "a": [None]}}
    keys = {"unused": None, "bias": torch.ones(1, dtype=torch.bfloat16)}
    shapes = dict.fromkeys(("times", *keys)) | free
    model = load(
        "torch", save(Mixed(), "exported", parts, 3, 5, kwargs=keys, dynamic_shapes=shapes)
    )
    bias = np.array([0.5], ml_dtypes.bfloat16)
    outputs = model(parts_a_0=floats(1), parts_b=floats(5), count=np.array(6), bias=bias)
    assert lists(outputs) == {"y_0": [12.5], "y_1": 7}
    assert outputs["y_0"].dtype == ml_dtypes.bfloat16


def test_a_script_takes_numbers_text_lists_and_defaults(save):
    class Mixed(torch.nn.Module):
        def forward(self, xs: list[Tensor], words: list[str], bias: Tensor | None, times: int = 2):
            total = torch.stack(xs).sum(0) * times
            return total if bias is None else total + bias, [word + "!" for word in words]

    model = load("torch", save(Mixed(), "scripted"))
    given = {"xs": [floats(1), floats(2)], "words": np.array(["é"], object)}
    assert lists(model(**given)) == {"0": [6], "1": ["é!"]}
    assert model(**given, bias=floats(1), times=np.array(3))["0"].tolist() == [10]
    with pytest.raises(stagewise.InputError, match=r"input 'words' .* is missing"):
        model(xs=given["xs"])


def test_a_script_may_take_a_dict_and_give_a_list(save):
    class Lists(torch.nn.Module):
        def forward(self, named: dict[str, Tensor]):
            return [named["a"] - named["b"], named["a"]]

    path, given = save(Lists(), "scripted"), {"b": floats(1), "a": floats(5)}

    def run(*outputs):
        return load("torch", path, inputs=("b", "a"), outputs=outputs).run(given)

    assert [each.tolist() for each in run()["0"]] == [[4], [5]]
    assert lists(run("gap", "a")) == {"gap": [4], "a": [5]}
    assert lists(run("1")) == {"1": [5]}
    with pytest.raises(stagewise.InputError, match="gave 2 tensors for 1 outputs"):
        run("gap")


def test_a_script_runs_in_evaluation_mode(save):
    model = load("torch", save(torch.nn.Dropout(0.9), "scripted"))
    assert model(input=X)["0"].tolist() == X.tolist()


def test_the_thread_budget_is_kept(save):
    path = save(Keyed(), "exported")
    for threads in (2, 1):
        load("torch", path, resources=Resources(threads))(x=X)
        assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("form", "mode"), [("exported", "serial"), ("scripted", "parallel")])
def test_a_model_that_writes_changes_no_input_and_no_earlier_result(bench, save, form, mode):
    x = np.ones(100_000, np.float32)
    path = save(Writer(), form, torch.tensor(x))
    modules = {"m": {"torch": str(path), "inputs": {"x": "inputs.x"}, "worker": "w"}}
    outputs = {"y": "m.0", "calls": "m.1", "x": "inputs.x"}
    with warnings.catch_warnings(action="error", category=UserWarning):
        pipeline = bench.start(modules, outputs, workers={"w": {"threads": 1}}, mode=mode)
        first, second = pipeline.infer({"x": x}), pipeline.infer({"x": x})
    assert (first["y"].min(), first["x"].max(), x.max()) == (2, 1, 1)
    assert second["calls"] - first["calls"] == 1


def test_files_that_cannot_run_are_named(save, tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "weights.pt")
    with pytest.raises(stagewise.ConfigError, match=r"weights\.pt was written by neither"):
        inspect("torch", tmp_path / "weights.pt")
    with pytest.raises(stagewise.ConfigError, match="returns a dict, so `outputs` must list"):
        inspect("torch", save(Keyed(), "scripted"))
