"""The `tvm` kind: a library for the Relax virtual machine. `locate` leaves TVM unloaded."""

import os
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....scheduler.errors import ConfigError, InputError
from ....scheduler.graph import ModuleSpec, Traits
from ....scheduler.signature import Signature, TensorType
from ...tensors.arrays import Data
from ..base import Backend, Call, Instance, Resources
from ..cache import Cache
from ..devices import check_device
from ..models import (
    by_position,
    check_unchanged,
    checked_inputs,
    locate_model,
    reading,
    require_extra,
)

# The mode of `config_threadpool` in which the length of a list of cores sizes the pool.
_SHARED_CORES = -3


class TvmBackend(Backend):
    """Finds, inspects and loads a compiled library."""

    traits = Traits(is_model=True, outputs_are_declared=True)

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        if not isinstance(function := spec.options.get("function", ""), str):
            raise ConfigError(f"`options.function` must be a name, not {function!r}")
        if not spec.outputs:
            raise ConfigError("a TVM library does not name its results; list them in `outputs`")
        return locate_model(spec, ("function",))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        digest = Cache().digest(spec.target)
        machine, function = _open(spec, resources.device)
        count = machine.module["get_function_arity"](function)
        name_at = machine.module["get_function_param_name"]
        names = [str(name_at(function, at)) for at in range(count)]
        if len(set(names)) < count:
            raise ConfigError(f"parameters of {function!r} share a name: {', '.join(names)}")
        outputs = {name: replace(port, sequence=False) for name, port in spec.outputs.items()}
        inputs = dict.fromkeys(names, TensorType(sequence=False))
        return Signature(inputs, outputs, snapshot=digest.encode())

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        check_unchanged(spec.target, signature.snapshot.decode())
        machine, function = _open(spec, resources.device)
        return TvmInstance(machine[function], signature, resources)


class TvmInstance(Instance):
    """One function of a loaded library."""

    gives_up_outputs = True

    def __init__(self, function: Any, signature: Signature, resources: Resources) -> None:
        import tvm

        self._function, self._signature, self._threads = function, signature, resources.threads
        self._tensor, self._device = tvm.runtime.tensor, tvm.device(resources.device)
        self._set_threads = tvm.get_global_func("runtime.config_threadpool")

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        arguments = []
        for name, array in checked_inputs(inputs, self._signature.inputs).items():
            try:
                arguments.append(self._tensor(array, self._device))
            except ValueError as error:
                raise InputError(f"TVM cannot take input {name!r}: {error}") from None
        # Each calling thread has a pool of its own.
        self._set_threads(_SHARED_CORES, self._threads, list(map(str, range(self._threads))))
        results = by_position(self._signature.outputs, list(_leaves(self._function(*arguments))))
        return {
            name: result.numpy() if hasattr(result, "numpy") else np.array(result)
            for name, result in results.items()
            if name in call.outputs
        }

    def close(self) -> None:
        vars(self).pop("_function", None)


def _open(spec: ModuleSpec, device: str) -> tuple[Any, str]:
    require_extra("tvm")
    check_device(device)
    # Or TVM would pin every replica to the first cores.
    os.environ["TVM_BIND_THREADS"] = "0"
    import tvm
    from tvm.runtime.vm import VirtualMachine

    function = spec.options.get("function", "main")
    with reading(spec.target), Cache().scratch() as folder:
        # The system's loader would give an old library for a path that it has loaded before, and
        # an edit of the mapped file would crash the process.
        library = tvm.runtime.load_module(str(shutil.copyfile(spec.target, folder / "copy.so")))
        # The pooled allocator would keep a buffer for every size that it was ever asked for.
        machine = VirtualMachine(library, tvm.device(device), memory_cfg="naive")
    try:
        machine[function]
    except AttributeError:
        text = f"{spec.target} has no function {function!r}; name one in `options.function`"
        raise ConfigError(text) from None
    return machine, function


def _leaves(result: Any) -> Iterator[Any]:
    from tvm_ffi import Array

    if isinstance(result, Array):
        for item in result:
            yield from _leaves(item)
    else:
        yield result
