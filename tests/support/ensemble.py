"""One Triton repository that uses everything the importer carries over.

TEXT > count > [affine > affine] > total > TOTAL       the brackets are a nested ensemble
TEXT > echo > ECHO                 BONUS >/
"""

import numpy as np

from .models import add_model, text_model
from .triton import python_model, schedule, step, write_model

REQUESTS = [
    {"TEXT": np.array([[b"a cat"]], object)},
    {
        "TEXT": np.array([["naïve".encode()], [b""], [b"b a n a n a"]], object),
        "BONUS": np.array([[1], [2], [3]], np.float32),
    },
]

_COUNT = """
for text in read("text"):
    if text == b"fail":
        raise ValueError("told to fail")
from letters import count
return {"counts": np.array([[len(t), count(t, self.letter)] for t in read("text")], self.dtype)}
"""
_COUNT_SETUP = """
def initialize(self, args):
    config = json.loads(args["model_config"])
    self.letter = config["parameters"]["letter"]["string_value"].encode()
    port = pb_utils.get_output_config_by_name(config, "counts")
    self.dtype = pb_utils.triton_string_to_numpy(port["data_type"])
    assert (port["dims"], config["max_batch_size"]) == ([2], 8)
    assert (args["model_name"], args["model_version"]) == ("count", "1")
    assert args["model_repository"].endswith("/count")
    pb_utils.Logger.log_info("ready")
"""
_TOTAL = """
x, bonus = read("x"), read("bonus")
x *= 2
return {"sum": x.sum(axis=1) + (0 if bonus is None else bonus[:, 0])}
"""


def build_repository(repository, *, onnx):
    """Without `onnx`, Python models stand in for the ONNX ones, for a Triton that lacks them."""
    backend = 'platform: "onnxruntime_onnx"' if onnx else 'backend: "python"'
    write_model(
        repository,
        "count",
        """
        backend: "python"
        max_batch_size: 8
        input [{ name: "text" data_type: TYPE_STRING dims: [1] reshape: { shape: [] } }]
        output [{ name: "counts" data_type: TYPE_FP32 dims: [ 2 ] }]
        parameters { key: "letter" value: { string_value: "a" } }
        """,
        {
            "1/model.py": python_model(_COUNT, _COUNT_SETUP),
            "1/letters.py": "def count(text, letter):\n    return text.count(letter)\n",
        },
    )
    affine = write_model(
        repository,
        "affine.v",
        f"""
        {backend}
        max_batch_size: 8
        input {{ name: "x" data_type: TYPE_FP32 dims: 2 }}
        output {{ name: "y" data_type: TYPE_FP32 dims: 2 }}
        version_policy {{ specific {{ versions: [1, 2] }} }}
        dynamic_batching {{ max_queue_delay_microseconds: 500 }}
        instance_group [{{ count: 2 kind: KIND_CPU }}]
        """,
    )
    for version, offset in ((1, 10), (2, 200), (10, 3000)):
        (affine / str(version)).mkdir(exist_ok=True)
        if onnx:
            add_model(affine / f"{version}/model.onnx", offset, shape=["n", 2])
        else:
            source = python_model(f'return {{"y": read("x") + {offset}}}')
            (affine / f"{version}/model.py").write_text(source)
    echo = write_model(
        repository,
        "echo",
        f"""
        {backend}
        max_batch_size: 8
        input {{ name: "a" data_type: TYPE_STRING dims: 1 }}
        output {{ name: "b" data_type: TYPE_STRING dims: 2 }}
        """,
    )
    if onnx:
        graph = "g (string[n, 1] a) => (string[n, 2] b) { b = Concat <axis = 1> (a, a) }"
        text_model(echo / "1/model.onnx", graph)
    else:
        (echo / "1/model.py").write_text(python_model('return {"b": np.tile(read("a"), 2)}'))
    write_model(
        repository,
        "total",
        """
        backend: "python"
        max_batch_size: 8
        input [
          { name: "x" data_type: TYPE_FP32 dims: [2] },
          { name: "bonus" data_type: TYPE_FP32 dims: [1] optional: true }
        ]
        output [{ name: "sum" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]
        """,
        {"1/model.py": python_model(_TOTAL)},
    )
    write_model(
        repository,
        "twice",
        """
        max_batch_size: 8
        input { name: "in" data_type: TYPE_FP32 dims: 2 }
        output { name: "out" data_type: TYPE_FP32 dims: 2 }
        """
        + schedule(
            step("affine.v", {"x": "half"}, {"y": "out"}),
            step("affine.v", {"x": "in"}, {"y": "half"}, version=1),
        ),
    )
    write_model(
        repository,
        "score",
        """
        name: "score"
        max_batch_size: 8
        input [
          { name: "TEXT" data_type: TYPE_STRING dims: [1] },
          { name: "BONUS" data_type: TYPE_FP32 dims: [1] optional: true }
        ]
        output [
          { name: "TOTAL" data_type: TYPE_FP32 dims: [1] },
          { name: "COUNTS" data_type: TYPE_FP32 dims: [2] },
          { name: "ECHO" data_type: TYPE_STRING dims: [2] }
        ]
        """
        + schedule(
            step("count", {"text": "TEXT"}, {"counts": "COUNTS"}),
            step("twice", {"in": "COUNTS"}, {"out": "shifted"}),
            step("total", {"x": "shifted", "bonus": "BONUS"}, {"sum": "TOTAL"}),
            step("echo", {"a": "TEXT"}, {"b": "ECHO"}),
        ),
    )
    return repository
