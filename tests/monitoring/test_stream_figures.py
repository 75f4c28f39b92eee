"""Streams and sessions in metrics, traces and logs."""

import json
from contextlib import closing

from msgspec.structs import replace
from support.monitoring import ODD, scrape, write_talk
from support.servers import Server
from support.waiting import wait_until

from stagewise.executor.engine.observer import RequestRecord, TaskRecord
from stagewise.monitoring.timeline import Timeline


def test_a_stream_and_its_session_are_shown_while_they_last_and_afterwards(tmp_path):
    trace = tmp_path / "trace.json"
    flags = "--http-port", 0, "--trace", trace, "--log-format", "json", "--log-level", "debug"
    with Server(write_talk(tmp_path), *flags) as server:
        with server.client().pipeline("talk").session(ODD) as session:
            assert len(list(session.stream({"x": 3}))) == 3
            value = scrape(server)
            assert value("stream_chunks_total") == 3 and value("session_state_bytes") > 0
            endless = session.stream({"x": -1})
            next(endless)
            value = scrape(server)
            assert value("streams_open") == value("sessions_live") == 1
            assert value("first_chunk_seconds_count") == 2 and value("first_chunk_seconds_sum") > 0
            endless.close()
        gauges = "streams_open", "sessions_live", "session_state_bytes"
        wait_until(lambda: not any(map(scrape(server), gauges)))
        server.signal()
        assert server.wait() == 0
        log = [json.loads(line) for line in server.log.splitlines()]
    assert [entry["session"] for entry in log if "first_chunk_ms" in entry] == [ODD, ODD]
    events = json.loads(trace.read_text())
    assert {event["args"]["session"] for event in events if event["ph"] == "b"} == {ODD}
    assert sum(event["name"] == "first chunk" for event in events) == 2


def test_an_endless_stream_stops_adding_to_the_timeline_and_others_go_on(tmp_path):
    step = TaskRecord("p", "stage", "worker", 0, ("endless",), *[0.0] * 8, False)
    with closing(Timeline(str(path := tmp_path / "trace.json"))) as timeline:
        timeline.start()
        for record in [step] * 12_000 + [replace(step, tickets=("endless", "other"))]:
            timeline.task_finished(record)
        timeline.request_finished(RequestRecord("p", "endless", 0, 1, "cancelled", None, None))
    *others, last, begin, _ = json.loads(path.read_text())
    assert sum(event["ph"] == "X" for event in others) == 10_000
    assert last["args"]["tickets"] == ["endless", "other"] and begin["args"]["tasks"] == 12_001
