"""ONNX Runtime and torch lend each other tensors. The CPU's memory stands in for a device's."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support.models import add_model

import stagewise
from stagewise.executor.backends.onnx.runtime import library

STAGES = """
import torch
def scale(x):
    return torch.from_dlpack(x).mul_(10)
def turn(x):
    weight = torch.ones((), requires_grad=True)
    return (torch.tensor(x) * weight).T
def cast(x, dtype):
    return torch.tensor(x).to(getattr(torch, dtype))
def same(x):
    return torch.from_dlpack(x)
"""
X = np.float32([[1, 2], [3, 4]])


class AddsInPlace(torch.nn.Module):
    def forward(self, x):
        return {"y": x.add_(100)}


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.ones(2, 2))

    def forward(self, x):
        return self.weights


@pytest.fixture(scope="module")
def program():
    return torch.export.export(AddsInPlace(), (torch.zeros(2, 2),))


@pytest.fixture
def start(bench, monkeypatch, program):
    monkeypatch.setattr("stagewise.executor.tensors.device._HOST_TYPES", set())
    for kind in ("onnx", "torch"):
        name = f"stagewise.executor.backends.{kind}.backend.dlpack_device"
        monkeypatch.setattr(name, lambda _: (1, 0))
    bind = library().IOBinding.bind_output
    monkeypatch.setattr(library().IOBinding, "bind_output", lambda io, name, *_: bind(io, name))
    (bench.folder / "lent.py").write_text(STAGES)
    add_model(bench.folder / "add.onnx", shape=["n", 2])
    torch.export.save(program, bench.folder / "a.pt2")
    torch.jit.save(torch.jit.script(Weights()), bench.folder / "weights.pt")
    return lambda modules, outputs=None: bench.start(modules, outputs, mode="serial")


def python(name, x="inputs.x", **keys):
    target = f"lent.py:{name}"
    return {"python": target, "inputs": {"x": x}, "outputs": ["y"], "device_tensors": True, **keys}


def onnx(x):
    return {"onnx": "add.onnx", "inputs": {"x": x}}


def exported(x):
    return {"torch": "a.pt2", "inputs": {"x": x}}


def copies(pipeline):
    return pipeline.stats()["memory"]["device_to_host_copies"]


def test_each_kind_hands_on_to_each_other_with_no_copy(start):
    chain = [onnx, exported, exported, lambda x: python("scale", x), onnx]
    chain += [lambda x: python("scale", x), exported, onnx]
    modules = {f"m{n}": make(f"m{n - 1}.y" if n else "inputs.x") for n, make in enumerate(chain)}
    pipeline = start(modules)
    assert pipeline.infer({"x": X})["y"].tolist() == (((X + 201) * 10 + 1) * 10 + 101).tolist()
    assert copies(pipeline) == 1


def test_writes_reach_neither_other_readers_nor_a_models_weights(start):
    modules = {
        "w": {"torch": "weights.pt", "inputs": {"x": "inputs.x"}, "outputs": ["y"]},
        "a": exported("w.y"),
        "b": python("scale", "w.y"),
        "c": onnx("w.y"),
    }
    pipeline = start(modules, {name: f"{name}.y" for name in modules})
    for _ in range(2):
        results = pipeline.infer({"x": X})
        assert {name: y[0, 0] for name, y in results.items()} == {"w": 1, "a": 101, "b": 10, "c": 2}
    assert copies(pipeline) == 8


def test_a_transposed_tensor_with_a_gradient_stays_on_the_device(start):
    pipeline = start({"a": python("turn"), "b": onnx("a.y")})
    assert pipeline.infer({"x": X})["y"].tolist() == (X.T + 1).tolist() and copies(pipeline) == 1


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "complex64"])
def test_a_dtype_is_kept(start, dtype):
    first = python("cast", args={"dtype": dtype}, outputs={"y": {"dtype": dtype}})
    pipeline = start({"a": first, "b": python("same", "a.y")})
    y, expected = pipeline.infer({"x": X})["y"], X.astype(getattr(ml_dtypes, dtype, dtype))
    assert y.dtype == expected.dtype and (y == expected).all() and copies(pipeline) == 1


def test_a_type_that_does_not_fit_is_refused_by_name(start):
    pipeline = start({"a": python("cast", args={"dtype": "int64"}), "b": exported("a.y")})
    with pytest.raises(stagewise.ModuleError, match="input 'x' must be float32, but is int64"):
        pipeline.infer({"x": X})
    pipeline = start({"a": python("cast", args={"dtype": "float8_e4m3fn"})})
    with pytest.raises(stagewise.ModuleError, match=r"output 'y': DLPack type .* not supported"):
        pipeline.infer({"x": X})
