"""The calls to one remote model, whatever carries them: their retries and error messages."""

import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import TypeVar

import grpc
from google.protobuf.json_format import ParseError
from google.protobuf.message import DecodeError
from grpc import StatusCode

from ....proto import open_inference_pb2 as pb
from ....scheduler.errors import CancelledError, InputError, StagewiseError
from ...rpc.channels import bearer_metadata
from ..base import Call
from .settings import Settings

T = TypeVar("T")

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 1.0
_REVOKE_WAIT_S = 0.25
# gRPC treats a very distant deadline as one that has passed.
_LONGEST_TIMEOUT_S = 1e8


class RemoteFailure(StagewiseError):
    """A call to the remote server failed."""

    def __init__(self, message: str, code: StatusCode | None = None) -> None:
        super().__init__(message)
        self.code = code


class Interrupt(threading.Event):
    """Ends a call's pause between attempts, or the attempt in flight."""

    _cancel: Callable[[], object] | None = None

    def set_target(self, cancel: Callable[[], object] | None) -> None:
        self._cancel = cancel
        if cancel and self.is_set():
            cancel()

    def trigger(self) -> None:
        self.set()
        if cancel := self._cancel:
            cancel()


class Connection(ABC):
    """Thread-safe. It connects at the first call, and reconnects when needed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._token = settings.read_token()
        self._metadata = bearer_metadata(self._token)

    @abstractmethod
    def describe(self, timeout: float) -> tuple[pb.ModelMetadataResponse, pb.ModelConfig]:
        """One attempt. The configuration is empty if the server gives none."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _attempt(self, request: bytes, timeout: float | None, interrupt: Interrupt) -> bytes:
        """A `ModelInferRequest` in, and its `ModelInferResponse` out. Raises grpc.RpcError."""

    def infer(self, request: bytes, call: Call, *, retry: bool) -> bytes:
        """Sleeps until the reply, the call's deadline or its cancel."""
        return self._retry(partial(self._attempt, request), call, retry)

    def redact(self, text: str) -> str:
        """Some servers quote the header that they refuse."""
        return text.replace(self._token, "[token]") if self._token else text

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns a refusal, or a reply that makes no sense, into RemoteFailure."""
        try:
            yield
        except grpc.RpcError as error:
            raise self._failure(error) from None
        except (DecodeError, InputError, ParseError) as error:
            raise self._unreadable(error) from None

    def _retry(self, attempt: Callable[[float | None, Interrupt], T], call: Call, retry: bool) -> T:
        interrupt = Interrupt()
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

    def _unreadable(self, error: Exception) -> RemoteFailure:
        text = f"{self.settings!r} gave a reply that cannot be read: {error}"
        return RemoteFailure(self.redact(text))

    def _failure(self, error: grpc.RpcError, attempts: int = 1) -> RemoteFailure:
        details = self.redact(error.details() or "")
        tries = f" after {attempts} attempts" if attempts > 1 else ""
        text = f"{self.settings!r} gave {error.code().name}{tries}: {details}"
        return RemoteFailure(text, error.code())


@contextmanager
def if_offered() -> Iterator[None]:
    """For a call to an extension, which many servers lack. Any other failure is raised."""
    try:
        yield
    except grpc.RpcError as error:
        lacking = StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND, StatusCode.UNIMPLEMENTED
        if error.code() not in lacking:
            raise


def _seconds_until(deadline: float | None) -> float | None:
    return None if deadline is None else min(deadline - monotonic(), _LONGEST_TIMEOUT_S)


def _is_retryable(error: grpc.RpcError) -> bool:
    """A full Triton says UNAVAILABLE. A full Stagewise uses the status of a too large message."""
    if error.code() is StatusCode.RESOURCE_EXHAUSTED:
        return "larger than max" not in (error.details() or "")
    return error.code() is StatusCode.UNAVAILABLE
