"""A channel to one remote model: its calls, their retries, and their error messages."""

import random
import threading
from collections.abc import Callable, Generator
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import grpc
from grpc import StatusCode

from ....scheduler.errors import CancelledError, StagewiseError
from ...rpc.channels import bearer_metadata, channel_credentials, open_channel
from ...rpc.open_inference import SERVICE_NAME
from ..base import Call
from .settings import Settings

T = TypeVar("T")

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 1.0
_REVOKE_WAIT_S = 0.25
# gRPC treats a very distant deadline as one that has passed.
_LONGEST_TIMEOUT_S = 1e8
# Notices, during a call, that the server's machine is gone. Servers hang up on pings that come
# more often than every five minutes.
_OPTIONS = (("grpc.keepalive_time_ms", 330_000),)


class RemoteFailure(StagewiseError):
    """A call to the remote server failed."""

    def __init__(self, message: str, code: StatusCode | None = None) -> None:
        super().__init__(message)
        self.code = code


class Connection:
    """A thread-safe channel that connects at the first call, and reconnects when needed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._token = settings.read_token()
        self._metadata = bearer_metadata(self._token)
        credentials = channel_credentials(
            tls=settings.tls, ca=settings.tls_ca, cert=settings.tls_cert, key=settings.tls_key
        )
        self._channel = open_channel(
            settings.target, credentials, max_message_mb=settings.max_message_mb, options=_OPTIONS
        )
        self._infer = self._method("ModelInfer")
        # With one request it is the same on the wire, and needs no thread to send that.
        self._stream: grpc.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(
            f"/{SERVICE_NAME}/ModelStreamInfer"
        )

    def ask(self, method: str, request: bytes, timeout: float) -> bytes:
        """One attempt."""
        try:
            return self._method(method)(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._failure(error) from None

    def infer(self, request: bytes, call: Call, *, retry: bool) -> bytes:
        """Sleeps until the reply, the call's deadline or its cancel."""
        return self._retry(partial(self._attempt, request), call, retry)

    def stream(self, request: bytes, call: Call, *, retry: bool) -> Generator[bytes, None, None]:
        """Each reply is read when it is asked for. Closing this cancels the remote request."""
        reply, replies = self._retry(partial(self._open, request), call, retry)
        try:
            while reply is not None:
                yield reply
                reply = next(replies, None)
        except grpc.RpcError as error:
            raise self._failure(error) from None
        finally:
            replies.cancel()

    def redact(self, text: str) -> str:
        """Some servers quote the header that they refuse."""
        return text.replace(self._token, "[token]") if self._token else text

    def _retry(
        self, attempt: Callable[[float | None, "_Interrupt"], T], call: Call, retry: bool
    ) -> T:
        interrupt = _Interrupt()
        call.on_cancel(interrupt.trigger)
        give_up_at, pause, attempts = None, _FIRST_PAUSE_S, 0
        while True:
            attempts += 1
            try:
                if interrupt.is_set():
                    raise grpc.FutureCancelledError
                return attempt(_seconds_until(call.deadline), interrupt)
            except grpc.FutureCancelledError:
                raise CancelledError("the call was cancelled") from None
            except grpc.RpcError as error:
                if call.deadline is not None and monotonic() >= call.deadline - _FIRST_PAUSE_S:
                    # The dispatcher is about to fail the request with the right error.
                    interrupt.wait(_REVOKE_WAIT_S)
                give_up_at = give_up_at or monotonic() + self.settings.retry_s
                left = give_up_at - monotonic()
                if not retry or not _is_retryable(error) or left <= 0:
                    raise self._failure(error, attempts) from None
            # Jitter, so that calls that failed together do not all retry together.
            interrupt.wait(min(left, pause * random.uniform(0.5, 1)))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def close(self) -> None:
        self._channel.close()

    def _attempt(self, request: bytes, timeout: float | None, interrupt: "_Interrupt") -> bytes:
        reply = self._infer.future(request, timeout=timeout, metadata=self._metadata)
        interrupt.set_target(reply)
        return reply.result()

    def _open(
        self, request: bytes, timeout: float | None, interrupt: "_Interrupt"
    ) -> tuple[bytes | None, Any]:
        """The first reply, and an iterator of the others."""
        replies: Any = self._stream(request, timeout=timeout, metadata=self._metadata)
        interrupt.set_target(replies)
        return next(replies, None), replies

    def _method(self, name: str) -> "grpc.UnaryUnaryMultiCallable[bytes, bytes]":
        return self._channel.unary_unary(f"/{SERVICE_NAME}/{name}")

    def _failure(self, error: grpc.RpcError, attempts: int = 1) -> RemoteFailure:
        details = self.redact(error.details() or "")
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        text = f"{self.settings!r} gave {error.code().name}{tries}: {details}"
        return RemoteFailure(text, error.code())


class _Interrupt(threading.Event):
    """Ends a call's pause between attempts, or the attempt in flight."""

    _attempt: "grpc.Future[bytes] | None" = None

    def set_target(self, attempt: "grpc.Future[bytes]") -> None:
        self._attempt = attempt
        if self.is_set():
            attempt.cancel()

    def trigger(self) -> None:
        self.set()
        if self._attempt is not None:
            self._attempt.cancel()


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else min(deadline - monotonic(), _LONGEST_TIMEOUT_S)


def _is_retryable(error: grpc.RpcError) -> bool:
    """A full Triton says UNAVAILABLE. A full Stagewise uses the status of a too large message."""
    if error.code() is StatusCode.RESOURCE_EXHAUSTED:
        return "larger than max" not in (error.details() or "")
    return error.code() is StatusCode.UNAVAILABLE
