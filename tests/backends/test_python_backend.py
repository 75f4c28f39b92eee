import asyncio
import os
import sys
from textwrap import dedent

import pytest
from support.backends import inspect, load

from stagewise import ConfigError, ModuleError
from stagewise.backends import TensorType
from stagewise.executor.system.import_path import inherited_path


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
    return folder


def module(folder, source, outputs=("y",), **fields):
    return load("python", "stages.py:f", write(folder, stages=source), outputs=outputs, **fields)


def test_parameters_become_inputs(tmp_path):
    source = "def f(x, scale, table, mask=None, *rest, **more): return x * scale, table"
    loaded = module(
        tmp_path,
        source,
        ("y", "z"),
        args={"scale": 3},
        files={"table": "/t"},
        inputs=("x", "extra"),
    )
    optional = {name: port.optional for name, port in loaded.signature.inputs.items()}
    assert optional == {"x": False, "mask": True, "extra": False}
    assert loaded(x=2, extra=0) == {"y": 6, "z": "/t"}


def test_a_class_is_built_at_load_only_and_closed(tmp_path):
    source = """
        from pathlib import Path
        class f:
            def __init__(self, log):
                self.log, self.bias = Path(log), 0
                self.log.write_text("built")
            def __call__(self, x, log=0): return x + self.bias + log
            def set_params(self, params): self.bias = params["bias"]
            def close(self): self.log.write_text("closed")
    """
    log = tmp_path / "log"
    _, signature = inspect(
        "python", "stages.py:f", write(tmp_path, stages=source), args={"log": str(log)}
    )
    assert signature.accepts_params and list(signature.inputs) == ["x", "log"]
    assert not log.exists()
    loaded = module(tmp_path, source, args={"log": str(log)})
    loaded.instance.set_params({"bias": 5})
    with pytest.raises(KeyError, match="bias"):
        loaded.instance.set_params({"other": 1})
    assert loaded(x=1) == {"y": 6}
    loaded.instance.close()
    assert log.read_text() == "closed"


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        ("def f(x, scale): ...", {"args": {"scal": 1}}, "'scal'.*did you mean 'scale'"),
        ("def f(x): ...", {"args": {"x": 1}, "inputs": ("x",)}, "both an input and in `args`"),
        ("def f(x): ...", {"args": {"x": 1}, "files": {"x": "/"}}, "both `args` and `files`"),
        ("def f(x): ...", {"options": {"a": 1}}, "takes `args`"),
        ("def f(x, /): ...", {}, "only by position"),
        ("class f: ...", {}, "no __call__"),
        ("class f:\n def __init__(s, k): ...\n def __call__(s): ...", {}, "needs 'k'"),
        ("class f:\n def __init__(s): 1/0\n def __call__(s): ...", {}, r"stages.py:2: ZeroDiv"),
        ("def ff(x): ...", {}, "no 'f'; did you mean 'ff'"),
        ("f = 3", {}, "is int, not a function"),
        ("\ndef f(:", {}, r"stages.py:2: SyntaxError"),
        ("\n\nimport not_installed", {}, r"stages.py:3: ModuleNotFoundError.*'not_installed'"),
        ("import json\njson.loads('')", {}, r"stages.py:2: JSONDecodeError"),
        ("raise SystemExit(3)", {}, r"stages.py:1: SystemExit"),
        ("from helpers import nothing", {}, r"stages.py:1: .*'nothing' from 'helpers'"),
        ("import broken", {}, r"broken.py:2: NameError"),
    ],
)
def test_mistakes_are_named(tmp_path, source, fields, message):
    write(tmp_path, helpers="", broken="\nnope")
    with pytest.raises(ConfigError, match=message):
        module(tmp_path, source, **fields)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("__main__:f", "running script or notebook"),
        ("stages.py", "must be file.py:name"),
        ("a/b:f", "must be file.py:name"),
        ("stage.py:f", "did you mean 'stages.py'"),
        ("no_such_package.a:f", "No module named 'no_such_package'"),
    ],
)
def test_bad_targets(tmp_path, target, message):
    with pytest.raises(ConfigError, match=message):
        inspect("python", target, write(tmp_path, stages=""))


@pytest.mark.parametrize(
    ("result", "outputs", "expected"),
    [
        ("{'b': 2, 'a': 1, 'unused': 3}", ("a", "b"), {"a": 1, "b": 2}),
        ("1, 2", ("a", "b"), {"a": 1, "b": 2}),
        ("(1,)", ("a",), {"a": 1}),
        ("[1, 2]", ("a",), {"a": [1, 2]}),
        ("1, 2", {"a": TensorType(sequence=True)}, {"a": (1, 2)}),
        ("([1, 2],)", {"a": TensorType(sequence=True)}, {"a": [1, 2]}),
        ("{}", {"a": TensorType(optional=True)}, {"a": None}),
        ("None", (), {}),
        ("None", ("a",), "is `return` missing"),
        ("1, 2", ("a",), "2 values, but declares 1"),
        ("1", ("a", "b"), "one int, but declares 2"),
        ("named(b=2, a=1)", ("a", "b"), {"a": 1, "b": 2}),
        ("named(c=3, b=2, a=1)", ("a", "b"), {"a": 1, "b": 2}),
        ("named(b=2, a=1)", ("a",), {"a": 1}),
        ("named(b=2)", {"a": TensorType(optional=True), "b": TensorType()}, {"a": None, "b": 2}),
        ("named(p=1, q=2)", ("a", "b"), {"a": 1, "b": 2}),
        ("named(a=1, q=2)", ("a", "b"), {"a": 1, "b": 2}),
        ("named(b=2, q=1)", ("a", "b"), "without its output 'a'; it has: b, q"),
        ("os.terminal_size((80, 24))", ("lines", "columns"), {"lines": 24, "columns": 80}),
        ("{'scor': 1}", ("score",), "without its output 'score'.*'scor' misspelt"),
    ],
)
def test_results_get_names(tmp_path, result, outputs, expected):
    source = f"""
        import collections, os
        def named(**fields): return collections.namedtuple("Result", fields)(**fields)
        def f(): return {result}
    """
    loaded = module(tmp_path, source, outputs)
    if isinstance(expected, dict):
        assert loaded() == expected
    else:
        with pytest.raises(ModuleError, match=expected) as caught:
            loaded()
        assert caught.value.module == "m"


def test_final_outputs_in_a_named_tuple_get_its_names(tmp_path):
    source = """
        import collections
        def f():
            yield 0
            return collections.namedtuple("Totals", "b a")(b=2, a=1)
    """
    final = TensorType(final=True)
    loaded = module(tmp_path, source, {"y": TensorType(), "a": final, "b": final})
    assert list(loaded.instance.run({}, None)) == [{"y": 0}, {"a": 1, "b": 2}]


def test_each_folder_has_its_own_neighbours(tmp_path):
    stages = """
        import helpers
        def f():
            import lazy.inner
            from lazy import inner
            from . import helpers as relative
            return [helpers.VALUE, lazy.inner.VALUE, inner.VALUE, relative.VALUE]
    """
    path_before = inherited_path()
    loaded = []
    for value in (1, 2):
        files = {"helpers": f"VALUE = {value}", "lazy/inner": "from helpers import VALUE"}
        loaded.append(module(write(tmp_path / str(value), **files), stages))
    assert [each()["y"] for each in loaded] == [[1] * 4, [2] * 4]
    for each in loaded:
        each.instance.close()
    assert sys.path == path_before and "helpers" not in sys.modules


def test_a_library_can_import_a_neighbour_by_name(tmp_path):
    stages = """
        import importlib, helpers
        same = importlib.import_module("helpers") is helpers
        def f(): return [same, helpers.VALUE]
    """
    for value in (1, 2):
        loaded = module(write(tmp_path / str(value), helpers=f"VALUE = {value}"), stages)
        assert loaded()["y"] == [True, value]
    loaded.instance.close()
    assert "helpers" not in sys.modules


def test_neighbours_hide_no_library(tmp_path):
    (tmp_path / "numpy").mkdir()
    write(tmp_path, json="import json, numpy\ndef f(): return json.dumps(numpy.ones(1).tolist())")
    assert load("python", "json.py:f", tmp_path, outputs=["y"])() == {"y": "[1.0]"}


def test_an_edit_is_read_even_with_the_same_size_and_time(tmp_path):
    source = "import helpers\ndef f(): return helpers.VALUE"
    old = module(write(tmp_path, helpers="VALUE = 1"), source)
    before = (tmp_path / "helpers.py").stat()
    write(tmp_path, helpers="VALUE = 2")
    os.utime(tmp_path / "helpers.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (module(tmp_path, source)(), old()) == ({"y": 2}, {"y": 1})


def test_modules_of_one_file_share_an_import_until_all_are_closed(tmp_path):
    source = "calls = []\ndef f():\n calls.append(0)\n return len(calls)"
    first, second = module(tmp_path, source), module(tmp_path, source)
    assert (first()["y"], second()["y"]) == (1, 2)
    first.instance.close()
    second.instance.close()
    assert module(tmp_path, source)()["y"] == 1


def test_dataclasses_packages_and_odd_file_names(tmp_path):
    source = """
        from __future__ import annotations
        from dataclasses import dataclass
        @dataclass
        class Scale:
            by: int = 2
            def __call__(self, x): return x * self.by
    """
    write(tmp_path, **{"my-stages.v2": source, "pkg/__init__": "", "pkg/ops": source})
    for target in ("my-stages.v2.py:Scale", "pkg.ops:Scale", "pkg/ops.py:Scale"):
        assert load("python", target, tmp_path, outputs=["y"], args={"by": 3})(x=2) == {"y": 6}
    assert load("python", "textwrap:dedent", tmp_path, outputs=["y"])(text=" a") == {"y": "a"}


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from 3.14 on")
def test_annotations_are_never_evaluated(tmp_path):
    for source in (
        "def f(x: Missing, k: Missing[int] = 2) -> missing.Type: return x * k",
        "class f:\n def __init__(s, k: Missing = 2): ...\n def __call__(s, x: Missing): return 6",
    ):
        assert module(tmp_path, source)(x=3) == {"y": 6}


def test_async_functions_run_on_one_loop_even_under_another(tmp_path):
    source = """
        import asyncio
        async def f(x):
            await asyncio.sleep(0)
            if not x: raise SystemExit
            return id(asyncio.get_running_loop())
    """
    loaded = module(tmp_path, source)

    async def from_a_notebook():
        return loaded(x=1)

    with pytest.raises(SystemExit):
        loaded(x=0)
    assert asyncio.run(from_a_notebook()) == loaded(x=1)
    loaded.instance.close()
