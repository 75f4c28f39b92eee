"""Requests of a session share state, which is never lost unnoticed."""

import os
import signal

import numpy as np
import pytest
from onnx import TensorProto, helper, save
from support.behaviour import in_both_modes, streaming
from support.models import text_model
from support.waiting import wait_until

import stagewise
from stagewise.executor.engine.inbox import call
from stagewise.executor.engine.version import Version


def accumulating(x="inputs.x", **keys):
    return streaming("accumulate", x, state={"so_far": "so_far"}, outputs=["y", "so_far"], **keys)


def tallying(bench, **keys):
    tally = streaming("tally", args=bench.args, stateful="session", outputs=["y", "pid"], **keys)
    return {"tally": tally}, {"y": "tally.y", "pid": "tally.pid"}


def kill(pipeline, pid):
    def restarts():
        return sum(worker["restarts"] for worker in pipeline.stats()["workers"].values())

    before = restarts()
    os.kill(int(pid), signal.SIGKILL)
    wait_until(lambda: restarts() > before)


@in_both_modes
def test_each_session_has_its_own_state_in_the_order_of_acceptance(bench, mode):
    modules = {
        "double": streaming("double_slowly", worker={"replicas": 2}),
        "sum": accumulating("double.y", worker={"replicas": 2}),
    }
    pipeline = bench.start(modules, mode=mode)
    sessions = [pipeline.session() for _ in range(3)]
    sent = [[s.run({"x": x * (n + 1)}) for n, s in enumerate(sessions)] for x in range(12)]
    totals = [[pipeline.get_output(ticket)["y"] for ticket in row] for row in sent]
    assert totals == np.outer(np.cumsum(range(12)), [2, 4, 6]).tolist()


@in_both_modes
def test_a_failed_request_leaves_the_state_as_it_was(bench, mode):
    pipeline = bench.start(
        {"sum": accumulating(), "check": streaming("refuse_negative", "sum.y")}, mode=mode
    )
    with pipeline.session() as session:
        first, failing, last = (session.run({"x": x}) for x in (1, -5, 2))
    with pytest.raises(stagewise.ModuleError):
        pipeline.get_output(failing)
    assert [pipeline.get_output(ticket)["y"] for ticket in (first, last)] == [1, 3]


def test_state_is_kept_though_its_module_is_not_asked_for_or_is_skipped(bench):
    modules = {"even": streaming("is_even"), "sum": accumulating(when="even.y")}
    pipeline = bench.start(modules, {"y": "sum.y", "even": "even.y"}, mode="serial")
    with pipeline.session() as session:
        assert session.infer({"x": 2}, outputs=["even"]) == {"even": True}
        assert session.infer({"x": 3}) == {"even": False}
        assert session.infer({"x": 4})["y"] == 6


@in_both_modes
def test_state_passes_through_the_elements_of_a_stream(bench, mode):
    modules = {
        "count": streaming("count"),
        "sum": accumulating("count.y", for_each=["x"], worker={"replicas": 2}),
    }
    with bench.start(modules, mode=mode).session() as session:
        assert [chunk["y"] for chunk in session.stream({"x": 30})] == list(np.cumsum(range(30)))
        abandoned = session.stream({"x": -1})
        assert [next(abandoned)["y"] for _ in range(3)] == [435, 436, 438]
        with pytest.raises(stagewise.DeadlineError, match="earlier stream"):
            session.infer({"x": 1}, deadline=0.05)
        abandoned.close()
        assert session.infer({"x": 2})["y"] == [435, 436]


def test_the_state_of_a_nested_pipeline_spans_its_modules(bench):
    outputs = {"y": {}, "history": {"dtype": "json"}}
    remember = streaming("remember", inputs={"x": "inputs.x", "history": "inputs.history"})
    bench.write(
        {"remember": {**remember, "outputs": outputs}, "count": streaming("count", "remember.y")},
        {"y": "count.y", "history": "remember.history"},
        name="inner",
        inputs={"x": {}, "history": {"dtype": "json"}},
    )
    state = {"history": {"from": "history", "initial": ["hello"]}}
    chat = {"pipeline": "inner.yaml", "inputs": {"x": "inputs.x"}, "state": state}
    pipeline = bench.start({"chat": chat}, {"y": "chat.y", "history": "chat.history"})
    with pipeline.session() as session:
        assert session.infer({"x": "a"}) == {"y": [0, 1], "history": ["hello", "a"]}
        chunks = list(session.stream({"x": "b"}))
    assert [chunk["y"] for chunk in chunks if "y" in chunk] == [0, 1, 2]
    assert {"history": ["hello", "a", "b"]} in chunks


@pytest.mark.parametrize("axis", [0, 1])
def test_sessions_are_batched_through_a_model(bench, axis):
    shape, other = (["batch", 2, 3], 1) if axis == 0 else ([2, "batch", 3], 0)
    nodes = [
        helper.make_node("Unsqueeze", ["x", "other"], ["wide"]),
        helper.make_node("Add", ["h", "wide"], ["h_next"]),
        helper.make_node("ReduceSum", ["h_next", "other"], ["y"], keepdims=0),
    ]
    ports = {"x": ["batch", 3], "h": shape, "y": ["batch", 3], "h_next": shape}
    ports = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in ports.items()]
    constant = helper.make_tensor("other", TensorProto.INT64, [1], [other])
    graph = helper.make_graph(nodes, "sum", ports[:2], ports[2:], [constant])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    save(model, bench.folder / "sum.onnx")
    module = {
        "onnx": "sum.onnx",
        "inputs": {"x": "inputs.x"},
        "state": {"h": {"from": "h_next", "axis": axis}},
        "batch": {"max_size": 4, "max_wait_ms": 30_000},
    }
    pipeline = bench.start({"sum": module})
    sessions = [pipeline.session() for _ in range(4)]
    for turn in (1, 2, 3):
        sent = [s.run({"x": np.full((1, 3), n, np.float32)}) for n, s in enumerate(sessions)]
        totals = [pipeline.get_output(ticket)["y"].tolist() for ticket in sent]
        assert totals == [[[2 * turn * n] * 3] for n in range(4)]
    assert pipeline.stats()["stages"]["sum"]["tasks"] == 3


@pytest.mark.local_only
def test_large_state_survives_deaths_and_counts_in_the_memory_limit(bench):
    np.save(bench.folder / "zeros.npy", np.zeros(1 << 17))
    state = {"so_far": {"from": "so_far", "initial": {"file": "zeros.npy"}}}
    module = streaming("accumulate_large", state=state, outputs=["y", "so_far"], worker={})
    pipeline = bench.start({"sum": module}, limits={"max_memory_mb": 4})
    with pipeline.session() as session:
        for turn in (1, 2, 3):
            assert session.infer({"x": 1})["y"] == turn << 17
            kill(pipeline, wait_until(lambda: pipeline.stats()["workers"]["sum"]["pids"])[0])
        others = [pipeline.session() for _ in range(4)]
        with pytest.raises(stagewise.OverloadedError, match="sessions"):
            for other in others:
                other.infer({"x": 1})
        others[0].close()
        assert session.infer({"x": 1})["y"] == 4 << 17


@in_both_modes
def test_objects_stay_in_their_replica_and_are_closed_once(bench, mode):
    pipeline = bench.start(*tallying(bench, worker={"replicas": 2}), mode=mode)
    sessions, pids = [pipeline.session(name) for name in "abcd"], set()
    for turn in (1, 2, 3):
        for n, session in enumerate(sessions):
            result = session.infer({"x": n})
            assert result["y"] == n * turn
            pids.add(int(result["pid"]))
    assert len(pids) == (2 if mode == "parallel" else 1)
    sessions[0].close()
    sessions[0].close()
    wait_until(lambda: bench.lines("closed") == ["a"])
    pipeline.stop()
    assert sorted(bench.lines("closed")) == list("abcd")


@in_both_modes
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_cancelled_call_ends_before_its_session_goes_on(bench, mode, concurrency):
    talk = streaming("talk", args=bench.args, stateful="session", concurrency=concurrency)
    pipeline = bench.start({"talk": talk}, mode=mode)
    tickets = {}
    for name, later in (("goes on", [1]), ("ends", [])):
        (bench.folder / "gate").unlink(missing_ok=True)
        with pipeline.session(name) as session:
            pipeline.cancel(bench.hold(session))
            tickets[name] = [session.run({"x": x}) for x in later]
        bench.open_gate()
        wait_until(lambda name=name: name in bench.lines("closed"))
    assert pipeline.get_output(*tickets["goes on"])["y"] == [0, 1]
    cancelled = ["began -1", "ended -1"]
    assert bench.lines("closed") == [
        *cancelled,
        "began 1",
        "ended 1",
        "goes on",
        *cancelled,
        "ends",
    ]


def test_an_early_stop_passes_through_a_module_with_state(bench):
    modules = {
        "count": streaming("count"),
        "sum": accumulating("count.y", for_each=["x"]),
        "first": streaming("first_three", "sum.y", iterate=["x"]),
    }
    with bench.start(modules, mode="serial").session() as session:
        assert session.infer({"x": -1})["y"].tolist() == [0, 1, 3]


def test_a_reload_that_renames_a_module_does_not_reset_its_state_unnoticed(bench):
    pipeline = bench.start({"old": accumulating()}, mode="serial")
    with pipeline.session() as session:
        session.infer({"x": 1})
        renamed = Version(bench.write({"new": accumulating()}), mode="serial", optimize=True)
        call(pipeline._engine.reload, renamed)
        with pytest.raises(stagewise.SessionError, match="'old' was removed in a reload"):
            session.infer({"x": 1})


@pytest.mark.local_only
def test_only_the_sessions_of_a_dead_replica_are_lost_and_each_is_told(bench):
    pipeline = bench.start(*tallying(bench, worker={"replicas": 2}))
    sessions = [pipeline.session(name) for name in "abcd"]
    pids = [session.infer({"x": 1})["pid"] for session in sessions]
    kill(pipeline, pids[0])
    for session, pid in [*zip(sessions, pids, strict=True)] * 2:
        if pid != pids[0]:
            assert session.infer({"x": 0})["y"] == 1
            continue
        with pytest.raises(stagewise.SessionError, match=r"lost its state.*'tally'"):
            session.infer({"x": 1})
    assert pipeline.session("a").infer({"x": 5})["y"] == 5


@pytest.mark.local_only
def test_every_session_that_passed_through_a_stateful_module_is_told_of_its_death(bench):
    counter = streaming("Counter", stateful=True, outputs=["y", "pid"])
    pipeline = bench.start({"counter": counter}, {"y": "counter.y", "pid": "counter.pid"})
    sessions = [pipeline.session() for _ in range(20)]
    kill(pipeline, [session.infer({"x": 0})["pid"] for session in sessions][-1])
    for session in sessions:
        with pytest.raises(stagewise.SessionError, match="lost its state"):
            session.infer({"x": 0})


def test_a_session_that_is_not_live_says_why(bench):
    limits = {"max_sessions": 2, "session_ttl_s": 1}
    pipeline = bench.start({"sum": accumulating()}, mode="serial", limits=limits)
    with pytest.raises(stagewise.InputError, match="needs one"):
        pipeline.infer({"x": 1})
    ended, forgotten = pipeline.session("ended"), pipeline.session("forgotten")
    with pytest.raises(stagewise.InputError, match="is live"):
        pipeline.session("ended")
    with pytest.raises(stagewise.OverloadedError, match="max_sessions"):
        pipeline.session()
    ended.close()
    with pytest.raises(stagewise.NotFoundError, match="'ended' has ended"):
        ended.infer({"x": 1})
    wait_until(lambda: not pipeline.stats()["sessions"]["live"])
    with pytest.raises(stagewise.SessionError, match="session_ttl_s"):
        forgotten.infer({"x": 1})


def test_a_repeated_request_id_does_not_advance_the_state(bench):
    pipeline = bench.start({"sum": accumulating()}, mode="serial", warmup=[{"x": 100}])
    with pipeline.session() as session:
        assert [session.infer({"x": 2}, request_id="a")["y"] for _ in range(2)] == [2, 2]
        assert session.infer({"x": 1})["y"] == 3
    assert session.infer({"x": 2}, request_id="a")["y"] == 2


def test_sessions_share_an_lstm_whichever_call_they_are_at(bench):
    random = np.random.default_rng(0)
    w, r = (", ".join(map(str, random.normal(size=16).round(2))) for _ in "wr")
    text_model(
        bench.folder / "lstm.onnx",
        f"""g (float[n, 2] x, float[1, n, 2] h, float[1, n, 2] c)
            => (float[n, 2] y, float[1, n, 2] h_next, float[1, n, 2] c_next)
            <float[1, 8, 2] w = {{{w}}}, float[1, 8, 2] r = {{{r}}}, int64[1] zero = {{0}}> {{
            step = Unsqueeze(x, zero)
            all, h_next, c_next = LSTM<hidden_size = 2>(step, w, r, "", "", h, c)
            y = Squeeze(h_next, zero) }}""",
    )
    state = {port: {"from": f"{port}_next", "axis": 1} for port in "hc"}
    module = {"onnx": "lstm.onnx", "inputs": {"x": "inputs.x"}, "state": state}
    alone = bench.start({"lstm": module}, mode="serial", name="alone")
    pipeline = bench.start({"lstm": module | {"batch": {"max_size": 2, "max_wait_ms": 30_000}}})
    sessions = {name: (pipeline.session(), alone.session()) for name in "abc"}
    for pair in ("ab", "ca", "bc", "ab"):
        inputs = {name: {"x": random.normal(size=(1, 2)).astype(np.float32)} for name in pair}
        tickets = {name: sessions[name][0].run(inputs[name]) for name in pair}
        for name in pair:
            expected = sessions[name][1].infer(inputs[name])["y"]
            assert pipeline.get_output(tickets[name])["y"] == pytest.approx(expected, abs=1e-6)
    assert pipeline.stats()["stages"]["lstm"]["tasks"] == 4


@pytest.mark.parametrize("initial", [{}, {"initial": [[0], [0]]}])
def test_python_state_is_cut_along_its_axis_where_axis_0_would_fit_too(bench, initial):
    state = {"layers": {"from": "layers", "axis": 1, **initial}}
    batch = {"max_size": 2, "max_wait_ms": 30_000}
    module = streaming("accumulate_layers", state=state, outputs=["layers"], batch=batch)
    pipeline = bench.start({"sum": module}, {"y": "sum.layers"})
    sessions = {x: pipeline.session() for x in (1, 2)}
    for turn in (1, 2):
        sent = {x: session.run({"x": [x]}) for x, session in sessions.items()}
        for x, ticket in sent.items():
            assert pipeline.get_output(ticket)["y"].tolist() == [[turn * x], [turn * x * 10]]
    assert pipeline.stats()["stages"]["sum"]["tasks"] == 2


def test_padding_never_becomes_part_of_a_state(bench):
    kind = {"dtype": "int64", "shape": ["length", "n"]}
    module = streaming(
        "lengthen",
        state={"so_far": {"from": "so_far", "axis": 1}},
        outputs={"so_far": kind},
        batch={"max_size": 2, "max_wait_ms": 30_000, "pad": {"so_far": 0}},
    )
    pipeline = bench.start({"grow": module}, {"y": "grow.so_far"})
    sessions = {x: pipeline.session() for x in (1, 2, 3)}
    turns = dict.fromkeys(sessions, 0)
    for pair in ((1, 2), (3, 1), (1, 2)):
        for x, ticket in [(x, sessions[x].run({"x": [x]})) for x in pair]:
            turns[x] += 1
            assert pipeline.get_output(ticket)["y"].tolist() == [[x]] * turns[x]
