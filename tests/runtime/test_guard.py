"""A fault inside the dispatcher leaves no request without an outcome, and health never lies."""

import os
import signal

import numpy as np
import pytest
from support.behaviour import module, streaming
from support.waiting import is_alive, wait_until

import stagewise
from stagewise.executor.engine.inbox import call
from stagewise.scheduler.machine import events

LARGE = np.ones((40, 1024), np.float32)


def inject(pipeline, kind, error=None):
    """The next command of this kind raises as it is carried out, after those before it."""
    dispatcher = pipeline._engine._current
    carry_out, hits = dispatcher._carry_out, []

    def faulty(commands):
        position = next((n for n, each in enumerate(commands) if type(each) is kind), None)
        if position is None or hits:
            return carry_out(commands)
        hits.append(kind)
        carry_out(commands[:position])
        raise error or RuntimeError("injected")

    call(setattr, dispatcher, "_carry_out", faulty)
    return hits


def is_healthy(pipeline):
    return call(lambda: pipeline._engine.problem) is None


def pids(pipeline):
    return [pid for worker in pipeline.stats()["workers"].values() for pid in worker["pids"]]


@pytest.fixture(scope="module")
def every_command(tmp_path_factory):
    """A pipeline, and for each kind of command something that leads to one."""
    from support.behaviour import Bench

    from stagewise.executor.engine.observer import Observer
    from stagewise.executor.pipeline import ObservedPipeline

    bench = Bench(tmp_path_factory.mktemp("guard"))
    modules = {
        "rows": module("identity", for_each=["x"], worker="w"),
        "gate": module("gated", {"x": "rows.y"}, args=bench.args, timeout_ms=1000, worker="w"),
        "shift": module("Shift", {"x": "gate.y"}, args=bench.args, worker="w"),
    }
    path = bench.write(modules, params={"p": "shift"}, workers={"w": {}})
    with ObservedPipeline(path, [Observer()], mode=None, optimize=True) as pipeline:
        pipeline.set_params("p", {"by": 5})
        yield pipeline


def provoke(pipeline, kind):
    if kind is events.ParamsSet:
        pipeline.set_params("p", {"by": 6})
    elif kind is events.Chunk:
        list(pipeline.stream({"x": LARGE}))
    elif kind is events.Discard:
        # A buffer is given up once its group has grown out of it.
        pipeline.infer({"x": LARGE})
        pipeline.infer({"x": np.ones((400, 1024), np.float32)})
    else:
        if kind is events.Start:
            os.kill(pids(pipeline)[0], signal.SIGKILL)
        pipeline.infer({"x": -LARGE if kind is events.Kill else LARGE})


@pytest.mark.parametrize(
    "kind",
    [kind for kind in events.Command.__args__ if kind is not events.KeepState],
    ids=lambda kind: kind.__name__,
)
def test_a_failure_at_any_command_fails_its_requests_and_the_pipeline_loads_again(
    every_command, kind, caplog
):
    pipeline = every_command
    before = pids(pipeline)
    hits = inject(pipeline, kind)
    with pytest.raises(stagewise.UnavailableError, match=r"internal error.*injected"):
        provoke(pipeline, kind)
    assert hits == [kind]
    wait_until(lambda: is_healthy(pipeline))
    assert not any(map(is_alive, before))
    # With the parameters that were confirmed, and not those whose change failed.
    assert np.array_equal(pipeline.infer({"x": LARGE})["y"], LARGE + 5)
    stats = pipeline.stats()
    assert (stats["requests"]["running"], stats["memory"]["held_bytes"]) == (0, 0)
    wait_until(lambda: " s ago: " in caplog.text and "injected" in caplog.text)


def test_a_failure_as_state_is_kept_is_told_to_its_session_alone(bench):
    keys = {"state": {"so_far": "so_far"}, "outputs": ["y", "so_far"]}
    pipeline = bench.start({"sum": streaming("accumulate", **keys)})
    idle, busy = pipeline.session(), pipeline.session()
    idle.infer({"x": LARGE})
    inject(pipeline, events.KeepState)
    with pytest.raises(stagewise.UnavailableError, match="injected"):
        busy.infer({"x": LARGE})
    wait_until(lambda: is_healthy(pipeline))
    with pytest.raises(stagewise.SessionError, match="lost its state"):
        busy.infer({"x": LARGE})
    assert np.array_equal(idle.infer({"x": LARGE})["y"], 2 * LARGE)


@pytest.mark.parametrize("mode", ["parallel", "serial"])
def test_health_is_red_until_it_has_loaded_again_and_lost_state_is_told(bench, mode):
    modules = {
        "count": module("Counter", args=bench.args, stateful=True),
        "shift": module("Shift", {"x": "count.y"}, args=bench.args),
    }
    pipeline = bench.start(modules, mode=mode)
    assert pipeline.infer({"x": 1})["y"].tolist() == [1]
    waiting = [bench.hold(pipeline, name="counted"), pipeline.run({"x": 2})]
    (bench.folder / "broken").touch()
    call(setattr, pipeline._engine._current._machine, "handle", lambda *_: [].pop())
    with pytest.raises(stagewise.UnavailableError, match="IndexError"):
        pipeline.infer({"x": 3})
    for ticket in waiting:
        with pytest.raises(stagewise.UnavailableError, match="IndexError"):
            pipeline.get_output(ticket, timeout=0)
    with pytest.raises(stagewise.UnavailableError, match="starting again"):
        pipeline.run({"x": 4})
    assert not is_healthy(pipeline)
    bench.open_gate()
    (bench.folder / "broken").unlink()
    wait_until(lambda: is_healthy(pipeline))
    with pytest.raises(stagewise.ModuleError, match="state of module 'count' is lost"):
        pipeline.infer({"x": 5})
    assert pipeline.infer({"x": 6})["y"].tolist() == [6]


@pytest.mark.parametrize(
    ("method", "message"), [("write", "inputs could not be copied"), ("read", "could not be read")]
)
def test_memory_that_cannot_be_mapped_fails_only_its_request(bench, method, message):
    pipeline = bench.start({"m": module("identity")})
    arena, before = pipeline._engine._current._driver.memory, pids(pipeline)

    def refuse(*_):
        raise MemoryError

    setattr(arena, method, refuse)
    with pytest.raises(stagewise.UnavailableError, match=f"{message}: MemoryError"):
        pipeline.infer({"x": LARGE})
    delattr(arena, method)
    assert np.array_equal(pipeline.infer({"x": LARGE})["y"], LARGE)
    assert (pids(pipeline), pipeline.stats()["memory"]["leased_bytes"]) == (before, 0)


def test_results_that_cannot_be_joined_fail_only_their_request(bench, monkeypatch):
    modules = {"rows": module("identity", for_each=["x"]), "m": module("identity", {"x": "rows.y"})}
    pipeline = bench.start(modules)
    before = pids(pipeline)

    def refuse(*_):
        raise OSError("no room")

    with monkeypatch.context() as patch:
        patch.setattr("stagewise.executor.engine.dispatcher.store", refuse)
        with pytest.raises(stagewise.UnavailableError, match=r"could not be joined.*no room"):
            pipeline.infer({"x": LARGE})
    assert np.array_equal(pipeline.infer({"x": LARGE})["y"], LARGE)
    assert pids(pipeline) == before


def test_no_signal_handler_is_touched(bench):
    import ctypes

    def disposition(number):
        action = ctypes.create_string_buffer(256)
        assert ctypes.CDLL(None).sigaction(number, None, action) == 0
        return action.raw[:8]

    libc = ctypes.CDLL(None)
    native = ctypes.cast(libc.getpid, ctypes.c_void_p)
    previous = {n: signal.signal(n, lambda *_: None) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in previous:
            libc.signal(number, native)
        before = [disposition(number) for number in previous]
        with bench.start({"m": module("identity")}) as pipeline:
            pipeline.get_output(pipeline.run({"x": 1}))
            list(pipeline.map([{"x": pipeline.infer({"x": 1})["y"]}]))
        assert [disposition(number) for number in previous] == before
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
