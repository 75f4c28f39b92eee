"""A pipeline-parallel executor for multi-model inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .scheduler.errors import (
    AuthError,
    CancelledError,
    ConfigError,
    DeadlineError,
    InputError,
    ModuleError,
    NotFoundError,
    OverloadedError,
    StagewiseError,
    StoppedError,
    UnavailableError,
    WaitTimeout,
)

if TYPE_CHECKING:
    from .client import Client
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
    "StagewiseError",
    "StoppedError",
    "UnavailableError",
    "WaitTimeout",
    "current_device",
]

# Imported on first use: a worker has no need of gRPC, nor a client of the executor.
_LAZY = {
    "Client": ".client",
    "Pipeline": ".executor.pipeline",
    "current_device": ".executor.backends.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)
