"""Errors as gRPC statuses, and back, with their class, module and whole text."""

from typing import Any, NamedTuple

import grpc
from grpc import StatusCode

from ...proto import pipeline_executor_pb2 as pb
from ...scheduler import errors
from ...scheduler.errors import AuthError, ModuleError, RejectedError, StagewiseError, TooLargeError

ERROR_TRAILER = "stagewise-error-bin"
# A request header: how much error text the caller takes in the trailer.
ERROR_BYTES_HEADER = "stagewise-error-bytes"
MAX_ERROR_BYTES = 4 << 20
# A response header of InferChunks: the request is accepted. Its value names the call.
ACCEPTED_HEADER = "stagewise-accepted"
# Percent-encoding can triple this, and most clients refuse trailers over 8 KB.
_STATUS_TEXT_BYTES = 2200

_KINDS: dict[type[StagewiseError], tuple["pb.Error.Kind.ValueType", StatusCode]] = {
    errors.ConfigError: (pb.Error.CONFIG, StatusCode.FAILED_PRECONDITION),
    errors.InputError: (pb.Error.INPUT, StatusCode.INVALID_ARGUMENT),
    errors.ModuleError: (pb.Error.MODULE, StatusCode.INTERNAL),
    errors.OverloadedError: (pb.Error.OVERLOADED, StatusCode.RESOURCE_EXHAUSTED),
    TooLargeError: (pb.Error.TOO_LARGE, StatusCode.RESOURCE_EXHAUSTED),
    errors.DeadlineError: (pb.Error.DEADLINE, StatusCode.DEADLINE_EXCEEDED),
    errors.WaitTimeout: (pb.Error.WAIT_TIMEOUT, StatusCode.DEADLINE_EXCEEDED),
    errors.CancelledError: (pb.Error.CANCELLED, StatusCode.CANCELLED),
    errors.NotFoundError: (pb.Error.NOT_FOUND, StatusCode.NOT_FOUND),
    errors.SessionError: (pb.Error.SESSION, StatusCode.NOT_FOUND),
    errors.StoppedError: (pb.Error.STOPPED, StatusCode.FAILED_PRECONDITION),
    errors.UnavailableError: (pb.Error.UNAVAILABLE, StatusCode.UNAVAILABLE),
    errors.AuthError: (pb.Error.AUTH, StatusCode.UNAUTHENTICATED),
    StagewiseError: (pb.Error.KIND_UNSPECIFIED, StatusCode.INTERNAL),
}
_CLASSES = {kind: error_class for error_class, (kind, _) in _KINDS.items()}
# For statuses that gRPC itself, or a proxy, gave.
_BARE_STATUSES: dict[StatusCode, type[StagewiseError]] = {
    StatusCode.CANCELLED: errors.CancelledError,
    StatusCode.DEADLINE_EXCEEDED: errors.DeadlineError,
    StatusCode.PERMISSION_DENIED: AuthError,
    StatusCode.RESOURCE_EXHAUSTED: errors.OverloadedError,
    StatusCode.UNAUTHENTICATED: AuthError,
}


class Forbidden(AuthError):
    """The caller may make other calls, but not this one."""


class Status(NamedTuple):
    """An error as gRPC sends it."""

    code: StatusCode
    text: str
    trailers: tuple[tuple[str, bytes], ...]


def status_of(error: StagewiseError, error_bytes: int = 0) -> Status:
    """`error_bytes` is how much of a long text the caller takes in the trailer."""
    message = encode_error(error)
    text = _shortened(message.message, _STATUS_TEXT_BYTES)
    wants_more = text != message.message and error_bytes > _STATUS_TEXT_BYTES
    message.message = _shortened(message.message, error_bytes) if wants_more else ""
    code = StatusCode.PERMISSION_DENIED if isinstance(error, Forbidden) else _kind_of(error)[1]
    if isinstance(error, errors.CodedError):
        code = StatusCode[error.status]
    return Status(code, text, ((ERROR_TRAILER, message.SerializeToString()),))


def encode_error(error: StagewiseError) -> pb.Error:
    return pb.Error(
        kind=_kind_of(error)[0],
        # A module's exception can hold lone surrogates, from a file name for instance.
        message=str(error).encode(errors="backslashreplace").decode(),
        module=error.module if isinstance(error, ModuleError | RejectedError) else "",
    )


def decode_error(message: pb.Error) -> StagewiseError:
    if message.kind == pb.Error.MODULE:
        return ModuleError(message.message, message.module)
    if message.kind == pb.Error.INPUT and message.module:
        return RejectedError(message.message, message.module)
    return _CLASSES.get(message.kind, StagewiseError)(message.message)


def error_of(failure: grpc.RpcError, target: str) -> StagewiseError:
    """The error that a failed call stands for."""
    code, text = failure.code(), failure.details() or ""
    if (trailer := _error_trailer(failure)) is not None:
        trailer.message = trailer.message or text
        return decode_error(trailer)
    if code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in text:
        return errors.InputError(
            f"a message is too large ({text}); raise the server's --max-message-mb "
            "or the client's max_message_mb"
        )
    if code in _BARE_STATUSES:
        return _BARE_STATUSES[code](f"{target}: {text}")
    return errors.UnavailableError(f"no answer from a Stagewise server at {target}: {text}")


def was_answered(error: BaseException) -> bool:
    """True if a call's error came from the server, and not from the network or a proxy."""
    failure = error.__context__
    return isinstance(failure, grpc.RpcError) and _error_trailer(failure) is not None


def _error_trailer(failure: grpc.RpcError) -> pb.Error | None:
    trailers: dict[str, Any] = dict(failure.trailing_metadata() or ())  # type: ignore[arg-type]
    return pb.Error.FromString(trailers[ERROR_TRAILER]) if ERROR_TRAILER in trailers else None


def _kind_of(error: StagewiseError) -> tuple["pb.Error.Kind.ValueType", StatusCode]:
    return next(_KINDS[base] for base in type(error).__mro__ if base in _KINDS)


def _shortened(text: str, limit: int) -> str:
    """Keeps both ends: the first line says what failed, and a traceback's last says why."""
    data = text.encode()
    if len(data) <= limit:
        return text
    half = limit // 2 - 32
    head, tail = (end.decode(errors="ignore") for end in (data[:half], data[-half:]))
    return f"{head}\n[{len(data) - 2 * half} bytes left out]\n{tail}"
