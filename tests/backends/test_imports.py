"""Code that runs as a script in its folder runs as a module, whatever else the process holds."""

import importlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest
from support.backends import load
from support.behaviour import in_both_modes

import stagewise

FILES = {
    "shapes": """
        class Scale:
            def __init__(self, by): self.by = by
            def __call__(self, x): return x * self.by + VALUE
    """,
    "zoo/__init__": "REGISTRY = []",
    "zoo/cat": "import zoo\nzoo.REGISTRY.append(__name__)",
    "plain/net": "class Net:\n value = VALUE",
    "ops": """
        import importlib, multiprocessing, pickle
        from pathlib import Path
        import joblib
        import zoo

        HERE = Path(__file__).parent
        AT_IMPORT = pickle.loads((HERE / "scale.pickle").read_bytes())

        def shift(x):
            import shapes
            return shapes.Scale(x)

        def unpickle(x):
            net = pickle.loads((HERE / "net.pickle").read_bytes())
            return [AT_IMPORT(x), pickle.loads(pickle.dumps(AT_IMPORT))(x), net.value]

        def by_name(x):
            cat = importlib.import_module("zoo.cat")
            from zoo import cat as again
            return [*zoo.REGISTRY, __name__, cat.__package__, str(cat.zoo is again.zoo is zoo)]

        def spawn(x):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return [scale(x) for scale in pool.map(shift, [2, 3])]

        def with_joblib(x):
            scales = joblib.Parallel(2)(joblib.delayed(shift)(by) for by in (2, 3))
            joblib.externals.loky.get_reusable_executor().shutdown()
            return [scale(x) for scale in scales]
    """,
}
# What `pickle.dumps` gives in a script of that folder.
PICKLES = {"scale": b"cshapes\nScale\n(I2\ntR.", "net": b"cplain.net\nNet\n(tR."}


def write(folder, value=0, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text(dedent(text).replace("VALUE", str(value)))
    for name, data in PICKLES.items():
        (folder / f"{name}.pickle").write_bytes(data)
    return folder


def start(bench, targets, mode):
    modules = {
        name: {"python": target, "inputs": {"x": "inputs.x"}, "outputs": ["y"], "worker": "w"}
        for name, target in targets.items()
    }
    outputs = {name: f"{name}.y" for name in modules}
    return bench.start(modules, outputs, workers={"w": {}}, mode=mode)


def answers(pipeline):
    return {name: y.tolist() for name, y in pipeline.infer({"x": 10}).items()}


def right(value):
    return {
        "unpickle": [20 + value, 20 + value, value],
        "by_name": ["zoo.cat", "ops", "zoo", "True"],
        "spawn": [20 + value, 30 + value],
        "with_joblib": [20 + value, 30 + value],
    }


@pytest.fixture
def loaded():
    """Loads a function of a folder in this process, as serial mode does."""
    instances = []

    def loaded(folder, target):
        instances.append(load("python", target, folder, outputs=["y"]))
        return lambda x=10, module=instances[-1]: module(x=x)["y"]

    yield loaded
    for each in instances:
        each.instance.close()


@pytest.fixture
def host_imports():
    """Imports as the host program does, and forgets that afterwards."""
    yield importlib.import_module
    for name in list(sys.modules):
        if name.partition(".")[0] in ("ops", "shapes", "zoo", "plain", "wrapped"):
            del sys.modules[name]


def test_the_expected_values_are_those_of_a_script(tmp_path):
    script = f"import ops; print({{name: getattr(ops, name)(10) for name in {list(right(1))}}})"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=write(tmp_path, 1))
    assert printed.decode().strip() == str(right(1))


@in_both_modes
def test_two_folders_with_the_same_names_each_work_as_for_a_script(bench, mode):
    values = {"a": 1, "b": 2}
    for folder, value in values.items():
        write(bench.folder / folder, value)
    targets = {f"{f}_{name}": f"{f}/ops.py:{name}" for name in right(0) for f in values}
    expected = {f"{f}_{name}": y for f in values for name, y in right(values[f]).items()}
    assert answers(start(bench, targets, mode)) == expected


@in_both_modes
def test_the_folder_may_be_on_the_path(bench, mode, monkeypatch):
    monkeypatch.syspath_prepend(write(bench.folder, 1))
    names = ("unpickle", "by_name")
    pipeline = start(bench, {name: f"ops.py:{name}" for name in names}, mode)
    assert answers(pipeline) == {name: right(1)[name] for name in names}


@pytest.mark.parametrize("hosts_folder", ["pipeline", "app"])
def test_the_host_keeps_its_own_modules(tmp_path, monkeypatch, loaded, host_imports, hosts_folder):
    monkeypatch.syspath_prepend(write(tmp_path / hosts_folder, 5))
    hosts = {name: host_imports(name) for name in ("shapes", "zoo", "zoo.cat")}
    folder = write(tmp_path / "pipeline", 100)
    for name in ("unpickle", "by_name", "spawn"):
        assert loaded(folder, f"ops.py:{name}")() == right(100)[name]
    assert {name: sys.modules[name] for name in hosts} == hosts
    assert hosts["zoo"].REGISTRY == ["zoo.cat"]
    assert host_imports("plain.net").Net.value == (5 if hosts_folder == "app" else 100)


def test_an_edit_is_unpickled_by_the_new_version_only(tmp_path, loaded):
    old = loaded(write(tmp_path, 1), "ops.py:unpickle")
    assert old() == right(1)["unpickle"]
    new = loaded(write(tmp_path, 2), "ops.py:unpickle")
    assert [new(), old(), new()] == [right(value)["unpickle"] for value in (2, 1, 2)]


def test_calls_that_overlap_each_get_their_own(tmp_path, monkeypatch, loaded, host_imports):
    overlapping = """
        import importlib, pickle
        def f(x):
            x.wait()
            first = importlib.import_module("shapes").Scale(0)(0)
            x.wait()
            found = [first, pickle.loads(b"cplain.net\\nNet\\n.").value]
            found.append(importlib.import_module("plain.net").Net.value)
            x.wait()
            return found
    """
    monkeypatch.syspath_prepend(write(tmp_path / "app", 5, {"shapes": FILES["shapes"]}))
    host_imports("shapes")
    files = FILES | {"ops": overlapping}
    calls = [loaded(write(tmp_path / str(n), n, files), "ops.py:f") for n in (1, 2)]
    together = threading.Barrier(3, timeout=20)
    with ThreadPoolExecutor() as threads:
        results = [threads.submit(call, together) for call in calls]
        together.wait()
        together.wait()
        hosts = host_imports("shapes").Scale(0)(0)
        together.wait()
    assert [hosts, *(result.result() for result in results)] == [5, [1] * 3, [2] * 3]


def test_a_package_that_another_running_folder_imported_first(tmp_path, loaded):
    source = """
        import importlib
        def f(x): return [importlib.import_module("plain.net").Net.value, *x()]
    """
    outer, inner = (
        loaded(write(tmp_path / str(n), n, FILES | {"ops": source}), "ops.py:f") for n in (1, 2)
    )
    assert outer(lambda: inner(list)) == [1, 2]


@in_both_modes
def test_one_pipeline_never_finds_the_files_of_another(bench, mode):
    write(bench.folder / "a")
    write(bench.folder / "b", files={"ops": "def f(x): import shapes"})
    answers(start(bench, {"m": "a/ops.py:unpickle"}, "serial"))
    with pytest.raises(stagewise.ModuleError, match="No module named 'shapes'"):
        answers(start(bench, {"m": "b/ops.py:f"}, mode))


def test_code_from_another_folder_gets_its_own_names(tmp_path, monkeypatch, loaded, host_imports):
    source = """
        import sys
        def f(x):
            sys.path.insert(0, x)
            import wrapped
            return [wrapped.scale(), wrapped.scale()]
    """
    other = "def scale():\n from shapes import Scale\n return Scale(0)(0)"
    repository = write(tmp_path / "repository", 7, {"shapes": FILES["shapes"], "wrapped": other})
    monkeypatch.setattr(sys, "path", sys.path.copy())
    call = loaded(write(tmp_path / "a", 1, FILES | {"ops": source}), "ops.py:f")
    assert call(str(repository)) == call(str(repository)) == [7, 7]


@pytest.mark.parametrize("early", ["", "import scaling"])
@pytest.mark.parametrize("add", ["insert(0, lib)", "append(lib)"])
@pytest.mark.parametrize("lib", ["lib", "../common"])
def test_folders_that_modules_add_to_the_path_stay_apart(
    tmp_path, monkeypatch, loaded, early, add, lib
):
    late = "def late():\n import inner, beside\n return inner.BY * beside.BY"

    def module(factor):
        source = f"""
            import importlib, os, pickle, sys
            lib = os.path.join(os.path.dirname(__file__), "{lib}")
            if lib not in sys.path:
                sys.path.{add}
            {early}
            def f(x):
                from only{factor} import late
                from scaling import Scale
                copy = pickle.loads(pickle.dumps(Scale()))
                return [Scale.by, late(), copy.by, importlib.import_module("scaling").Scale.by]
        """
        files = {
            "ops": source,
            "beside": f"BY = {factor}",
            f"{lib}/scaling": f"class Scale: by = {factor}",
            f"{lib}/inner": f"BY = {factor}",
            f"{lib}/only{factor}": late,
        }
        (tmp_path / str(factor) / "stage").mkdir(parents=True)
        return loaded(write(tmp_path / str(factor) / "stage", files=files), "ops.py:f")

    monkeypatch.setattr(sys, "path", sys.path.copy())
    calls = [module(3), module(5), module(7)]
    try:
        assert [call() for call in calls * 2] == [[n, n * n, n, n] for n in (3, 5, 7) * 2]
    finally:
        for name in ("scaling", "inner", "only3"):
            sys.modules.pop(name, None)


def test_a_file_may_wrap_a_library_of_its_name(tmp_path, monkeypatch, loaded, host_imports):
    wrapper = """
        from __future__ import annotations
        import dataclasses, pickle, wrapped
        @dataclasses.dataclass
        class Result:
            value: int
        def f(x): return pickle.loads(pickle.dumps(Result(wrapped.value))).value
    """
    monkeypatch.syspath_prepend(write(tmp_path / "library", files={"wrapped": "value = 7"}))
    assert loaded(write(tmp_path / "a", files={"wrapped": wrapper}), "wrapped.py:f")() == 7
    assert host_imports("wrapped").value == 7


def test_the_import_system_works_on_neighbours(tmp_path, loaded):
    files = {
        "ring/__init__": "from . import a",
        "ring/a": "from . import b\nvalue = 1",
        "ring/b": "from . import a",
        "swapped": "import sys, types\nsys.modules[__name__] = types.SimpleNamespace(value=2)",
        "broken": "raise KeyError",
        "ops": """
            import importlib.resources, importlib.util, pkgutil, sys
            def f(x):
                origin = importlib.util.find_spec("ring").origin
                import ring, swapped
                for _ in range(2):
                    try:
                        importlib.import_module("broken")
                    except KeyError:
                        x += 1
                return [
                    origin == ring.__file__,
                    importlib.import_module(".b", ring.__package__).a.value,
                    importlib.reload(ring.a) is sys.modules["ring.a"],
                    ring.a.__name__,
                    [each.name for each in pkgutil.iter_modules(ring.__path__)],
                    importlib.resources.files("ring").joinpath("b.py").read_text(),
                    importlib.util.find_spec("ring.c"),
                    swapped.value,
                    x,
                ]
        """,
    }
    found = loaded(write(tmp_path, files=files), "ops.py:f")(0)
    assert found == [True, 1, True, "ring.a", ["a", "b"], "from . import a", None, 2, 2]


def test_a_stopped_pipeline_leaves_nothing_behind(bench):
    write(bench.folder)
    pipeline = start(bench, {"m": "ops.py:unpickle"}, "serial")
    answers(pipeline)
    pipeline.stop()
    assert not {"ops", "shapes", "zoo", "plain", "plain.net"} & sys.modules.keys()
    assert os.path.realpath(bench.folder) not in map(os.path.realpath, sys.path)


@pytest.mark.parametrize("lib", ["lib", "../common"])
def test_a_new_replica_runs_what_was_loaded_from_added_folders(bench, lib):
    def write_stages(value):
        for stage in ("one", "two"):
            source = f"""
                import os, sys
                sys.path.insert(0, os.path.join(os.path.dirname(__file__), "{lib}"))
                import early
                def f(x):
                    from kit.late import N
                    return [early.N, N]
            """
            files = {
                "ops": source,
                f"{lib}/early": "from inner import N",
                f"{lib}/inner": "N = VALUE",
                f"{lib}/kit/__init__": "",
                f"{lib}/kit/late": "from .last import N",
                f"{lib}/kit/last": "N = VALUE",
            }
            (bench.folder / stage).mkdir(exist_ok=True)
            write(bench.folder / stage, value, files)

    write_stages(1)
    targets = {stage: f"{stage}/ops.py:f" for stage in ("one", "two")}
    pipeline = start(bench, targets, "parallel")
    write_stages(22)
    assert answers(pipeline) == {"one": [1, 1], "two": [1, 1]}
    (bench.folder / "one" / lib / "inner.py").unlink()
    os.kill(pipeline.stats()["workers"]["w"]["pids"][0], signal.SIGKILL)
    assert answers(pipeline) == {"one": [1, 1], "two": [1, 1]}
    write_stages(22)
    assert answers(start(bench, targets, "parallel")) == {"one": [22, 22], "two": [22, 22]}
