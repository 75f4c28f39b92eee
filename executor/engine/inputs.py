"""Checks a request's inputs, and captures the small ones."""

import hashlib
from collections.abc import Mapping

from msgspec import Struct
from numpy import ndarray

from ...scheduler.graph import INPUTS, source_of
from ...scheduler.signature import TensorType
from ...scheduler.values import INLINE_BYTES, Inline, Value
from ..tensors.arrays import DTYPE_NAMES, conform_request
from ..tensors.packing import Packer

_REMEMBERED_LAYOUTS = 1024


class Inputs(Struct, gc=False):
    """By source."""

    packed: dict[str, Value]
    # Left until the request is accepted, since they may go straight to shared memory.
    unpacked: dict[str, Packer]
    size: int


class InputChecker:
    def __init__(self, ports: Mapping[str, TensorType]) -> None:
        self._ports = ports
        self.sources = {name: source_of(INPUTS, name) for name in ports}
        # The names, dtypes and shapes of requests that passed. No check looks at the numbers.
        self._valid: set[tuple[object, ...]] = set()

    def take(self, inputs: Mapping[str, object]) -> Inputs:
        """Raises InputError."""
        if type(inputs) is not dict:
            return self.check(inputs)
        packed: dict[str, Value] = {}
        layout: tuple[object, ...] = ()
        size = 0
        for name, array in inputs.items():
            if type(array) is not ndarray or (length := array.nbytes) > INLINE_BYTES:
                return self.check(inputs)
            dtype, shape = DTYPE_NAMES.get(array.dtype), array.shape
            if dtype is None or name not in self.sources:
                return self.check(inputs)
            packed[self.sources[name]] = Inline(dtype, shape, array.tobytes())
            layout += (name, dtype, shape)
            size += length
        if layout not in self._valid:
            conform_request(inputs, self._ports)
            if len(self._valid) >= _REMEMBERED_LAYOUTS:
                self._valid.clear()
            self._valid.add(layout)
        return Inputs(packed, {}, size)

    def check(self, inputs: Mapping[str, object]) -> Inputs:
        """As `take`, for inputs of any kind, and with none of them packed yet."""
        checked = Inputs({}, {}, 0)
        for name, data in conform_request(inputs, self._ports).items():
            packer = checked.unpacked[self.sources[name]] = Packer(data, self._ports[name].dtype)
            checked.size += packer.size
        return checked


def digest_of(checked: Inputs, outputs: tuple[str, ...]) -> bytes:
    """Tells what one request asks from what any other does."""
    packers = checked.unpacked
    digest = hashlib.sha256(repr((sorted(packers), outputs)).encode())
    for source in sorted(packers):
        packers[source].digest_into(digest.update)
    return digest.digest()
