"""One HTTP connection: uvicorn's protocol, with limits on callers who are slow or send too much."""

import asyncio
from collections import deque
from time import monotonic
from typing import Any

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

# For a request's headers, and then for each BODY_STEP_BYTES of its body.
READ_S = 10.0
BODY_STEP_BYTES = 10_000
# For a reply of which the caller takes nothing.
WRITE_S = 60.0
# Between requests. Most load balancers keep a connection for 60 s, and must be the ones to close.
IDLE_S = 75
MAX_HEAD_BYTES = 64 * 1024
MAX_PIPELINED = 32


class _OneWrite:
    """A reply's transport. Its head goes out with the start of its body, which saves a packet."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.writelines((self._head, data))
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    """A hang-up cancels the task that answers, which is cheaper than a second task to watch."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.tasks = set()
        self.app_state = {"break_off": self._break_off}
        self.closed: asyncio.Future[None] = self.loop.create_future()
        self._read_by: float | None = monotonic() + READ_S
        self._bytes_read = self._bytes_without_body = 0
        self._unsent, self._unsent_since = 0, 0.0
        self._answered_at = 0.0
        self._cycles: deque[RequestResponseCycle] = deque(maxlen=MAX_PIPELINED + 2)

    @property
    def is_idle(self) -> bool:
        """No request is being answered, though the headers of one may be arriving."""
        is_answered = self.cycle is None or self.cycle.response_complete
        return is_answered and not self.transport.get_write_buffer_size()

    def check_progress(self, now: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._unsent, self._unsent_since = unsent, now
        if self._read_by is not None and (self.flow.read_paused or self.pipeline):
            self._read_by = now + READ_S
        if now > (self._read_by or now) or now > self._unsent_since + WRITE_S:
            self.transport.abort()
        elif self._read_by is None and self.is_idle and now > self._answered_at + IDLE_S:
            self.transport.close()

    def _break_off(self) -> None:
        """Ends a reply so that the caller sees that it is not whole."""
        for cycle in self._cycles:
            cycle.disconnected = True
        self.transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._cycles:
            cycle.disconnected = True
        self._cycles.clear()
        self.app_state.clear()
        for task in self.tasks:
            task.cancel()
        if not self.closed.done():
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        # Blank lines begin no message, and must not keep the connection.
        if self._read_by is None and self.cycle.response_complete:
            self._read_by = monotonic() + READ_S
        # The parser collects a header or a trailer of any length before it reports it.
        self._bytes_without_body += len(data)
        self._parse(data)
        if self._bytes_without_body > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the headers are longer than {MAX_HEAD_BYTES} bytes")

    def _parse(self, data: bytes) -> None:
        try:
            self.parser.feed_data(data)
        except HttpParserError:
            self.send_400_response("this is not HTTP/1.1, or it is past the server's limits")
        except HttpParserUpgrade as upgrade:
            # Java's client and `curl --http2` offer HTTP/2, and the parser then drops the body.
            lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
            lines += (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
            self.parser = HttpRequestParser(self)
            self._parse(b"\r\n".join([*lines, b"", data[upgrade.args[0] :]]))

    def on_headers_complete(self) -> None:
        # The parser turns an exception into a 400, and the connection is closed.
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise ValueError("this is no proxy")
            return
        if self._bytes_without_body > MAX_HEAD_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > MAX_HEAD_BYTES:
                raise ValueError("the headers are too long")
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many requests are pipelined")
        if self._cycles and self.cycle.response_complete:
            self._cycles.clear()
        super().on_headers_complete()
        # In those two cases, no body follows the first write.
        if self.scope["method"] != "HEAD" and not self.expect_100_continue:
            self.cycle.transport = _OneWrite(self.transport)  # type: ignore[assignment]
        self._cycles.append(self.cycle)
        self._read_by = monotonic() + READ_S
        self._bytes_read = self._bytes_without_body = 0

    def on_body(self, body: bytes) -> None:
        # A reader that takes the pieces itself spares each a pause of the socket and a wake-up.
        append = self.scope["state"].get("append_body")
        if self.cycle.body or not (append and append(body)):
            self._queue_body(body)
        self._bytes_without_body = 0
        self._bytes_read += len(body)
        # The body of a refused request is dropped, and earns no more time.
        if self._bytes_read >= BODY_STEP_BYTES and not self.cycle.response_complete:
            self._read_by, self._bytes_read = monotonic() + READ_S, 0

    def _queue_body(self, body: bytes) -> None:
        # uvicorn copies each piece into a bytearray and out again. Added to b"", it is not copied.
        if not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]
        elif type(self.cycle.body) is not bytearray:
            self.cycle.body = bytearray(self.cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._read_by, self._bytes_without_body = None, 0
        # A large body has paused the reading, and only a read notices a hang-up.
        if not self.pipeline:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        """Without uvicorn's timer for each request: `check_progress` closes idle connections."""
        self._answered_at = monotonic()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()
