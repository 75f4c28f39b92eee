"""What a package needs to add a module kind. See docs/backends.md."""

from .executor.backends.base import Backend, Call, Instance, Resources
from .executor.system.files import resolve_file
from .executor.tensors.device import DeviceTensor
from .scheduler.graph import ModuleSpec
from .scheduler.signature import Signature, TensorType

__all__ = [
    "Backend",
    "Call",
    "DeviceTensor",
    "Instance",
    "ModuleSpec",
    "Resources",
    "Signature",
    "TensorType",
    "resolve_file",
]
