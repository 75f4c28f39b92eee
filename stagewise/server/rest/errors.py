"""Errors as HTTP statuses and bodies."""

from collections.abc import Callable

import msgspec
from starlette.responses import Response

from ...executor.rpc.status import Forbidden
from ...scheduler import errors
from ...scheduler.errors import CodedError, StagewiseError
from ..http.gate import Misdirected

# Gives a protocol's own form of an error, as data for JSON.
ErrorBody = Callable[[StagewiseError], object]


class WrongMethod(errors.InputError):
    """The path exists, but not for this method."""


_STATUSES: dict[type, int] = {
    errors.InputError: 400,
    errors.AuthError: 401,
    Forbidden: 403,
    errors.NotFoundError: 404,
    WrongMethod: 405,
    errors.TooLargeError: 413,
    Misdirected: 421,
    errors.OverloadedError: 429,
    StagewiseError: 500,
    errors.CancelledError: 503,
    errors.StoppedError: 503,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}
_CODED_STATUSES = {
    "INVALID_ARGUMENT": 400,
    "ALREADY_EXISTS": 400,
    "UNIMPLEMENTED": 400,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 503,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def status_of(error: StagewiseError) -> int:
    if isinstance(error, CodedError):
        return _CODED_STATUSES.get(error.status, 500)
    return next(_STATUSES[base] for base in type(error).__mro__ if base in _STATUSES)


def message_of(error: StagewiseError | str) -> str:
    # A module's exception can hold lone surrogates, from a file name for instance.
    return str(error).encode(errors="backslashreplace").decode()


def details_of(error: StagewiseError) -> dict[str, object]:
    """Also the whole of Cohere's form. `type` is the class that a caller in Python would catch."""
    public = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
    kind = next(base for base in public if base is not CodedError).__name__
    module = getattr(error, "module", None) or None
    return {"message": message_of(error), "type": kind, "module": module}


def plain_error(error: StagewiseError) -> object:
    return {"error": details_of(error)}


def openai_error(error: StagewiseError) -> object:
    return {"error": {**details_of(error), "param": None, "code": None}}


def error_response(error: StagewiseError, body: ErrorBody = plain_error) -> Response:
    status = status_of(error)
    content = msgspec.json.encode(body(error))
    return Response(content, status, _HEADERS.get(status), "application/json")
