"""--trace, --otel and the log."""

import json
import signal
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from support.inference import triton_inputs
from support.monitoring import ODD, write_chain
from support.servers import Server, command_line, write_pipeline
from support.waiting import wait_until

import stagewise
from stagewise.executor.engine.observer import TaskRecord
from stagewise.monitoring.timeline import Timeline

TRACE_ID, CALLER_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def tracks_in(path):
    """The slices on each track, by its name and in the order of time."""
    events, tracks = json.loads(path.read_text()), defaultdict(list)
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"]):
        tracks[names[event["tid"]]].append(event)
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    return tracks


def overlap(first, second):
    return any(
        max(a["ts"], b["ts"]) < min(a["ts"] + a["dur"], b["ts"] + b["dur"])
        for a in first
        for b in second
    )


def task(started_at, ended_at):
    times = (started_at,) * 3 + (ended_at,) * 2
    return TaskRecord("p", "stage", "worker", 0, ("ticket",), *times, 0.0, 0.0, 0.0, False)


def test_run_writes_a_track_for_each_replica(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(["an older and longer trace"] * 10_000, indent=0))
    lines = '{"x": [1]}\n' * 40
    done = command_line("run", write_chain(tmp_path), "--jsonl", "-", "--trace", path, input=lines)
    assert done.returncode == 0, done.stderr
    tracks = tracks_in(path)
    assert tracks.keys() == {f"{ODD} #0", "slow #0", "slow #1"}
    assert [event["name"] for event in tracks[f"{ODD} #0"]] == [ODD] * 40
    slow = tracks["slow #0"] + tracks["slow #1"]
    assert sum(event["args"]["calls"] for event in slow) == 40
    assert min(event["dur"] for event in slow) >= 60_000
    assert overlap(tracks[f"{ODD} #0"], slow) and overlap(tracks["slow #0"], tracks["slow #1"])


def test_a_killed_server_leaves_a_whole_trace_which_no_other_process_spoils(tmp_path):
    path, config = tmp_path / "trace.json", write_pipeline(tmp_path, "scale")
    with Server(config, env={"STAGEWISE_TRACE": path}) as server:
        assert json.loads(path.read_text()) == []
        tickets = [server.client().pipeline("scale").run({"x": [1]}) for _ in range(3)]
        wait_until(lambda: path.read_text().count('"outcome":"ok"') == 3)
        done = command_line("run", config, "-i", "x=[1]", "--trace", path)
        assert done.returncode == 2 and "another process is writing" in done.stderr
        server.signal(signal.SIGKILL)
        server.wait()
    traced = [event["args"]["tickets"] for track in tracks_in(path).values() for event in track]
    assert sorted(traced) == [[ticket] for ticket in sorted(tickets)]


def test_a_trace_that_cannot_be_written_is_an_error_at_the_start(tmp_path):
    config, path = write_pipeline(tmp_path, "fail"), tmp_path / "no" / "trace.json"
    done = command_line("serve", config, "--port", 0, "--trace", path)
    assert done.returncode == 2
    assert done.stderr == f"cannot write a trace to {path}: No such file or directory\n"
    text = config.read_text()
    done = command_line("run", config, "--trace", config)
    assert done.returncode == 2 and "is not a trace" in done.stderr
    assert config.read_text() == text


def test_calls_at_once_get_tracks_of_their_own(tmp_path):
    with closing(Timeline(str(tmp_path / "trace.json"))) as timeline:
        timeline.start()
        for times in [(1, 3), (2, 4), (3, 5)]:
            timeline.task_finished(task(*times))
    counts = {name: len(track) for name, track in tracks_in(tmp_path / "trace.json").items()}
    assert counts == {"worker #0": 2, "worker #0, call 2": 1}


def test_a_writer_that_falls_behind_drops_records_and_says_so(tmp_path, caplog):
    with closing(Timeline(str(tmp_path / "trace.json"))) as timeline:
        record = task(1, 1)
        for _ in range(50_123):
            timeline.task_finished(record)
    assert "lacks 123 records" in caplog.text


def test_a_full_disk_ends_the_trace_whole(tmp_path):
    script = """if True:
        import resource, sys
        from stagewise.executor.engine.observer import RequestRecord
        from stagewise.monitoring.timeline import observe_into

        with observe_into(sys.argv[1]) as (timeline,):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            for _ in range(100):
                timeline.request_finished(RequestRecord("p", "t", 1, 2, "ok", None, None))
    """
    path = tmp_path / "trace.json"
    done = subprocess.run([sys.executable, "-Bc", script, path], capture_output=True, text=True)
    assert done.returncode == 0 and "ends here: File too large" in done.stderr
    assert isinstance(json.loads(path.read_text()), list)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, request, context):
        for group in request.resource_spans:
            self.services.add(attributes(group.resource)["service.name"])
            self.spans += [span for scope in group.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def attributes(holder):
    return {pair.key: pair.value.ListFields()[0][1] for pair in holder.attributes}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """What a server with spans and JSON logs reported of four requests, by the time it ended."""
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{port}"}
    # The collector is no proxy, so spans that were sent through one would be lost.
    env |= {"grpc_proxy": f"http://127.0.0.1:{port}", "no_grpc_proxy": ""}
    env |= {"STAGEWISE_OTEL": "1", "STAGEWISE_LOG_FORMAT": "json", "STAGEWISE_LOG_LEVEL": "debug"}
    with Server(write_chain(tmp_path_factory.mktemp("story")), env=env) as server:
        with triton.InferenceServerClient(server.target) as client:
            for parent in (f"00-{TRACE_ID}-{CALLER_ID}-01", f"00-{'1' * 32}-{CALLER_ID}-00", "?"):
                inputs = triton_inputs(x=np.ones(1, np.float32))
                client.infer("chain", inputs, headers={"traceparent": parent})
        chain = server.client().pipeline("chain")
        collector.failed_ticket = chain.run({"x": [-1]})
        with pytest.raises(stagewise.ModuleError):
            chain.get_output(collector.failed_ticket)
        server.signal()
        assert server.wait() == 0
        collector.log = [json.loads(line) for line in server.log.splitlines()]
    receiver.stop(0).wait()
    return collector


def test_spans_go_under_the_callers(story):
    spans = {span.name: span for span in story.spans if span.trace_id.hex() == TRACE_ID}
    assert spans.keys() == {"chain", ODD, "slow"} and story.services == {"stagewise"}
    request, first, second = spans["chain"], spans[ODD], spans["slow"]
    assert request.parent_span_id.hex() == CALLER_ID
    assert first.parent_span_id == second.parent_span_id == request.span_id
    assert request.start_time_unix_nano <= first.start_time_unix_nano < second.start_time_unix_nano
    assert second.end_time_unix_nano <= request.end_time_unix_nano
    assert attributes(second)["stagewise.compute_s"] >= 0.06


def test_an_unsampled_caller_gets_no_span_and_a_garbled_one_a_new_trace(story):
    requests = [span for span in story.spans if span.name == "chain"]
    assert [span.parent_span_id.hex() for span in requests] == [CALLER_ID, "", ""]


def test_a_failure_marks_its_spans(story):
    stage, request = (span for span in story.spans if span.status.code)
    assert (stage.name, stage.parent_span_id) == (ODD, request.span_id)
    assert attributes(request)["stagewise.ticket"] == story.failed_ticket
    assert "ValueError: negative" in request.status.message


def test_json_logs_carry_the_ticket(story):
    requests = [entry for entry in story.log if "ticket" in entry]
    assert [entry["level"] for entry in requests] == ["debug"] * 3 + ["warning"]
    assert requests[0]["trace_id"] == TRACE_ID and requests[0]["duration_ms"] >= 60
    failure = requests[-1]
    assert (failure["ticket"], failure["module"]) == (story.failed_ticket, ODD)
    assert "a second line" in failure["error"] and "\n" not in failure["message"]
    assert any(entry["message"] == "pipeline 'chain' is ready" for entry in story.log)


def test_otel_without_the_extra_says_what_to_install(tmp_path):
    script = "import sys, stagewise.cli as c; sys.modules['opentelemetry'] = None; exit(c.main())"
    arguments = ["serve", write_pipeline(tmp_path, "fail"), "--port", "0", "--otel"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert done.returncode == 2 and b"pip install 'stagewise[otel]'" in done.stderr
