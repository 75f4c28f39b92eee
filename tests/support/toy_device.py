"""A plug-in kind with a device of its own, and Python modules that use that device."""

import os
import signal
import weakref
from pathlib import Path

import numpy as np

from stagewise.backends import Backend, DeviceTensor, Instance, Signature, TensorType

# DLPack's type for a device that it does not list.
TOY = 12
# What has crossed between the host and the device in this process, and the tensors that exist.
crossings = []
live = weakref.WeakSet()


class Tensor:
    """Its memory is an array, which NumPy can read only by asking DLPack for a copy."""

    def __init__(self, memory, number=0):
        self.memory, self.number = memory, number
        live.add(self)

    def __dlpack_device__(self):
        return TOY, self.number

    def __dlpack__(self, *, dl_device=None, **options):
        if dl_device is None:
            return self.memory.__dlpack__(**options)
        crossings.append("down")
        return self.memory.copy().__dlpack__(**options)


def on_device(x):
    if isinstance(x, DeviceTensor):
        return np.from_dlpack(x)
    crossings.append("up")
    return np.array(x)


class Adder(Instance):
    def __init__(self, amount, number):
        self.amount, self.number = amount, number

    def run(self, inputs, call):
        x = inputs["x"]
        assert not isinstance(x, DeviceTensor) or x.device == (TOY, self.number)
        return {"y": Tensor(np.asarray(on_device(x) + self.amount), self.number)}


class ToyBackend(Backend):
    """`toy: N` adds N, on the device `options.number`."""

    def inspect(self, spec, resources):
        return Signature({"x": TensorType("float32")}, {"y": TensorType("float32")})

    def load(self, spec, signature, resources):
        return Adder(int(spec.target), self.tensor_device(spec, resources)[1])

    def tensor_device(self, spec, resources):
        return TOY, spec.options.get("number", 0)


def double(x):
    """In place."""
    memory = on_device(x)
    memory *= 2
    if (memory < 0).any():
        raise ValueError("it is negative")
    return Tensor(memory)


def total(x, other=0):
    return np.float32(np.sum(x) + np.sum(other))


def is_large(x):
    return Tensor(np.asarray(on_device(x).sum() > 10))


def backwards(x):
    return Tensor(on_device(x)[::-1])


def halves(x):
    return [Tensor(half) for half in np.split(on_device(x), 2)]


def each(x):
    yield from halves(x)


def same(x):
    return x


def die_once(x, folder):
    if not (mark := Path(folder, "died")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return double(x)


class Shallow(Tensor):
    def __deepcopy__(self, memo):
        return self


def shallow(x):
    return Shallow(on_device(x))
