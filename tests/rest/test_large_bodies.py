"""Bodies that come in many pieces."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from support.rest import connect, post_bytes, read_to_end, write_mirror
from support.servers import Server
from support.waiting import wait_until

CLOSE = "Connection: close"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its backlog has room for two bodies of 1 MB."""
    folder = tmp_path_factory.mktemp("large")
    limit = "from stagewise.server import submission\nsubmission._LEAST_BACKLOG_BYTES = 0"
    (folder / "sitecustomize.py").write_text(limit)
    flags = "--rest-port", 0, "--max-message-mb", 1
    with Server(write_mirror(folder), *flags, env={"PYTHONPATH": folder}) as server:
        yield server


def counting(start, size):
    return "".join(f"{number:08}" for number in range(start, start + size // 8))


def texts_in(replies):
    bodies = [reply.partition(b"\r\n\r\n")[2] for reply in replies.split(b"HTTP/1.1 ")[1:]]
    return [json.loads(body)["outputs"]["text"][0] for body in bodies]


def test_pipelined_bodies_stay_whole_and_apart(server):
    texts = [counting(0, 600_000), "small", counting(7, 600_000), "last"]
    calls = [post_bytes("mirror", {"text": [text]}) for text in texts[:-1]]
    calls.append(post_bytes("mirror", {"text": texts[-1:]}, CLOSE))
    with connect(server) as connection, ThreadPoolExecutor(1) as pool:
        pool.submit(connection.sendall, b"".join(calls))
        assert texts_in(read_to_end(connection)) == texts


def test_a_body_that_overfills_the_backlog_halfway_is_refused_and_leaves_nothing(server):
    text = counting(0, 1_000_000)
    call = post_bytes("mirror", {"text": [text]}, CLOSE)
    start = post_bytes("mirror", {"text": [text]})[:-9]
    with ExitStack() as stack:
        unfinished = [stack.enter_context(connect(server, start)) for _ in range(3)]
        answered, _, _ = select.select(unfinished, [], [], 60)
        assert answered[0].recv(12) == b"HTTP/1.1 429"

    def is_served():
        with suppress(ConnectionError), connect(server, call) as connection:
            reply = read_to_end(connection)
            return reply.startswith(b"HTTP/1.1 200") and texts_in(reply) == [text]

    wait_until(is_served)
