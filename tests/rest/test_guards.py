"""The REST port's guards, without a server: threads, the backlog, origins and refusals."""

import asyncio
import gzip
import random
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from stagewise import InputError, OverloadedError
from stagewise.executor.rpc.status import Forbidden
from stagewise.server import submission
from stagewise.server.access import Access
from stagewise.server.address import Address
from stagewise.server.http.gate import Gate
from stagewise.server.rest import bodies
from stagewise.server.rest.calls import Front
from stagewise.server.rest.events import wants_events
from stagewise.server.settings import Settings


def gate(**settings):
    return Gate(Settings(paths=(), host="0.0.0.0", **settings), Address("0.0.0.0", 0))


def request_with(body, backlog, **headers):
    async def receive():
        return {"type": "http.request", "body": body, "more_body": False}

    front = SimpleNamespace(settings=Settings(paths=()), catalog=SimpleNamespace(backlog=backlog))
    return SimpleNamespace(
        scope={"front": front, "header_values": headers, "state": {}}, receive=receive
    )


@pytest.fixture
def backlog(monkeypatch):
    monkeypatch.setattr(submission, "_threads", asyncio.Semaphore(2))
    monkeypatch.setattr(submission, "_LEAST_BACKLOG_BYTES", 1 << 20)
    return submission.Backlog(0)


def test_cancelled_work_counts_until_its_thread_ends(backlog):
    started, may_end = threading.Semaphore(0), threading.Event()

    def work():
        started.release()
        may_end.wait()

    async def main():
        request = request_with(b"", backlog)
        tasks = [asyncio.create_task(bodies.decode(request, 1 << 19, work)) for _ in range(2)]
        try:
            for _ in tasks:
                await asyncio.to_thread(started.acquire)
            for task in tasks * 5:
                task.cancel()
                await asyncio.sleep(0)
            assert submission._threads.locked()
            with pytest.raises(OverloadedError):
                backlog.take(1)
        finally:
            may_end.set()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks) and not submission._threads.locked()
        backlog.take(1 << 20)

    asyncio.run(main())


def test_a_compressed_body_counts_as_its_real_bytes(backlog, monkeypatch):
    monkeypatch.setattr(bodies, "_STEP_BYTES", 10_000)
    body = random.Random(0).randbytes(30_000) + bytes(30_000)

    def read(data):
        return bodies.read_body(request_with(data, backlog, **{"content-encoding": "gzip"}))

    async def main():
        assert await asyncio.gather(*(read(gzip.compress(body)) for _ in range(6))) == [body] * 6
        with pytest.raises(OverloadedError):
            await read(gzip.compress(bytes(2 << 20)))
        with pytest.raises(InputError, match="one whole"):
            await read(gzip.compress(body) * 2)
        backlog.take(1 << 20)

    asyncio.run(main())


def test_an_open_server_trusts_no_name_that_a_stranger_can_own():
    for host in ("localhost:8000", "192.0.2.1:8000", "[2001:db8::1]"):
        gate().check_origin(f"http://{host}", host)
    page = "http://page.example:8000", "page.example:8000"
    with pytest.raises(Forbidden, match="--cors-origin"):
        gate().check_origin(*page)
    for settings in ({"token": "t"}, {"tls_cert": "server.pem"}, {"cors_origins": page[:1]}):
        gate(**settings).check_origin(*page)


def test_events_are_sent_only_to_those_who_prefer_them():
    for accept in ("", "; q=0.1, */*", ";charset=utf-8", ", application/json"):
        assert wants_events(f"Text/Event-Stream{accept}")
    for accept in (";q=0", "; Q=0.000, */*", ";q=0.5, application/json", "s"):
        assert not wants_events(f"text/event-stream{accept}")


@pytest.mark.parametrize(("error", "most"), [(OverloadedError, 8), (InputError, 100)])
def test_few_429s_go_out_in_one_turn_of_the_loop(error, most):
    turn, sent = 0, Counter()

    async def refuse(_):
        raise error("no")

    async def send(message):
        sent[turn] += "status" in message

    async def main():
        nonlocal turn
        app = Front(None, Access(), gate(), Settings(paths=())).route("/", refuse, ["POST"]).app
        calls = asyncio.gather(
            *(app({"type": "http", "headers": []}, None, send) for _ in range(100))
        )
        while not calls.done():
            turn += 1
            await asyncio.sleep(0)

    asyncio.run(main())
    assert (sent.total(), max(sent.values())) == (100, most)
