import json
import os
import re
import time

import numpy as np
import pytest
import ray
from support.behaviour import RAY_ADDRESS, module
from support.models import add_model, matmul_model
from support.monitoring import ODD, scrape, write_chain
from support.ray_cluster import bytes_at_head
from support.servers import Server
from support.waiting import wait_until

import stagewise
from stagewise.executor.engine.engine import Engine
from stagewise.executor.engine.inbox import call
from stagewise.executor.engine.observer import Observer
from stagewise.executor.engine.version import Version
from stagewise.executor.pipeline import ObservedPipeline

MB = 1 << 20
SHIPPED = """
import os
from pathlib import Path
from tools.words import GREETING

def greet(x, tables):
    note = Path(__file__).with_name("note.txt").read_text()
    secret = Path(__file__).with_name(".env").exists()
    return f"{GREETING} {note} {Path(tables, 'deep/a.txt').read_text()} {secret}"

def where(x):
    return os.environ["STAGEWISE_CACHE_DIR"].split("/")[-2]

def card(x):
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["PRICE"], len(os.sched_getaffinity(0))

def crash_once(x, mark):
    if x == 1 and not os.path.exists(mark):
        Path(mark).touch()
        os._exit(1)
    return x * 0, x.repeat(1 << 20)
"""


def on(node, **keys):
    return {"resources": {node: 1}, **keys}


def own(bench, function, inputs=None, **keys):
    (bench.folder / "tools").mkdir(exist_ok=True)
    (bench.folder / "tools" / "words.py").write_text("GREETING = 'hello'")
    (bench.folder / "own.py").write_text(SHIPPED)
    return {**module(function, inputs, **keys), "python": f"own.py:{function}"}


def calls_in(trace):
    return sum(map(int, re.findall(r'"calls": ?(\d+)', trace.read_text())))


def live_objects():
    return len(ray._private.worker.global_worker.core_worker.get_all_reference_counts())


def test_files_reach_a_node_once_and_a_reload_sends_only_what_changed(private, cluster_folder):
    folder = private.folder
    weights = np.random.default_rng(0).random((1024, 2048), np.float32)
    matmul_model(folder / "big.onnx", weights, external=True)
    add_model(folder / "add.onnx", 1.0)
    (folder / "note.txt").write_text("old")
    (folder / ".env").write_text("a secret")
    (tables := folder.with_name(f"{folder.name}-tables") / "deep").mkdir(parents=True)
    (tables / "a.txt").write_text("table")
    modules = {
        "big": {"onnx": "big.onnx", "inputs": {"x": "inputs.x"}, "worker": "w"},
        "add": {"onnx": "add.onnx", "inputs": {"x": "big.y"}, "worker": "w"},
        "greet": own(private, "greet", files={"tables": str(tables.parent)}, worker="w"),
    }
    outputs, x = {"y": "add.y", "text": "greet.y"}, np.ones((1, 1024), np.float32)
    before = bytes_at_head()
    path = private.write(modules, outputs, workers={"w": on("left", replicas=2)})
    engine = call(Engine.start, Version(path))

    def infer():
        request = engine.version.checker.request({"x": x})
        return call(lambda: engine.outcome(engine.submit(request))).result()

    try:
        assert weights.nbytes < (bytes_at_head() - before)[1] < 1.5 * weights.nbytes
        steps = [step.parts for stage in engine.plan.root.walk() for step in stage.steps]
        assert ("big", "add") in steps
        np.testing.assert_allclose(infer()["y"], x @ weights + 1, rtol=1e-4)
        assert infer()["text"] == "hello old table False"

        (folder / "note.txt").write_text("new")
        before = bytes_at_head()
        call(engine.reload, Version(path))
        assert (bytes_at_head() - before)[1] < 0.5 * weights.nbytes
        assert infer()["text"] == "hello new table False"
    finally:
        call(engine.stop)
    assert len(list(cluster_folder.glob("*/cache/shipped/*/big.onnx.data"))) == 1


def test_tensors_go_node_to_node_are_read_where_they_lie_and_are_released(private):
    modules = {
        "a": module("inflate", {"x": "inputs.x", "size": "inputs.size"}, worker=on("left")),
        "b": module("identity", {"x": "a.y"}, worker=on("right")),
        "near_a": own(private, "where", {"x": "a.y"}, worker="both"),
        "near_b": own(private, "where", {"x": "b.y"}, worker="both"),
    }
    # Only one such replica fits on a node.
    both = {"both": {"replicas": 2, "threads": 5}}
    pipeline = private.start(modules, {"a": "near_a.y", "b": "near_b.y"}, workers=both)
    idle = live_objects()

    def traffic(size, output, node):
        before = bytes_at_head()
        for _ in range(10):
            assert pipeline.infer({"x": 1, "size": size}, outputs=[output])[output] == node
        return (bytes_at_head() - before) / 10

    assert max(traffic(MB, "a", "left")) < MB / 10
    assert max(traffic(MB, "b", "right")) < MB / 10
    # Ray by itself would send this size through the server.
    assert max(traffic(96 << 10, "b", "right")) < 96 << 10
    wait_until(lambda: live_objects() <= idle, "the objects are released")
    assert pipeline.stats()["memory"]["managed_bytes"] == 0


def test_replicas_that_ask_for_nothing_are_spread_and_keep_off_the_servers_node(private):
    pipeline = private.start({"m": own(private, "where", worker={"replicas": 4})})
    assert {result["y"].item() for result in pipeline.map([{"x": 0}] * 200)} == {"left", "right"}


def test_a_result_is_taken_before_its_module_writes_to_it_again(private):
    modules = {"a": module("Recycler", worker={}), "b": module("identity", {"x": "a.y"}, worker={})}
    results = private.start(modules).map({"x": np.full((2, MB // 8), n)} for n in range(20))
    assert [np.unique(result["y"]).tolist() for result in results] == [[n] for n in range(20)]


def test_a_server_gives_metrics_and_a_trace(private):
    config, trace = write_chain(private.folder), private.folder / "trace.json"
    config.write_text(config.read_text() + "cluster: {ray: auto}\n")
    with Server(config, "--http-port", 0, "--trace", trace) as server:
        with stagewise.Client(server.target) as client:
            assert len(list(client.pipeline("chain").map([{"x": [1.0]}] * 20))) == 20
        wait_until(lambda: scrape(server)("requests_total", outcome="ok") == 20, "all are counted")
        wait_until(lambda: calls_in(trace) == 40, "the trace is written")
    events = json.loads(trace.read_text())
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks == {f"{ODD} #0", "slow #0", "slow #1"}
    slow = [event for event in events if event["name"] == "slow"]
    assert sum(event["args"]["calls"] for event in slow) == 20
    assert min(event["dur"] for event in slow) >= 60_000
    # The nodes' clocks are days apart.
    assert max(event["ts"] for event in slow) - min(event["ts"] for event in slow) < 600e6


def test_a_tensor_outlives_the_actor_that_made_it(private, bench):
    args = {"mark": str(bench.folder / "crashed")}
    modules = {
        "make": own(private, "crash_once", args=args, outputs=["zero", "big"], worker=on("left")),
        "gate": module("gated", {"x": "inputs.gate"}, args=bench.args, worker="w"),
        "read": module("add", {"a": "make.big", "b": "gate.y"}, worker="w", side_effects=True),
    }
    pipeline = private.start(modules, workers={"w": on("right")})
    first = pipeline.run({"x": 7, "gate": -1})
    wait_until(lambda: pipeline.stats()["stages"]["make"]["calls"] == 1, "the tensor is made")
    second = pipeline.run({"x": 1, "gate": 0})
    wait_until(lambda: pipeline.stats()["workers"]["make"]["restarts"] == 1, "its maker is dead")
    bench.open_gate()
    assert (pipeline.get_output(first)["y"] == 6).all()
    assert (pipeline.get_output(second)["y"] == 1).all()
    assert pipeline.stats()["stages"]["make"]["calls"] == 2


def test_a_worker_gets_its_device_and_its_times_are_on_the_servers_clock(private):
    class Recorder(Observer):
        def __init__(self):
            self.tasks = []

        def task_finished(self, record):
            self.tasks.append(record)

    cpus = [min(os.sched_getaffinity(0))]
    worker = {"resources": {"GPU": 1}, "env": {"PRICE": "$$HOME"}, "cpu_affinity": cpus}
    card = own(private, "card", outputs=["card", "price", "cpus"], worker=worker)
    recorder, began = Recorder(), time.monotonic()
    config = private.write({"card": card}, ["card.card", "card.price", "card.cpus"])
    pipeline = ObservedPipeline(config, [recorder], mode=None, optimize=True)
    try:
        wait_until(lambda: "GPU" not in ray.available_resources(), "the card is taken")
        assert [value.item() for value in pipeline.infer({"x": 1}).values()] == ["0", "$HOME", 1]
    finally:
        pipeline.stop()
    (task,) = recorder.tasks
    slack = 1e-6
    assert began < task.sent_at <= task.started_at + slack
    assert task.started_at <= task.ended_at <= task.reported_at + slack


@pytest.mark.parametrize(
    ("worker", "message"),
    [
        ({"resources": {"tpu": 2}}, "worker 'm' needs 2 tpu .* no node has more than 0 tpu"),
        # Only the node looks for the card, which it claims and has not.
        ({"device": "cuda:3"}, "failed while it loaded: device cuda:0 is not there"),
        ({"threads": 9}, "needs 9 CPU for each replica, but no node has more than 8 CPU"),
        ({"device": "cuda:0", "replicas": 2}, "1 GPU .* room for only 1 of its 2 replicas"),
    ],
)
def test_what_the_cluster_lacks_is_named_at_init(private, worker, message):
    with pytest.raises(stagewise.ConfigError, match=message):
        private.start({"m": module("identity", worker=worker)})


def test_room_that_others_hold_is_not_waited_for_without_end(private, monkeypatch):
    worker = {"resources": {"left": 70}}
    private.start({"m": module("identity", worker=worker)})
    monkeypatch.setattr("stagewise.executor.drivers.ray.launch._NO_ROOM_S", 1.0)
    with pytest.raises(
        stagewise.ConfigError, match=r"no room .* 70 left, and only 30 left is free"
    ):
        private.start({"m": module("identity", worker=worker)})

    config = private.write({"m": module("identity")})
    config.write_text(config.read_text().replace(RAY_ADDRESS, "local"))
    with pytest.raises(stagewise.ConfigError, match="another pipeline of this process uses"):
        stagewise.Pipeline(config)


def test_a_hung_call_with_a_large_input_is_timed_out(private, bench):
    pipeline = private.start({"m": module("gated", args=bench.args, timeout_ms=200)})
    with pytest.raises(stagewise.ModuleError, match="timeout_ms"):
        pipeline.infer({"x": np.full(MB, -1, np.int8)})
