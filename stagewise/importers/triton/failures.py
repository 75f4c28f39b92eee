"""The error that a Python model's response stands for."""

from ...scheduler.errors import CodedError, RejectedError
from .backend_utils import TritonError, TritonModelException

_STATUSES = {
    TritonError.UNKNOWN: "UNKNOWN",
    TritonError.NOT_FOUND: "NOT_FOUND",
    TritonError.UNAVAILABLE: "UNAVAILABLE",
    TritonError.UNSUPPORTED: "UNIMPLEMENTED",
    TritonError.ALREADY_EXISTS: "ALREADY_EXISTS",
    TritonError.CANCELLED: "CANCELLED",
}


def error_of(error: TritonError | TritonModelException) -> Exception:
    code = error.code() if isinstance(error, TritonError) else TritonError.INTERNAL
    if code == TritonError.INVALID_ARG:
        return RejectedError(error.message())
    if code in _STATUSES:
        return CodedError(error.message(), status=_STATUSES[code])
    return TritonModelException(error.message())
