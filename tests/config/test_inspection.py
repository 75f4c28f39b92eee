"""User code is imported in a short-lived process, unless the mode is serial."""

import os
import signal
import subprocess
import sys
import time

import pytest

RECORD = """
import os
with open(os.path.join(os.path.dirname(__file__), "imports.log"), "a") as log:
    print(os.getpid(), os.environ.get("FLAVOUR"), file=log)
def f(): return 0
"""
PLUGIN = """
import os
from stagewise.executor.backends.base import Backend
from stagewise.scheduler.signature import Signature, TensorType

class Ports(Backend):
    def inspect(self, spec, resources):
        with open(os.path.join(spec.folder, "inspected.log"), "a") as log:
            print(spec.name, resources.device, file=log)
        return Signature({}, dict.fromkeys(spec.target, TensorType("int8")))

    def load(self, spec, signature, resources):
        raise NotImplementedError
"""


def modules(*entries):
    lines = (f"  m{index}: {{side_effects: true, {entry}}}" for index, entry in enumerate(entries))
    return "\n".join(["modules:", *lines])


def imports(project):
    lines = (project.folder / "imports.log").read_text().splitlines()
    return [(int(pid), flavour) for pid, flavour in map(str.split, lines)]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")


def test_one_process_for_each_environment(project):
    project.write("a.py", RECORD)
    project.write("b.py", RECORD)
    text = modules(
        "python: 'a.py:f'", "python: 'a.py:f', worker: {env: {FLAVOUR: mint}}", "python: 'b.py:f'"
    )
    project.load(f"mode: serial\n{text}", mode="parallel")
    (first, plain), (second, _), (third, flavoured) = imports(project)
    assert os.getpid() != first == second != third
    assert (plain, flavoured) == ("None", "mint")
    assert not is_running(first)
    assert not is_running(third)


def test_serial_mode_stays_in_process(project):
    project.write("a.py", RECORD)
    graph = project.load("mode: serial\n" + modules("python: 'a.py:f'"), mode=None)
    assert graph.mode == "serial"
    assert imports(project) == [(os.getpid(), "None")]


def test_a_crash_is_one_module_s_mistake(project):
    project.write("kills.py", "import os; os.kill(os.getpid(), 9)")
    project.write("exits.py", "import sys; sys.exit(3)")
    # The child keeps the inspector's socket open until the other end is closed.
    project.write(
        "forks.py",
        """
        import os, select, sys
        if os.fork() == 0:
            select.select([int(sys.orig_argv[-1])], [], [])
        os._exit(4)
        """,
    )
    text = modules(
        *(f"python: '{name}.py:f'" for name in ("kills", "exits", "forks")),
        "python: 'stages.py:one'",
    )
    killed, exited, forked, unbound = project.errors(text, "parallel")
    assert "module 'm0': the process that was loading it was killed by SIGKILL" in killed
    assert "module 'm1'" in exited
    assert "SystemExit: 3" in exited
    assert "module 'm2': the process that was loading it exited with status 4" in forked
    assert "module 'm3' input 'x' is not bound" in unbound


def test_a_module_has_no_stdin_and_prints_to_stderr(project, capfd):
    project.write("noisy.py", "import sys\nprint('read', repr(sys.stdin.read()))\ndef f(): pass")
    project.load(modules("python: 'noisy.py:f'"), "parallel")
    assert capfd.readouterr() == ("", "read ''\n")


def test_a_plugin_kind_on_the_parent_s_path(project, monkeypatch):
    project.write("site/ports_plugin.py", PLUGIN)
    project.write("site/ports-1.dist-info/METADATA", "Name: ports\nVersion: 1\n")
    points = "[stagewise.backends]\nmy-ports = ports_plugin:Ports\n"
    project.write("site/ports-1.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend(project.folder / "site")
    text = modules(*["my-ports: [p, q]"] * 3, "my-ports: [p, q], worker: {device: 'cuda:1'}")
    graph = project.load(f"{text}\noutputs: [m2.1]", "parallel")
    assert graph.outputs == {"0": ("m2.q",)}
    # Identical modules are inspected once.
    assert (project.folder / "inspected.log").read_text() == "m0 cpu\nm3 cuda:1\n"


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_hanging_import_ends_with_its_parent(project, ending):
    project.write("hangs.py", f"{RECORD}\nprint(os.getpid())\nimport time\ntime.sleep(600)")
    path = project.write("main.yaml", modules("python: 'hangs.py:f'"))
    script = (
        "import signal, sys; from stagewise.executor.config.loader import load_graph;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); load_graph(sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stderr=subprocess.PIPE) as parent:
        inspector = int(parent.stderr.readline())
        assert is_running(inspector)
        parent.send_signal(ending)
        parent.communicate()
    while is_running(inspector):
        time.sleep(0.02)
