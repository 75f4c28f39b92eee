"""A version keeps running what it loaded, whatever becomes of the files."""

import os
import shutil
import signal

import numpy as np
import pytest
from support.models import add_model
from support.waiting import wait_until

import stagewise

# Of float32, over the size from which a model goes through the compile cache.
LARGE = 300_000
STAGES = """
import importlib
import top
from space.inner import VALUE
def f(x):
    import late
    from package import part
    if x < 0:
        raise ValueError("as first written")
    return [1, top.VALUE, VALUE, late.VALUE, part.VALUE, importlib.import_module("named").VALUE]
def computed(x):
    return importlib.import_module("plug" + "in").VALUE
"""
NEIGHBOURS = ("top", "space/inner", "late", "package/deep", "named", "plugin")


def write_code(folder, value):
    files = dict.fromkeys(NEIGHBOURS, f"VALUE = {value}")
    files["stages"] = STAGES.replace("[1,", f"[{value},")
    files |= {"package/__init__": "", "package/part": "from .deep import VALUE"}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(text)


def python(function):
    return {"python": f"code/stages.py:{function}", "inputs": {"x": "inputs.x"}, "outputs": ["y"]}


def onnx(name, source="inputs.x", **keys):
    return {"onnx": f"{name}.onnx", "inputs": {"x": source}, "worker": "w", **keys}


def restart(pipeline):
    """Kills every replica, and waits until each is replaced or cannot be."""
    old = {pid for worker in pipeline.stats()["workers"].values() for pid in worker["pids"]}
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: all(
            worker["problem"] or (worker["pids"] and old.isdisjoint(worker["pids"]))
            for worker in pipeline.stats()["workers"].values()
        )
    )


def test_a_new_replica_runs_the_sources_that_were_loaded(bench):
    code = bench.folder / "code"
    write_code(code, 1)
    pipeline = bench.start({"m": python("f")})
    for change in (
        lambda: write_code(code, 2),
        lambda: (code / "stages.py").write_text("def broken(:"),
        lambda: shutil.rmtree(code),
    ):
        change()
        restart(pipeline)
        assert pipeline.infer({"x": 0})["y"].tolist() == [1] * 6
    with pytest.raises(stagewise.ModuleError, match=r'raise ValueError\("as first written"\)'):
        pipeline.infer({"x": -1})


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_a_first_call_after_an_edit_imports_what_was_loaded(bench, mode):
    write_code(bench.folder / "code", 1)
    modules, outputs = {"m": python("f"), "c": python("computed")}, {"y": "m.y", "c": "c.y"}
    old = bench.start(modules, outputs, mode=mode)
    write_code(bench.folder / "code", 2)
    new = bench.start(modules, outputs, mode=mode)
    assert new.infer({"x": 0}, outputs=["y"])["y"].tolist() == [2] * 6
    assert new.infer({"x": 0}, outputs=["c"])["c"] == 2
    assert old.infer({"x": 0}, outputs=["y"])["y"].tolist() == [1] * 6
    with pytest.raises(stagewise.ModuleError, match=r"plugin\.py has changed .* reload"):
        old.infer({"x": 0}, outputs=["c"])


def overwrite(folder, name, size, value, external):
    """In place, so that a mapping of the old file would show the new bytes."""
    add_model(folder / "new" / f"{name}.onnx", np.full(size, value), external=external)
    for file in (folder / "new").glob(f"{name}.*"):
        with open(os.open(folder / file.name, os.O_WRONLY | os.O_CREAT), "wb") as target:
            target.write(file.read_bytes())


def test_a_new_replica_runs_the_models_that_were_loaded(bench):
    models = {
        "small": (1, False),
        "small_external": (4096, True),
        "large": (LARGE, False),
        "large_external": (LARGE, True),
        "uncompiled": (LARGE, True),
        "tuned": (LARGE, True),
        "first": (LARGE, False),
        "second": (LARGE, True),
    }
    for number, (name, (size, external)) in enumerate(models.items()):
        overwrite(bench.folder, name, size, number, external)
    # A time limit keeps a module from being fused.
    modules = {name: onnx(name, timeout_ms=60_000) for name in models}
    modules["uncompiled"]["options"] = {"session": {"session.disable_prepacking": 1}}
    modules |= {"first": onnx("first"), "second": onnx("second", "first.y")}
    outputs = {name: f"{name}.y" for name in models if name != "first"}
    params = {"tuned": "tuned", "first": "first"}
    pipeline = bench.start(modules, outputs, workers={"w": {}}, params=params)

    def tune(value):
        for group in params:
            pipeline.set_params(group, {"w": np.full(LARGE, value, np.float32)})

    def answers():
        results = pipeline.infer({"x": np.zeros(1, np.float32)})
        return [float(results[name][-1]) for name in outputs]

    tune(20)
    for name, (size, external) in models.items():
        overwrite(bench.folder, name, size, 100, external)
    assert answers() == [0, 1, 2, 3, 4, 20, 27]
    restart(pipeline)
    assert answers() == [0, 1, 2, 3, 4, 20, 27]
    for file in bench.folder.glob("*.onnx*"):
        file.unlink()
    tune(30)
    restart(pipeline)
    assert answers() == [0, 1, 2, 3, 4, 30, 37]


@pytest.mark.parametrize("content", ["another model", "nothing"])
def test_a_model_that_is_lost_is_not_replaced_by_the_new_one(bench, cache_folder, content):
    path = add_model(bench.folder / "m.onnx", np.full(LARGE, 1))
    pipeline = bench.start({"m": onnx("m")}, workers={"w": {}}, params={"m": "m"})
    original, inputs = path.read_bytes(), {"x": np.zeros(1, np.float32)}
    add_model(path, np.full(LARGE, 2)) if content == "another model" else path.write_bytes(b"")
    changed = r"m\.onnx has changed since it was loaded; reload the pipeline"
    with pytest.raises(stagewise.InputError, match=changed):
        pipeline.set_params("m", {"w": np.zeros(LARGE, np.float32)})
    shutil.rmtree(cache_folder)
    restart(pipeline)
    with pytest.raises(stagewise.UnavailableError, match=changed):
        pipeline.infer(inputs)
    path.write_bytes(original)
    wait_until(lambda: pipeline.stats()["workers"]["w"]["ready"])
    assert pipeline.infer(inputs)["y"][0] == 1
