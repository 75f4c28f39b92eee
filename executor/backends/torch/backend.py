"""The `torch` kind. Only TorchScript's `inspect`, and `load`, import torch."""

import zipfile

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.graph import Device, ModuleSpec, Traits
from ....scheduler.signature import Signature
from ..base import Backend, Instance, Resources
from ..cache import Cache
from ..declared import refine
from ..devices import dlpack_device
from ..models import check_unchanged, locate_model, reading, require_extra
from . import exported, scripted
from .ports import input_names


class TorchBackend(Backend):
    """Finds, inspects and loads a `torch.export` or TorchScript file."""

    traits = Traits(is_model=True)

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        names = spec.options.get("inputs", [])
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"`options.inputs` must be a list of names, not {names!r}")
        return locate_model(spec, ("inputs",))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        require_extra("torch")
        digest = Cache().digest(spec.target)
        with reading(spec.target):
            program = _exported_program(spec.target)
            signature = exported.signature(program, spec) if program else scripted.signature(spec)
        inputs = dict(zip(input_names(signature, spec), signature.inputs.values(), strict=True))
        return refine(replace(signature, inputs=inputs, snapshot=digest.encode()), spec.outputs)

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        require_extra("torch")
        from .instance import TorchInstance

        check_unchanged(spec.target, signature.snapshot.decode())
        with reading(spec.target):
            if program := _exported_program(spec.target):
                forward = exported.load(program, spec, resources.device)
            else:
                forward = scripted.load(spec, resources.device)
        return TorchInstance(forward, signature, resources)

    def tensor_device(self, spec: ModuleSpec, resources: Resources) -> Device | None:
        return dlpack_device(resources.device)


def _exported_program(path: str) -> bytes:
    """The JSON of a `torch.export` file, or nothing for TorchScript."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # Both formats have one folder at the top, under any name.
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            if exported.PROGRAM in members:
                return archive.read(members[exported.PROGRAM])
            if "constants.pkl" in members:
                return b""
    raise ConfigError(
        f"{path} was written by neither torch.export.save (of torch 2.8 or newer) nor "
        "torch.jit.save; what torch.save wrote needs its class, and so a `python` module"
    )
