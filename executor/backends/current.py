"""What a Python module can ask about the call that it is in."""

from contextvars import ContextVar

from ...scheduler.errors import StagewiseError
from .base import Call, SessionState

current_call: ContextVar[Call | None] = ContextVar("call", default=None)


def cancelled() -> bool:
    """Whether nobody wants the result of this call any more. False outside a call."""
    call = current_call.get()
    return call is not None and call.cancelled()


def current_session() -> SessionState:
    """For a module with `stateful: session`: the session's `id`, and this module's `state` dict."""
    call = current_call.get()
    if call is None or call.session is None:
        raise StagewiseError("current_session() needs a call of a module with `stateful: session`")
    return call.session
