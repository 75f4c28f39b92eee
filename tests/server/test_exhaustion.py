"""Resources run out, callers wait and loads hang; the server goes on answering."""

import os
import resource
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
from support.servers import COMMAND, PIPELINES, Server, environment, write_pipeline
from support.waiting import is_alive, wait_until

import stagewise
from stagewise.proto import open_inference_pb2 as inference
from stagewise.proto import pipeline_executor_pb2 as pb
from stagewise.proto.wire import field_header

MB = 1 << 20
STAGES = """
import logging, os, sys, time
from pathlib import Path

import numpy as np


class Slow:
    def __init__(self, folder):
        if Path(folder, "hang").exists():
            Path(folder, f"loading{os.getpid()}").touch()
            time.sleep(600)
        self.by = 0

    def set_params(self, params):
        self.by = int(params["by"])

    def __call__(self, x):
        while x < 0:
            time.sleep(1)
        return x + self.by


def flood(x):
    while x:
        print("x" * 4096, file=sys.stderr)
    return x


class Count:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        Path(x.item()).touch()
        while not Path(x.item() + ".go").exists():
            time.sleep(0.002)
        return np.full(100_000 * self.calls, self.calls)


def talk(x):
    logging.getLogger(__name__).info("got %s", x)
    logging.debug("too fine")
    return x
"""


def write(folder, function, keys="", top=""):
    (folder / "more.py").write_text(STAGES)
    module = f"{{python: more.py:{function}, inputs: {{x: inputs.x}}, outputs: [y], {keys}}}"
    return write_pipeline(folder, "p", f"modules: {{m: {module}}}\noutputs: {{y: m.y}}\n{top}")


def write_slow(folder):
    return write(folder, "Slow", f"args: {{folder: '{folder}'}}", "params: {g: m}")


def peak_mb(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def cap_memory(server, megabytes):
    """The server can allocate only this much more. Shared memory is not counted."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    limit = int(status.partition("VmData:")[2].split()[0]) * 1024 + megabytes * MB
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, limit))


def lowest_free_descriptor(pid):
    used = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    return min(set(range(len(used) + 1)) - used)


def test_with_no_descriptor_left_a_request_has_an_outcome_and_sigterm_works(folder):
    with Server(folder / "zeros.yaml") as server:
        pipeline, pid = server.client().pipeline("zeros"), server.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free_descriptor(pid), limits[1]))
        with pytest.raises(stagewise.UnavailableError, match="Too many open files"):
            pipeline.infer({"size": MB})
        assert pipeline.infer({"size": 3})["y"].size == 3
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert pipeline.infer({"size": MB})["y"].size == MB
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (lowest_free_descriptor(pid), limits[1]))
        server.signal()
        assert server.wait() == 0, server.log


def test_idle_connections_leave_the_server_its_descriptors(folder, monkeypatch):
    monkeypatch.setattr("support.servers.COMMAND", ("prlimit", "--nofile=256", *COMMAND))
    with Server(folder / "zeros.yaml") as server, ExitStack() as idle:
        pipeline = server.client().pipeline("zeros")
        for _ in range(300):
            last = idle.enter_context(socket.create_connection(("127.0.0.1", server.port), 60))
        # The server has come to it, and has hung up.
        assert last.recv(1) == b""
        assert pipeline.infer({"size": MB})["y"].size == MB
        server.signal()
        assert server.wait() == 0, server.log


def test_waiting_changes_hold_no_thread_and_a_forced_stop_gets_through(tmp_path):
    with Server(write_slow(tmp_path)) as server:
        pipeline, stub = server.client().pipeline("p"), server.stub()
        hung = pipeline.run({"x": -1})
        by = pb.Tensor(name="by", dtype="int8", data=b"\1")
        change = pb.SetParamsRequest(pipeline="p", group="g", params=[by])
        threads = len(os.listdir(f"/proc/{server.process.pid}/task"))
        calls = [stub.SetParams.future(change) for _ in range(300)]
        wait_until(lambda: sum(call.done() for call in calls) == 44)
        assert len(os.listdir(f"/proc/{server.process.pid}/task")) < threads + 32
        pipeline.stop(drain=False)
        codes = [call.code() for call in calls]
        assert codes.count(grpc.StatusCode.RESOURCE_EXHAUSTED) == 44
        assert codes.count(grpc.StatusCode.FAILED_PRECONDITION) == 256
        with pytest.raises(stagewise.CancelledError):
            pipeline.get_output(hung)


def test_a_reload_does_not_wait_for_a_change_which_then_holds_in_the_new_version(tmp_path):
    with ThreadPoolExecutor(1) as thread, Server(write_slow(tmp_path)) as server:
        client = server.client()
        pipeline = client.pipeline("p")
        pipeline.run({"x": -1})
        change = thread.submit(pipeline.set_params, "g", {"by": 5})
        with pytest.raises(TimeoutError):
            change.result(0.3)
        client.init("p", reload=True)
        change.result(60)
        assert pipeline.infer({"x": 1})["y"] == 6


@pytest.mark.parametrize("hangs_at", ["import", "init"])
@pytest.mark.parametrize("ended_by", ["reload", "stop"])
def test_a_load_that_hangs_blocks_nothing_and_can_be_ended(tmp_path, hangs_at, ended_by):
    with ThreadPoolExecutor(1) as thread, Server(write_slow(tmp_path)) as server:
        client = server.client()
        (tmp_path / "hang").touch()
        if hangs_at == "import":
            (tmp_path / "more.py").write_text(f"{STAGES}\nSlow({str(tmp_path)!r})")
        reloading = thread.submit(client.init, "p", reload=True)
        (mark,) = wait_until(lambda: list(tmp_path.glob("loading*")))
        pipeline = client.init("p")
        pipeline.set_params("g", {"by": 5})
        assert pipeline.infer({"x": 1})["y"] == 6
        (tmp_path / "hang").unlink()
        if ended_by == "stop":
            pipeline.stop()
            assert isinstance(reloading.exception(60), stagewise.StoppedError)
        else:
            assert client.init("p", reload=True).infer({"x": 1})["y"] == 1
            reloading.result(60)
        wait_until(lambda: not is_alive(mark.name.removeprefix("loading")))


def test_a_reload_that_is_overtaken_by_one_that_fails_does_not_report_success(tmp_path):
    with ThreadPoolExecutor(1) as thread, Server(path := write_slow(tmp_path)) as server:
        client = server.client()
        (tmp_path / "hang").touch()
        overtaken = thread.submit(client.init, "p", reload=True)
        wait_until(lambda: list(tmp_path.glob("loading*")))
        Path(path).write_text("name: p\nmistake: 1\n")
        with pytest.raises(stagewise.ConfigError, match="mistake"):
            client.init("p", reload=True)
        assert isinstance(overtaken.exception(60), stagewise.ConfigError)
        assert client.pipeline("p").infer({"x": 1})["y"] == 1


def test_a_paused_server_does_not_blame_a_prompt_module(tmp_path):
    with Server(write(tmp_path, "Count", "stateful: true, timeout_ms: 1000")) as server:
        pipeline = server.client().pipeline("p")
        for calls in (1, 2):
            mark = tmp_path / f"call{calls}"
            ticket = pipeline.run({"x": str(mark)})
            wait_until(mark.exists)
            server.signal(signal.SIGSTOP)
            # The first result needs a buffer from the server, and the second has one.
            Path(f"{mark}.go").touch()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(1.3)
            server.signal(signal.SIGCONT)
            assert pipeline.get_output(ticket)["y"][0] == calls


def test_a_full_standard_error_does_not_block_the_server(tmp_path):
    command = [*COMMAND, "serve", write(tmp_path, "flood", "timeout_ms: 300"), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as server:
        try:
            with stagewise.Client(server.stdout.readline().split()[-1]) as client:
                for _ in range(2):
                    with pytest.raises(stagewise.ModuleError, match="timeout_ms"):
                        client.pipeline("p").infer({"x": 1})
                assert client.pipeline("p").infer({"x": 0})["y"] == 0
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


@pytest.mark.parametrize("mode", ["parallel", "serial"])
@pytest.mark.parametrize(
    ("form", "line"),
    [("text", " INFO module 'm': got 7\n"), ("json", '"message": "got 7", "module": "m"}\n')],
)
def test_a_module_logs_in_the_servers_format(tmp_path, mode, form, line):
    with Server(write(tmp_path, "talk"), "--mode", mode, "--log-format", form) as server:
        server.client().pipeline("p").infer({"x": 7})
        wait_until(lambda: line in server.log)
        assert "too fine" not in server.log


def native_stream(server, count, size):
    tensor = pb.Tensor(name="size", dtype="int64", data=size.to_bytes(8, "little"))
    burst = pb.StreamRequests(requests=[pb.RunRequest(pipeline="zeros", inputs=[tensor])] * count)
    call = server.stub([("grpc.max_receive_message_length", -1)]).InferStream(iter([burst]))
    return (reply for message in call for reply in message.replies)


def open_inference_stream(server, count, size):
    request = inference.ModelInferRequest(model_name="zeros")
    request.inputs.add(name="size", datatype="INT64")
    request.raw_input_contents.append(size.to_bytes(8, "little"))
    channel = server.channel([("grpc.max_receive_message_length", -1)])
    method = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    return method(iter([request.SerializeToString()] * count))


@pytest.mark.parametrize("stream", [native_stream, open_inference_stream])
def test_replies_that_nobody_reads_stay_near_the_limit(tmp_path, stream):
    text = PIPELINES["zeros"].replace("max_requests: 8", "max_memory_mb: 64")
    with Server(write_pipeline(tmp_path, "zeros", text)) as server:
        pipeline, before = server.client().pipeline("zeros"), peak_mb(server)
        cap_memory(server, 400)
        replies = stream(server, 256, 6 * MB)

        def counts():
            return pipeline.stats()["requests"]

        wait_until(lambda: (now := counts())["ok"] >= 4 and not now["running"])
        assert pipeline.infer({"size": 3})["y"].size == 3
        assert counts()["accepted"] < 20
        assert peak_mb(server) - before < 160
        assert sum(1 for _ in replies) == 256 == counts()["ok"] - 1


def test_streams_that_wait_for_room_are_limited_and_their_deadlines_run(tmp_path, door):
    text = PIPELINES["hold"].replace("max_requests: 4", "max_requests: 1, max_memory_mb: 16")
    text = text.replace("inputs: {key: {", "inputs: {pad: {optional: true}, key: {")
    with Server(write_pipeline(tmp_path, "hold", text)) as server:
        pipeline, stub = server.client().pipeline("hold"), server.stub()
        pipeline.run(door.request("first"))
        key = pb.Tensor(name="key", dtype="string", strings=[door.request("late")["key"]])
        pad = pb.Tensor(name="pad", dtype="uint8", shape=[8 * MB], data=bytes(8 * MB))
        request = pb.RunRequest(pipeline="hold", inputs=[key, pad], deadline_s=3)
        calls = [stub.InferStream(iter([pb.StreamRequests(requests=[request])])) for _ in range(30)]
        errors = [next(call).replies[0].error for call in calls]
        assert {error.kind for error in errors} == {pb.Error.DEADLINE, pb.Error.OVERLOADED}
        assert any("waits for room already: 7 requests" in error.message for error in errors)
        assert door.starts("late") == 0


def test_a_million_empty_tensors_are_refused_before_they_are_parsed(tmp_path):
    path = write_pipeline(tmp_path, "echo", PIPELINES["echo"] + "    limits: {max_memory_mb: 16}")
    item = pb.Sequence(items=[pb.Tensor(dtype="bool", shape=[0])]).SerializeToString()
    tensor = b"\n\1x" + field_header(pb.Tensor.SEQUENCE_FIELD_NUMBER, len(item) * 10**6)
    tensor += item * 10**6
    message = b"\n\4echo" + field_header(pb.RunRequest.INPUTS_FIELD_NUMBER, len(tensor)) + tensor
    with Server(path) as server:
        before = peak_mb(server)
        cap_memory(server, 200)
        call = server.channel().unary_unary("/stagewise.v1.PipelineExecutor/Infer").future(message)
        assert call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "too many elements for limits.max_memory_mb of 16" in call.details()
        assert peak_mb(server) - before < 80
        items = [np.arange(n % 3) for n in range(20_000)]
        assert len(server.client().pipeline("echo").infer({"x": items})["y"]) == 20_000


def test_a_wrong_token_is_refused_before_the_message_has_come(folder):
    with (
        Server(folder / "echo.yaml", "--token", "right") as server,
        ThreadPoolExecutor(1) as thread,
    ):
        never = thread.submit(server.process.wait)
        method = server.channel().stream_unary("/stagewise.v1.PipelineExecutor/Infer")
        call = method.future(iter(never.result, None), metadata=[("authorization", "Bearer wrong")])
        try:
            assert call.exception(60).code() == grpc.StatusCode.UNAUTHENTICATED
        finally:
            server.process.kill()


def test_a_rejection_is_the_callers_fault_and_is_not_sent_again(tmp_path):
    (tmp_path / "picky.py").write_text(
        "import stagewise\ndef f(x):\n    raise stagewise.RejectedError('no image')"
    )
    text = "modules: {m: {python: picky.py:f, inputs: {x: inputs.x}, outputs: [y]}}\noutputs: [m.y]"
    with Server(write_pipeline(tmp_path, "p", text)) as server:
        pipeline = server.client().pipeline("p")
        for attempt in (pipeline.infer, lambda inputs: list(pipeline.map([inputs]))):
            with pytest.raises(
                stagewise.RejectedError, match=r"rejected its input: no image$"
            ) as e:
                attempt({"x": 1})
            assert e.value.module == "m"
        tensor = pb.Tensor(name="x", dtype="int8", data=b"\1")
        call = server.stub().Infer.future(pb.RunRequest(pipeline="p", inputs=[tensor]))
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert pipeline.stats()["requests"]["accepted"] == 3
