"""Python modules that use the real torch. `make test-torch` runs these."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from support.backends import inspect
from support.behaviour import MODES, Bench

import stagewise

NETWORK = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.tensor(3.0))
    def forward(self, x, shift=0.0):
        return torch.tensor(x) * self.scale + shift
"""
STAGES = """
from pathlib import Path
import torch
from network import Net

net = Net()
scripted = torch.jit.script(torch.nn.Identity())

class Whole:
    def __init__(self):
        self.net = torch.load(Path(__file__).with_name("whole.pt"), weights_only=False)
    def __call__(self, x):
        return self.net(x)

class OwnCall(Net):
    def __call__(self, image):
        return super().__call__(image)

def half(x): return net(x).to(torch.bfloat16).T
def rows(x): return list(net(x))
def zero(x): return torch.from_numpy(x).zero_()
def zero_a_copy(x): return torch.from_numpy(x.copy()).zero_()
def largest(x): return torch.tensor(x).max(dim=1)
"""
SAVE = "import network, torch; n = network.Net(); n.scale.data += 2; torch.save(n, 'whole.pt')"
X = np.array([[1, 2], [4, 3]], np.float32)


def write(folder):
    (folder / "network.py").write_text(NETWORK)
    (folder / "stages.py").write_text(STAGES)
    return folder


def module(name, outputs=("y",), port="x"):
    inputs = {port: "inputs.x"}
    return {"python": f"stages.py:{name}", "inputs": inputs, "outputs": outputs, "worker": "w"}


@pytest.fixture(scope="module", params=MODES)
def ask(request, tmp_path_factory):
    bench = Bench(tmp_path_factory.mktemp("torch"))
    subprocess.run([sys.executable, "-c", SAVE], cwd=write(bench.folder), check=True)
    modules = {name: module(name) for name in ("Net", "Whole", "half", "zero", "zero_a_copy")}
    modules["rows"] = module("rows", {"y": {"sequence": True}})
    modules["stacked"] = module("rows")
    outputs = {name: f"{name}.y" for name in modules}
    modules["largest"] = module("largest", ["indices", "values"])
    outputs |= {"values": "largest.values", "indices": "largest.indices", "x": "inputs.x"}
    pipeline = bench.start(modules, outputs, workers={"w": {}}, mode=request.param)
    yield lambda *names, x=X: list(pipeline.infer({"x": x}, outputs=names).values())
    bench.close()


def test_a_whole_model_loads_from_beside_its_class(ask):
    assert ask("Whole")[0].tolist() == (X * 5).tolist()


def test_results_that_need_a_gradient_are_converted(ask):
    for name in ("Net", "stacked", "rows"):
        (y,) = ask(name)
        assert isinstance(y, list) == (name == "rows")
        np.testing.assert_array_equal(y, X * 3, strict=True)


def test_bfloat16_is_converted_both_ways(ask):
    (y,) = ask("half")
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, (X * 3).T.tolist())
    (y,) = ask("x", x=torch.tensor(1.5, dtype=torch.bfloat16, requires_grad=True))
    assert (y.dtype, y.tolist()) == (ml_dtypes.bfloat16, 1.5)


def test_a_tensor_that_has_no_array_is_refused(ask):
    with pytest.raises(stagewise.InputError, match="input 'x' is not a tensor"):
        ask("x", x=torch.tensor(X).to_sparse())


def test_torchs_named_results_are_matched_by_name(ask):
    assert [ask(name)[0].tolist() for name in ("values", "indices")] == [[2, 4], [1, 0]]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_write_to_an_input_is_told_to_copy(ask, size):
    x = np.ones(size, np.float32)
    with pytest.raises(stagewise.ModuleError, match=r"'zero'.*copy it first"):
        ask("zero", "x", x=x)
    assert sorted(y.sum() for y in ask("zero_a_copy", "x", x=x)) == [0, size]


@pytest.mark.parametrize("target", ["Net", "net"])
def test_a_misnamed_input_of_forward_is_a_mistake_at_load(bench, target):
    write(bench.folder)
    with pytest.raises(stagewise.ConfigError, match="binds input 'xx', which it does not have"):
        bench.start({"m": module(target, port="xx")}, workers={"w": {}}, mode="serial")


@pytest.mark.parametrize(
    ("target", "optional"),
    [
        ("Net", {"x": False, "shift": True}),
        ("OwnCall", {"image": False}),
        ("scripted", {"bound": False}),
    ],
)
def test_inputs_are_those_of_what_is_called(tmp_path, target, optional):
    _, signature = inspect("python", f"stages.py:{target}", write(tmp_path), inputs=("bound",))
    assert {name: port.optional for name, port in signature.inputs.items()} == optional
