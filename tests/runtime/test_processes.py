"""Workers start from anywhere, get what the file asks for, and leave nothing behind."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.behaviour import module
from support.models import add_model, text_model
from support.waiting import is_alive, wait_until

import stagewise

CHAIN = {"a": module("scale", worker={}), "b": module("scale", {"x": "a.y"}, worker={})}
COUNT = """
g (int64 x) => (int64 y) <int64 zero = {0}, int64 one = {1}> {
    y = Loop(x, "", zero) <body = l (int64 i, bool go, int64 n) => (bool on, int64 m) {
        on = Identity(go)
        m = Add(n, one)
    }>
}
"""


def python(*arguments, prefix=(), **options):
    command = [*prefix, sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_a_script_needs_no_main_guard_and_no_stop(bench):
    script = bench.folder / "script.py"
    script.write_text(
        "import stagewise\nprint('once')\n"
        f"pipeline = stagewise.Pipeline({str(bench.write(CHAIN))!r})\n"
        "print(pipeline.infer({'x': 3})['y'])"
    )
    # The user's own files may have the names of our folders.
    for name in ("scheduler", "executor"):
        (bench.folder / f"{name}.py").write_text("raise ImportError")
    done = python(script, cwd=bench.folder)
    assert (done.stdout, done.stderr, done.returncode) == ("once\n12\n", "", 0)


def test_it_works_as_in_a_notebook(bench):
    """No file behind `__main__`, a loop that is already running, and streams with no descriptor."""
    cell = f"""
import asyncio, io, sys, stagewise
async def cell():
    sys.stdout = sys.stderr = io.StringIO()
    with stagewise.Pipeline({str(bench.write(CHAIN))!r}) as pipeline:
        return pipeline.infer({{'x': 1}})['y'] + (await pipeline.ainfer({{'x': 2}}))['y']
print(asyncio.run(cell()), file=sys.__stdout__)
"""
    assert python("-", input=cell).stdout == "12\n"


def test_a_worker_gets_its_cpus_threads_and_environment(bench):
    cpu = max(os.sched_getaffinity(0))
    worker = {"cpu_affinity": [cpu], "threads": 3, "env": {"COLOUR": "blue"}}
    pipeline = bench.start({"m": module("surroundings", worker=worker)})
    assert pipeline.infer({"x": 0})["y"] == repr(([cpu], "3", "blue"))
    with pytest.raises(stagewise.ConfigError, match="1000"):
        bench.start({"m": module("surroundings", worker={"cpu_affinity": [1000]})})


def test_replicas_are_processes_and_serial_mode_is_not(bench):
    modules = {"m": module("pid", worker={"replicas": 2})}
    pipeline = bench.start(modules)
    seen = {int(result["y"]) for result in pipeline.map([{"x": 0}] * 200)}
    assert seen == set(pipeline.stats()["workers"]["m"]["pids"]) - {os.getpid()}
    assert len(seen) == 2
    assert bench.start(modules, mode="serial").infer({"x": 0})["y"] == os.getpid()


def test_stop_leaves_no_process_thread_or_descriptor(bench):
    def use():
        pipeline = bench.start(CHAIN)
        pipeline.infer({"x": np.ones(100_000)})
        pids = [pid for worker in pipeline.stats()["workers"].values() for pid in worker["pids"]]
        pipeline.stop()
        assert pids and not any(map(is_alive, pids))

    def footprint():
        return len(os.listdir("/proc/self/fd")) + threading.active_count()

    use()
    before = footprint()
    use()
    wait_until(lambda: footprint() <= before)


def test_a_forgotten_pipeline_stops_by_itself(bench):
    pipeline = stagewise.Pipeline(bench.write(CHAIN))
    (pid,) = pipeline.stats()["workers"]["a"]["pids"]
    del pipeline
    gc.collect()
    wait_until(lambda: not is_alive(pid))


def test_a_killed_parent_takes_a_busy_worker_and_its_children_along(bench):
    (bench.folder / "busy.py").write_text(
        "import ctypes, os, subprocess, pathlib\n"
        "def run(x, folder):\n"
        "    child = subprocess.Popen(['sleep', '600'])\n"
        "    pathlib.Path(folder, 'log').write_text(f'{os.getpid()}\\n{child.pid}\\n')\n"
        "    ctypes.PyDLL(None).sleep(600)  # holds the GIL\n"
    )
    path = bench.write({"m": module("", python="busy.py:run", args=bench.args, worker={})})
    code = f"import stagewise; stagewise.Pipeline({str(path)!r}).infer({{'x': 0}})"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            wait_until(lambda: len(bench.lines()) == 2)
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_alive, bench.lines())))


def test_200_mb_tensors_pass_with_a_64_mb_dev_shm(bench):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or python("-c", "", prefix=prefix).returncode:
        pytest.skip("cannot mount a small /dev/shm here")
    code = f"""
import shutil, numpy, stagewise
with stagewise.Pipeline({str(bench.write(CHAIN))!r}) as pipeline:
    y = pipeline.infer({{'x': numpy.ones(200 << 20, 'int8')}})['y']
print(shutil.disk_usage('/dev/shm').total >> 20, y.nbytes >> 20, y.min(), y.max())
"""
    assert python("-c", code, prefix=prefix).stdout == "64 200 4 4\n"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_pipeline_survives_a_signal_handler_that_raises_at_any_moment(bench, name):
    code = f"""
import os, random, signal, threading, stagewise
random.seed(0)
signal.signal(signal.{name}, signal.default_int_handler)
with stagewise.Pipeline({str(bench.write(CHAIN))!r}) as pipeline:
    for turn in range(150):
        timer = threading.Timer(0.01 + random.random() / 100, os.kill, (os.getpid(), signal.{name}))
        try:
            timer.start()
            while turn % 2:
                pipeline.infer({{'x': 1}})
            for result in pipeline.map({{'x': x}} for x in range(10**9)):
                pass
        except KeyboardInterrupt:
            assert pipeline.infer({{'x': 1}}, deadline=30)['y'] == 4
print(pipeline.stats()['requests']['running'])
"""
    assert python("-c", code).stdout == "0\n"


def test_callers_on_many_threads_lose_no_reply_and_no_death(bench):
    pipeline = bench.start(CHAIN)
    is_over = threading.Event()

    def call(x):
        results = []
        while not is_over.is_set():
            results.append(pipeline.infer({"x": np.array(x)}, deadline=60)["y"].item())
        return set(results)

    def worker():
        return pipeline.stats()["workers"]["b"]

    with ThreadPoolExecutor(3) as threads:
        results = threads.map(call, range(3))
        try:
            for restarts in (1, 2):
                wait_until(lambda: worker()["pids"] and pipeline.stats()["requests"]["ok"] > 50)
                os.kill(worker()["pids"][0], signal.SIGKILL)
                wait_until(lambda n=restarts: worker()["restarts"] == n and worker()["ready"])
        finally:
            is_over.set()
        assert list(results) == [{0}, {4}, {8}]


def test_reports_on_brief_models_all_arrive_though_their_replica_is_killed(bench):
    add_model(bench.folder / "add.onnx", 1.0, shape=[1])
    pipeline = bench.start({"m": {"onnx": "add.onnx", "inputs": {"x": "inputs.x"}, "worker": {}}})
    results = []
    for result in pipeline.map({"x": np.float32([x])} for x in range(3000)):
        results.append(result["y"].item())
        if len(results) in (1000, 2000):
            os.kill(wait_until(lambda: pipeline.stats()["workers"]["m"]["pids"])[0], signal.SIGKILL)
    assert results == [*range(1, 3001)]
    assert pipeline.stats()["workers"]["m"]["restarts"] == 2


def test_a_cancel_reaches_calls_that_wait_behind_more_than_a_socket_holds(bench):
    pipeline = bench.start({"m": module("gated", args=bench.args, worker={})})
    stage = pipeline._engine._current._machine.workers["m"].stages[0]
    stage.typical_s = 0.0
    held = bench.hold(pipeline)
    for ticket in [pipeline.run({"x": np.full(30_000, 7, np.int8)}) for _ in range(15)]:
        pipeline.cancel(ticket)
    bench.open_gate()
    pipeline.get_output(held)
    pipeline.infer({"x": 1})
    assert bench.lines() == ["-1", "1"]


def test_a_report_is_not_held_for_a_model_that_turns_out_slow(bench):
    text_model(bench.folder / "count.onnx", COUNT)
    pipeline = bench.start({"m": {"onnx": "count.onnx", "inputs": {"x": "inputs.x"}, "worker": {}}})
    stage = pipeline._engine._current._machine.workers["m"].stages[0]
    stage.typical_s = 0.0
    os.kill(pid := pipeline.stats()["workers"]["m"]["pids"][0], signal.SIGSTOP)
    quick, _ = pipeline.run({"x": 2}), pipeline.run({"x": 1 << 60})
    os.kill(pid, signal.SIGCONT)
    assert pipeline.get_output(quick, timeout=60)["y"] == 2


def test_a_fork_that_goes_on_with_map_takes_no_reply_from_its_parent(bench):
    code = f"""
import os, stagewise
with stagewise.Pipeline({str(bench.write({"m": module("slow_if_odd", worker={})}))!r}) as pipeline:
    results = pipeline.map([{{'x': 1}}] * 30)
    next(results)
    if os.fork() == 0:
        try:
            list(results)
        except stagewise.StoppedError:
            print('refused', flush=True)
        os._exit(0)
    os.wait()
    print(len(list(results)))
"""
    assert python("-c", code).stdout == "refused\n29\n"


def test_a_fork_can_neither_use_nor_stop_nor_prolong_the_workers(bench):
    code = f"""
import os, signal, sys, stagewise
pipeline = stagewise.Pipeline({str(bench.write(CHAIN))!r})
done, tell = os.pipe()
if os.fork() == 0:
    try:
        pipeline.run({{'x': 1}})
    except stagewise.StoppedError as error:
        print(error, flush=True)
    pipeline.stop()
    os.write(tell, b'.')
    sys.stdin.read()
    os._exit(0)
os.read(done, 1)
print(pipeline.infer({{'x': 1}})['y'], *pipeline.stats()['workers']['a']['pids'], flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        assert "after a fork" in parent.stdout.readline()
        result, worker = parent.stdout.readline().split()
        assert result == "4"
        wait_until(lambda: not is_alive(worker))
