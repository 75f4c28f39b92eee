"""Small ensembles, each with Triton's answers. `make test-triton` confirms them on the real one."""

import numpy as np

from .triton import python_model, schedule, step, write_model
from .triton_answers import answer, floats

STATUSES = {
    "UNKNOWN": "UNKNOWN",
    "INTERNAL": "INTERNAL",
    "NOT_FOUND": "NOT_FOUND",
    "INVALID_ARG": "INVALID_ARGUMENT",
    "UNAVAILABLE": "UNAVAILABLE",
    "UNSUPPORTED": "UNIMPLEMENTED",
    "ALREADY_EXISTS": "ALREADY_EXISTS",
    "CANCELLED": "CANCELLED",
}
_FAIL = f"""
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        name = {list(STATUSES)}[int(requests[0].inputs()[0].as_numpy()[0])]
        error = pb_utils.TritonError("told to fail", getattr(pb_utils.TritonError, name))
        return [pb_utils.InferenceResponse(error=error)]
"""
_COMPLETE = """
@staticmethod
def auto_complete_config(config):
    config.set_max_batch_size(8)
    config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [4]})
    config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
    return config
"""
_LENGTH = 'return {"y": np.array([[len(read("x"))]], np.float32)}'
_STRAY = """
results = [np.ones(4, np.float32), np.ones(4), np.ones(3, np.float32), np.array([b"text"], object)]
return {"y": results[int(read("x")[0])]} if read("x")[0] < 4 else {}
"""
_SHAPES = """
shapes = [*read("x").shape, *(() if read("o.1") is None else read("o.1").shape)]
return {"y": np.array(shapes, np.float32)}
"""


def port(side, name, dims, more=""):
    return f'{side} {{ name: "{name}" data_type: TYPE_FP32 dims: {dims} {more} }}\n'


def ports(batch, x, y, x_more="", y_more=""):
    return (
        f"max_batch_size: {batch}\n"
        + port("input", "x", x, x_more)
        + port("output", "y", y, y_more)
    )


def chain(*models):
    names = ["x", *(f"t{at}" for at in range(1, len(models))), "y"]
    return schedule(
        *(step(m, {"x": names[at]}, {"y": names[at + 1]}) for at, m in enumerate(models))
    )


_OPTIONAL = port("input", "o.1", [-1], "optional: true")
_MODELS = {
    "length": (ports(8, [4], [1]), python_model(_LENGTH)),
    "completed": ("", python_model(_LENGTH, _COMPLETE)),
    "flat_shape": (ports(0, [-1], [-1]) + _OPTIONAL, python_model(_SHAPES)),
    "batch_shape": (
        ports(8, [4], [-1], "reshape { shape: [2, 2] }") + _OPTIONAL,
        python_model(_SHAPES),
    ),
    "squeezed": (ports(8, [4], [1], y_more="reshape { shape: [] }"), python_model(_LENGTH)),
    "stray": (ports(0, [1], [4]), python_model(_STRAY)),
    "same": (ports(0, [4], [4]), python_model('return {"y": read("x")}')),
    "batch_same": (ports(8, [4], [4]), python_model('return {"y": read("x")}')),
    "fail": (ports(0, [1], [1]), _FAIL),
    "asked": (
        ports(0, [1], [1]) + port("output", "z", [1]),
        python_model('return {"y": np.float32([len(request.requested_output_names() | {"y"})])}'),
    ),
}
_ENSEMBLES = {
    "adds_and_strips": ports(0, [4], [1]) + chain("length"),
    "keeps_a_batch": ports(0, [-1, 4], [1]) + chain("length"),
    "strips_and_adds": ports(8, [4], [-1]) + chain("flat_shape"),
    "nested": ports(8, [4], [1]) + chain("adds_and_strips"),
    "around_completed": ports(0, [4], [1]) + chain("completed"),
    "own_reshapes": ports(0, [2, 2], [1, 1], "reshape { shape: [4] }", "reshape { shape: [1] }")
    + chain("flat_shape"),
    "stray_to_a_step": ports(0, [1], [4]) + chain("stray", "same"),
    "stray_to_an_option": ports(0, [1], [-1])
    + schedule(
        step("stray", {"x": "x"}, {"y": "t"}),
        step("flat_shape", {"x": "x", "o.1": "t"}, {"y": "y"}),
    ),
    "option_to_a_step": ports(0, [4], [4])
    + port("input", "o", [4], "optional: true")
    + schedule(
        step("same", {"x": "o"}, {"y": "t"}), step("flat_shape", {"x": "x", "o.1": "t"}, {"y": "y"})
    ),
    "fails": ports(0, [1], [1]) + chain("fail"),
    "asks_for_one": ports(0, [1], [1]) + chain("asked"),
}


def _y(values, dtype=np.float32):
    return answer(y=np.array(values, dtype))


def _x(number):
    return {"x": np.float32([number])}


# By model, requests and their answers.
ANSWERS = {
    "adds_and_strips": [({"x": floats(4)}, _y([1]))],
    "keeps_a_batch": [({"x": floats(1, 4)}, _y([1])), ({"x": floats(3, 4)}, _y([[3]]))],
    "strips_and_adds": [
        ({"x": floats(1, 4)}, _y([[4]])),
        ({"x": floats(2, 4)}, "INVALID_ARGUMENT"),
    ],
    "nested": [({"x": floats(1, 4)}, _y([[1]])), ({"x": floats(2, 4)}, "INVALID_ARGUMENT")],
    "completed": [({"x": floats(2, 4)}, _y([[2]])), ({"x": floats(4)}, "INVALID_ARGUMENT")],
    "around_completed": [({"x": floats(4)}, _y([1]))],
    "own_reshapes": [({"x": floats(2, 2)}, _y([[4]]))],
    "batch_shape": [
        ({"x": floats(3, 4)}, _y([3, 2, 2])),
        ({"x": floats(3, 4), "o.1": floats(3, 5)}, _y([3, 2, 2, 3, 5])),
        ({"x": floats(3, 4), "o.1": floats(2, 5)}, "INVALID_ARGUMENT"),
    ],
    "squeezed": [({"x": floats(1, 4)}, _y([[1]]))],
    "stray": [
        (_x(1), _y([1, 1, 1, 1], np.float64)),
        (_x(2), _y([1, 1, 1])),
        (_x(3), _y([b"text"], object)),
        (_x(4), {}),
    ],
    "stray_to_a_step": [
        (_x(0), _y([1, 1, 1, 1])),
        *((_x(number), "INVALID_ARGUMENT") for number in (1, 2, 3, 4)),
    ],
    "stray_to_an_option": [(_x(2), _y([1, 3])), (_x(4), _y([1]))],
    "option_to_a_step": [
        ({"x": floats(4), "o": floats(4)}, _y([4, 4])),
        ({"x": floats(4)}, "INVALID_ARGUMENT"),
    ],
    "fails": [(_x(at), status) for at, status in enumerate(STATUSES.values())],
    "asked": [(_x(0), _y([2]))],
    "asks_for_one": [(_x(0), _y([1]))],
}


def build_repository(repository, names=(*_MODELS, *_ENSEMBLES)):
    for name in names:
        if name in _MODELS:
            config, source = _MODELS[name]
            write_model(repository, name, f'backend: "python"\n{config}', {"1/model.py": source})
        else:
            write_model(repository, name, _ENSEMBLES[name])
    return repository
