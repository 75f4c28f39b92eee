"""Drives a backend directly, the way a worker does."""

import numpy as np

from stagewise.backends import Call, ModuleSpec, Resources, TensorType
from stagewise.executor.backends.registry import find_backend


class Loaded:
    def __init__(self, spec, signature, resources=None):
        self.spec, self.signature = spec, signature
        self.instance = find_backend(spec.kind).load(spec, signature, resources or Resources())

    def run(self, inputs, outputs=None):
        return self.instance.run(inputs, Call(tuple(outputs or self.signature.outputs)))

    def __call__(self, **inputs):
        return self.run(inputs)


class AllocatingCall(Call):
    def __init__(self, *outputs):
        super().__init__(outputs)
        self.allocated = {}

    def allocate(self, output, dtype, shape):
        self.allocated[output] = np.full(shape, 77, dtype)
        return self.allocated[output]


def inspect(kind, target, folder="/", *, name="m", outputs=(), resources=None, **fields):
    if not isinstance(outputs, dict):
        outputs = dict.fromkeys(outputs, TensorType())
    backend = find_backend(kind)
    spec = ModuleSpec(name, kind, str(target), str(folder), outputs=outputs, **fields)
    spec = backend.locate(spec)
    return spec, backend.inspect(spec, resources or Resources())


def load(*arguments, resources=None, **fields):
    return Loaded(*inspect(*arguments, resources=resources, **fields), resources)


def floats(*values):
    return np.array(values, np.float32)
