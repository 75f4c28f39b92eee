"""Seeded Triton repositories: a pool of models, and chains of them in ensembles.

A Python model draws its result from a generator seeded with all that it was given. So two servers
answer alike only if every step saw the same tensors in the same shapes.
"""

import random
from dataclasses import dataclass

import numpy as np

from .models import add_model
from .triton import schedule, step, write_model

# Each is `dims`, and perhaps a `reshape`.
FORMS = [
    ([4], None),
    ([4], None),
    ([-1], None),
    ([1], None),
    ([-1, 4], None),
    ([1, 4], None),
    ([-1, -1], None),
    ([4], [2, 2]),
    ([-1, 4], [-1, 2, 2]),
    ([1, 4], [4]),
    ([1], []),
]
_MODEL = """
import json, random
import numpy as np
import triton_python_backend_utils as pb_utils

CODES = "UNKNOWN INTERNAL NOT_FOUND INVALID_ARG UNAVAILABLE UNSUPPORTED ALREADY_EXISTS CANCELLED"

class TritonPythonModel:
    COMPLETION
    def initialize(self, args):
        self.name, self.config = args["model_name"], json.loads(args["model_config"])

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        arrays = {each.name(): each.as_numpy() for each in request.inputs()}
        seen = sorted((name, a.dtype.name, a.shape, a.tolist()) for name, a in arrays.items())
        names = sorted(request.requested_output_names())
        rng = random.Random(f"{self.name} {seen} {names} {self.config['max_batch_size']}")
        if rng.random() < 0.06:
            code = getattr(pb_utils.TritonError, rng.choice(CODES.split()))
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("told to", code))
        batch = [len(next(iter(arrays.values())))] if self.config["max_batch_size"] else []
        outputs = []
        for port in self.config["output"]:
            dims = port["reshape"]["shape"] if "reshape" in port else port["dims"]
            shape = batch + [rng.choice([1, 4, 4]) if size == -1 else size for size in dims]
            dtype, stray = np.float32, rng.randrange(24)
            if stray == 0:
                continue
            if stray == 1:
                dtype = np.int64
            elif stray == 2:
                shape = [*shape, 1]
            elif stray < 6 and "reshape" not in port:
                shape = [shape[1:] or [3], [1, *shape[1:]], [*shape[:-1], 3]][stray - 3]
            values = np.arange(np.prod(shape)).reshape(shape) + rng.randrange(9999)
            outputs.append(pb_utils.Tensor(port["name"], values.astype(dtype)))
        return pb_utils.InferenceResponse(outputs)
"""
_COMPLETION = """@staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size({batch})
        for port in {inputs}:
            config.add_input(port)
        for port in {outputs}:
            config.add_output(port)
        return config
"""
# What stands in for an ONNX model on a Triton that has only the Python backend.
_ADD_ONE = """
import triton_python_backend_utils as u

class TritonPythonModel:
    def execute(self, requests):
        return [
            u.InferenceResponse([u.Tensor("y", r.inputs()[0].as_numpy() + 1)]) for r in requests
        ]
"""


@dataclass
class Model:
    """It has the input x and the output y, and perhaps the optional input o and the output z."""

    name: str
    batch: int
    forms: dict[str, tuple]

    def shape(self, port):
        return [-1] * bool(self.batch) + self.forms[port][0]

    def outputs(self):
        return [form for name, form in self.forms.items() if name in "yz"]

    def config(self):
        text = f"max_batch_size: {self.batch}\n"
        for name, (dims, reshape) in self.forms.items():
            side = "input" if name in "xo" else "output"
            text += f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} '
            text += "" if reshape is None else f"reshape {{ shape: {reshape} }} "
            text += "optional: true }\n" if name == "o" else "}\n"
        return text


def build_repository(repository, seed, ensembles, *, onnx):
    """Returns the ensembles. Without `onnx`, Python models stand in for the ONNX ones."""
    rng = random.Random(seed)
    pool = [_python_model(repository, rng, f"python{n}", completes=n < 2) for n in range(14)]
    pool += [_onnx_model(repository, rng, f"onnx{n}", onnx) for n in range(6)]
    made = []
    for number in range(ensembles):
        # A reshape of a result that strays is malformed, and no step could make sense of it.
        nested = [each for each in made[:6] if not any(f[1] for f in each.outputs())]
        made.append(_ensemble(repository, rng, f"chain{number}", pool + nested))
    return made


def requests_for(model, count):
    rng = random.Random(model.name)
    for _ in range(count):
        batch = [rng.choice([1, 1, 2])] * bool(model.batch)
        request = {}
        for name in ["x", "o"][: 1 + ("o" in model.forms and rng.random() < 0.6)]:
            shape = batch + [rng.choice([1, 4]) if n == -1 else n for n in model.forms[name][0]]
            request[name] = np.full(shape, rng.randrange(9999), np.float32)
        yield request


def _form(rng, batch, *, reshapes=True):
    # Triton has no scalars.
    return rng.choice([f for f in FORMS if f[1] is None or (reshapes and (batch or f[1]))])


def _python_model(repository, rng, name, *, completes):
    batch = rng.choice([0, 64])
    ports = ["x", "y", *(port for port in "oz" if rng.random() < 0.6)]
    model = Model(name, batch, {port: _form(rng, batch, reshapes=not completes) for port in ports})
    config, completion = model.config(), ""
    if completes:
        entries = {
            port: {"name": port, "data_type": "TYPE_FP32", "dims": dims}
            | ({"optional": True} if port == "o" else {})
            for port, (dims, _) in model.forms.items()
        }
        inputs, outputs = ([entries[p] for p in side if p in entries] for side in ("xo", "yz"))
        config, completion = "", _COMPLETION.format(batch=batch, inputs=inputs, outputs=outputs)
    source = _MODEL.replace("COMPLETION", completion)
    write_model(repository, name, f'backend: "python"\n{config}', {"1/model.py": source})
    return model


def _onnx_model(repository, rng, name, onnx):
    batch = rng.choice([0, 64])
    dims, reshape = form = _form(rng, batch)
    model = Model(name, batch, {"x": form, "y": form})
    config = model.config() + ("dynamic_batching {}" if batch else "")
    if onnx:
        inner = [-1] * bool(batch) + (dims if reshape is None else reshape)
        shape = [f"axis{at}" if size == -1 else size for at, size in enumerate(inner)]
        add_model(write_model(repository, name, config) / "1/model.onnx", shape=shape)
    else:
        write_model(repository, name, f'backend: "python"\n{config}', {"1/model.py": _ADD_ONE})
    return model


def _fit(one, port, other, other_port):
    """Roughly whether Triton would join the two. It has the last word."""
    pairs = (
        (one.forms[port][0], other.forms[other_port][0]),
        (one.shape(port), other.shape(other_port)),
    )
    return any(
        len(a) == len(b) and all(m == n or -1 in (m, n) for m, n in zip(a, b, strict=True))
        for a, b in pairs
    )


def _ensemble(repository, rng, name, pool):
    chain = [rng.choice(pool)]
    for _ in range(rng.randrange(3)):
        fitting = [each for each in pool if _fit(chain[-1], "y", each, "x")]
        chain.append(rng.choice(fitting if fitting and rng.random() < 0.95 else pool))
    ensemble = Model(name, rng.choice([0, 64]), {})

    def add_port(port, model, theirs):
        """Sometimes with a reshape: from the form that callers see, to the one that steps do."""
        dims = model.forms[theirs][0]
        if bool(model.batch) != bool(ensemble.batch) and rng.random() < 0.5:
            dims = model.shape(theirs)[bool(ensemble.batch) :] or dims
        # Triton crashes if it looks for a free axis that a result lacks.
        reshapes = rng.random() < 0.2 and (port in "xo" or -1 not in dims)
        ensemble.forms[port] = ([*dims, 1], dims) if reshapes else (dims, None)

    add_port("x", chain[0], "x")
    add_port("y", chain[-1], "y")
    steps = []
    for at, model in enumerate(chain):
        inputs = {"x": f"y{at - 1}" if at else "x"}
        outputs = {"y": "y" if at == len(chain) - 1 else f"y{at}"}
        before = chain[at - 1]
        if "o" in model.forms and at and "z" in before.forms and _fit(before, "z", model, "o"):
            inputs["o"] = steps[-1][2].setdefault("z", f"z{at}")
        elif "o" in model.forms and "o" not in ensemble.forms:
            add_port("o", model, "o")
            inputs["o"] = "o"
        if "z" in model.forms and "z" not in ensemble.forms and rng.random() < 0.4:
            add_port("z", model, "z")
            outputs["z"] = "z"
        steps.append((model.name, inputs, outputs))
    write_model(repository, name, ensemble.config() + schedule(*(step(*each) for each in steps)))
    return ensemble
