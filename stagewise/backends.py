"""What a package needs to add a module kind. See docs/plugins.md."""

from typing import TYPE_CHECKING, Any

from .executor.backends.base import Backend, Call, Instance, Resources
from .executor.system.files import resolve_file
from .executor.tensors.device import DeviceTensor
from .scheduler.graph import ModuleSpec
from .scheduler.signature import Signature, TensorType

if TYPE_CHECKING:
    from .conformance import check_kind

__all__ = [
    "Backend",
    "Call",
    "DeviceTensor",
    "Instance",
    "ModuleSpec",
    "Resources",
    "Signature",
    "TensorType",
    "check_kind",
    "resolve_file",
]


def __getattr__(name: str) -> Any:
    """A plug-in's workers import this file, and have no need of the whole executor."""
    if name != "check_kind":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .conformance import check_kind

    return check_kind
