"""A pipeline-parallel executor for multi-model inference."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

# In a clone, Python finds this folder first, and the rest of the package lies beside it, not in it.
# An installed copy is preferred, since that is what workers and the `stagewise` command run.
if not os.path.isdir(f"{__path__[0]}/scheduler"):
    __path__ = [
        folder
        for folder in (os.path.abspath(os.path.join(entry, __name__)) for entry in sys.path)
        if os.path.isdir(f"{folder}/scheduler") and os.path.isfile(f"{folder}/__init__.py")
    ][:1] or [__path__[0], os.path.dirname(__path__[0])]

from .scheduler.errors import (
    AuthError,
    CancelledError,
    ConfigError,
    DeadlineError,
    InputError,
    ModuleError,
    NotFoundError,
    OverloadedError,
    RejectedError,
    SessionError,
    StagewiseError,
    StoppedError,
    TooLargeError,
    UnavailableError,
    WaitTimeout,
)

if TYPE_CHECKING:
    from .client import Client
    from .executor.backends.current import cancelled, current_session
    from .executor.backends.devices import current_device
    from .executor.pipeline import Pipeline

__all__ = [
    "AuthError",
    "CancelledError",
    "Client",
    "ConfigError",
    "DeadlineError",
    "InputError",
    "ModuleError",
    "NotFoundError",
    "OverloadedError",
    "Pipeline",
    "RejectedError",
    "SessionError",
    "StagewiseError",
    "StoppedError",
    "TooLargeError",
    "UnavailableError",
    "WaitTimeout",
    "cancelled",
    "current_device",
    "current_session",
]

# Imported on first use: a worker has no need of gRPC, nor a client of the executor.
_LAZY = {
    "Client": ".client",
    "Pipeline": ".executor.pipeline",
    "cancelled": ".executor.backends.current",
    "current_session": ".executor.backends.current",
    "current_device": ".executor.backends.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
