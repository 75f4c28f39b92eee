"""Start, stop, reload, drain and death."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.servers import PIPELINES, Server, command_line, worker_pids, write_pipeline
from support.waiting import is_alive, wait_until

import stagewise
from stagewise.proto import pipeline_executor_pb2 as pb

TWICE = """
    inputs: {x: {dtype: float32, shape: [n]}}
    modules:
      a: {python: stages.py:Scale, args: {factor: FACTOR}, inputs: {x: inputs.x}, outputs: [y]}
      b: {python: stages.py:Scale, args: {factor: FACTOR}, inputs: {x: a.y}, outputs: [y]}
    outputs: {y: b.y}
"""
STUCK_AT_LOAD = """
from pathlib import Path
import time

Path(__file__).with_name("loading").touch()
time.sleep(600)
"""


def test_stop_drains_and_results_outlive_a_new_init(server, client, hold, door):
    tickets = [hold.run(door.request(key)) for key in "ab"]
    pids = worker_pids(hold)
    assert worker_pids(client.init("hold")) == pids
    with ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(hold.stop)
        try:
            wait_until(lambda: client.list()["hold"] == "stopped")
            with pytest.raises(stagewise.StoppedError):
                hold.run(door.request("c"))
        finally:
            door.open()
        stopping.result()
    hold.stop()
    assert (server.health("hold"), server.health()) == ("NOT_SERVING", "SERVING")
    assert not any(map(is_alive, pids))
    assert hold.get_output(tickets[0]) == door.request("a")
    client.init("hold")
    assert hold.get_output(tickets[1]) == door.request("b")
    assert hold.infer(door.request("c")) == door.request("c")


def test_stop_without_drain_cancels(hold, door):
    tickets = [hold.run(door.request(key)) for key in "ab"]
    hold.stop(drain=False)
    for ticket in tickets:
        with pytest.raises(stagewise.CancelledError):
            hold.get_output(ticket)


def test_reloads_under_load_answer_each_request_by_one_version(tmp_path):
    def write(factor):
        return write_pipeline(tmp_path, "twice", TWICE.replace("FACTOR", factor))

    answers, finished = [], threading.Event()

    def load():
        while not finished.wait(0.002):
            answers.append(pipeline.get_output(pipeline.run({"x": [1]}))["y"].item())

    with Server(write("2")) as server, ThreadPoolExecutor(1) as thread:
        client = server.client()
        pipeline = client.pipeline("twice")
        loading = thread.submit(load)
        try:
            wait_until(lambda: 4 in answers)
            write("3")
            client.init("twice", reload=True)
            assert pipeline.infer({"x": [1]})["y"] == 9
            write("[unclosed")
            with pytest.raises(stagewise.ConfigError, match=r"twice\.yaml"):
                client.init("twice", reload=True)
            server.signal(signal.SIGHUP)
            wait_until(lambda: server.log.count("keeps its old version") == 2)
            assert pipeline.infer({"x": [1]})["y"] == 9
            write("5")
            server.signal(signal.SIGHUP)
            wait_until(lambda: 25 in answers or loading.done())
        finally:
            finished.set()
        loading.result()
    assert set(answers) == {4, 9, 25}
    assert answers == sorted(answers)


def test_health_follows_a_worker_that_cannot_start(server, client, folder, tmp_path):
    fuse = tmp_path / "fuse"
    text = PIPELINES["scale"].replace("Scale,", f"Scale, args: {{fuse: '{fuse}'}},")
    write_pipeline(folder, "fused", text)
    pipeline = client.init("fused")
    watch = health_pb2_grpc.HealthStub(server.channel()).Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    fuse.touch()
    for pid in worker_pids(pipeline):
        os.kill(pid, signal.SIGKILL)
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    assert (server.health("fused"), client.list()["fused"]) == ("NOT_SERVING", "unhealthy")
    with pytest.raises(stagewise.UnavailableError, match="the fuse has blown"):
        pipeline.infer({"x": [1]})
    fuse.unlink()
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    assert pipeline.infer({"x": [1]})["y"] == 2
    with pytest.raises(grpc.RpcError) as unknown:
        server.health("nope")
    assert unknown.value.code() == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_and_clients_can_still_fetch(folder, door, number):
    with Server(folder / "hold.yaml", "--grace", 120) as server, ThreadPoolExecutor(2) as threads:
        pipeline = server.client().pipeline("hold")
        try:
            ticket = pipeline.run(door.request("run"))
            inferred = threads.submit(pipeline.infer, door.request("infer"))
            mapped = threads.submit(list, pipeline.map([door.request("map")]))
            wait_until(lambda: pipeline.stats()["requests"]["running"] == 3)
            pids = worker_pids(pipeline)
            # As a terminal sends Ctrl-C: to the whole group.
            os.killpg(server.process.pid, number)
            wait_until(lambda: server.health() == "NOT_SERVING")
            with pytest.raises(stagewise.UnavailableError, match="shutting down"):
                pipeline.run(door.request("late"))
        finally:
            door.open()
        assert inferred.result() == door.request("infer")
        assert mapped.result() == [door.request("map")]
        wait_until(lambda: not any(map(is_alive, pids)))
        assert pipeline.get_output(ticket) == door.request("run")
        assert server.wait() == 0
        assert door.starts("run") == 1
        assert "Traceback" not in server.log


@pytest.mark.parametrize(("grace", "signals"), [(0.1, 1), (3600, 2)])
def test_the_grace_time_or_a_second_signal_ends_the_drain(folder, door, grace, signals):
    with Server(folder / "hold.yaml", "--grace", grace) as server, ThreadPoolExecutor(1) as thread:
        pipeline = server.client().pipeline("hold")
        waiting = thread.submit(pipeline.infer, door.request("stuck"))
        wait_until(lambda: door.starts("stuck"))
        for _ in range(signals):
            server.signal()
            wait_until(lambda: "draining" in server.log)
        assert server.wait() == 0
        assert isinstance(waiting.exception(), stagewise.CancelledError)


def test_a_signal_ends_a_server_that_is_still_loading(tmp_path):
    (tmp_path / "stages.py").write_text(STUCK_AT_LOAD)
    with Server(write_pipeline(tmp_path, "echo"), wait=False) as server:
        wait_until((tmp_path / "loading").exists)
        server.signal()
        assert server.wait() == 0


def test_sigkill_leaves_no_process_even_if_a_worker_is_busy(folder, door):
    with Server(folder / "hold.yaml") as server:
        pipeline = server.client().pipeline("hold")
        ticket = pipeline.run(door.request("busy"))
        wait_until(lambda: door.starts("busy"))
        pids = worker_pids(pipeline)
        assert pids and all(map(is_alive, pids))
        server.signal(signal.SIGKILL)
        # Shared memory has no name, so it goes with the last process that maps it.
        wait_until(lambda: not any(map(is_alive, pids)))
        with pytest.raises(stagewise.UnavailableError):
            pipeline.get_output(ticket)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_server_on_the_port_exits_with_an_error(server, folder, host):
    second = command_line("serve", folder / "echo.yaml", "--host", host, "--port", server.port)
    assert (second.returncode, second.stdout) == (1, "")
    assert second.stderr == f"error: cannot listen on {server.target}: Address already in use\n"


def test_a_drain_lets_a_slow_stream_take_every_accepted_reply(folder):
    size = pb.Tensor(name="size", dtype="int64", data=(1 << 20).to_bytes(8, "little"))
    burst = pb.StreamRequests(requests=[pb.RunRequest(pipeline="zeros", inputs=[size])] * 200)
    with Server(folder / "zeros.yaml", "--mode", "serial", "--grace", 120) as server:
        pipeline = server.client().pipeline("zeros")
        call = server.stub().InferStream(iter([burst]))
        wait_until(lambda: pipeline.stats()["requests"]["ok"] > 48)
        server.signal()
        # Longer than the time that is left for the last replies once a drain has ended.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2.5)
        accepted, replies = pipeline.stats()["requests"]["accepted"], []
        with pytest.raises(grpc.RpcError, match="shutting down"):
            for message in call:
                replies += [len(reply.outputs) for reply in message.replies]
        assert sum(replies) == accepted
        assert server.wait() == 0
