"""`check_kind` passes the kinds that need no large runtime, and fails a kind for each rule."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support.backends import inspect
from support.models import matmul_model
from support.openvino_models import to_ir
from support.servers import Server

from stagewise import ConfigError
from stagewise.backends import check_kind
from stagewise.executor.backends.registry import find_backend

PAGE = Path(__file__).parents[2] / "docs" / "plugins.md"
WEIGHTS = np.array([[1, 2], [0, 1]], np.float32)
EXAMPLES = [({"x": [[1, 1]]}, {"y": [[1, 3]]}), ({"x": [[2, 0]]}, {"y": [[2, 4]]})]
INPUTS = {"x": {"dtype": "float32", "shape": ["n", 2]}}
BATCH = {"batch": {"max_size": 4, "max_wait_ms": 20}}
# Each spoils the manual's plug-in in one way.
FAULTS = {
    "a missing file is a ConfigError": "resolve_file = lambda path, _: str(HERE / 'w.npy')",
    "gives the example's outputs": "Linear.run = lambda *a: {'y': run(*a)['y'] + 0.01}",
    "an input has changed": """
def spoilt(self, inputs, call):
    outputs = run(self, inputs, call)
    inputs["x"].flags.writeable = True
    inputs["x"][...] = 0
    return outputs
""",
    "later calls leave a result unchanged": """
def spoilt(self, inputs, call, y=np.zeros((1, 2), np.float32)):
    return {"y": np.matmul(inputs["x"], self.weights, out=y)}
""",
    "a call that fails does not spoil the next": """
def spoilt(self, inputs, call):
    weights, self.weights = self.weights, None
    outputs, self.weights = {"y": inputs["x"] @ weights}, weights
    return outputs
""",
    "any thread may make a call": """
import threading
(local := threading.local()).run = run
spoilt = lambda *arguments: local.run(*arguments)
""",
    "each get their own outputs": """
spoilt = lambda *a: {"y": np.ascontiguousarray(run(*a)["y"][::-1])}
""",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs the manual's plug-ins under a kind's name."""

    def install(kind, backend="LinearBackend", change=""):
        blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)
        start = f"import pathlib\nHERE = pathlib.Path({str(tmp_path)!r})\nrun = spoilt = Linear.run"
        end = "Linear.run = spoilt" if "spoilt" in change else ""
        (tmp_path / "plug_in.py").write_text("\n".join([*blocks, start, change, end]))
        (info := tmp_path / "plug_in-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: plug-in\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[stagewise.backends]\n{kind}=plug_in:{backend}")
        np.save(tmp_path / "w.npy", WEIGHTS)
        monkeypatch.syspath_prepend(tmp_path)
        find_backend.cache_clear()

    yield install
    sys.modules.pop("plug_in", None)
    find_backend.cache_clear()


def write(bench, name="pipeline", **keys):
    return bench.write({"m": {"inputs": {"x": "inputs.x"}, **keys}}, name=name, inputs=INPUTS)


@pytest.mark.parametrize("kind", ["onnx", "openvino", "python"])
def test_a_built_in_kind_conforms(bench, kind):
    target = matmul_model(bench.folder / "m.onnx", WEIGHTS)
    (bench.folder / "m.py").write_text("def f(x): return x.cumsum(1) + x[:, :1] * [0, 1]")
    target = {"onnx": target, "python": "m.py:f"}.get(kind) or to_ir(target)
    check_kind(write(bench, **{kind: str(target)}, outputs=["y"], **BATCH), EXAMPLES)


def test_the_remote_kind_conforms(bench):
    served = write(bench, "served", onnx=str(matmul_model(bench.folder / "m.onnx", WEIGHTS)))
    with Server(served, "--mode", "serial") as server:
        check_kind(write(bench, remote={"target": server.target, "model": "served"}), EXAMPLES)


def test_a_plug_in_outranks_a_kind_from_an_extra_and_conforms(bench, install):
    install("torch")
    check_kind(write(bench, torch="w.npy", **BATCH), EXAMPLES)


def test_a_plug_in_that_streams_conforms(bench, install):
    install("lines", "LinesBackend")
    (bench.folder / "text").write_text("a cat\na dog\ncats")
    module = {"lines": "text", "inputs": {"word": "inputs.word"}}
    path = bench.write({"m": module}, {"line": "m.line", "count": "m.count"})
    cats, none = {"line": ["a cat\n", "cats"], "count": 2}, {"line": [], "count": 0}
    check_kind(path, [({"word": "cat"}, cats), ({"word": "cow"}, none)])


@pytest.mark.parametrize("rule", FAULTS)
def test_a_broken_rule_is_named(bench, install, rule):
    install("linear", change=FAULTS[rule])
    # A batch waits until it is full.
    path = write(bench, linear="w.npy", batch={"max_size": 2, "max_wait_ms": 60_000})
    with pytest.raises(AssertionError, match=rule):
        check_kind(path, EXAMPLES)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core cannot be narrowed")
def test_pinning_a_thread_breaks_a_rule(bench, install):
    cores = os.sched_getaffinity(0)
    pin = f"spoilt = lambda *a: __import__('os').sched_setaffinity(0, [{min(cores)}]) or run(*a)"
    install("linear", change=pin)
    try:
        with pytest.raises(AssertionError, match="pins no thread"):
            check_kind(write(bench, linear="w.npy"), EXAMPLES)
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("kind", ["torch", "tvm"])
def test_a_missing_extra_and_a_wrong_key_are_named(tmp_path, monkeypatch, kind):
    monkeypatch.setitem(sys.modules, kind, None)
    (path := tmp_path / "model").write_text("unread")
    for target, keys, message in [
        (path, {}, rf"needs the extra: pip install 'stagewise\[{kind}\]'"),
        (path, {"options": {"fast": True}}, "has no option 'fast'"),
        (path, {"args": {"a": 1}}, "takes no `args`"),
        (tmp_path, {}, "is not a file"),
    ]:
        with pytest.raises(ConfigError, match=message):
            inspect(kind, target, outputs=["y"], **keys)
