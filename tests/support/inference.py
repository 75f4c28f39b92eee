"""Pipelines for tests of the Open Inference Protocol, and tritonclient's inputs for them."""

import json
import queue
import shutil

from tritonclient.grpc import InferInput
from tritonclient.utils import np_to_triton_dtype

from . import stream_stages
from .servers import write_pipeline

MODELS = {
    "echo": None,
    "hold": None,
    "fail": None,
    "scale": """
        mode: serial
        inputs:
          x: {dtype: float32, shape: [n, 4]}
          note: {dtype: string, shape: [1], optional: true}
        modules:
          scale:
            python: stages.py:Scale
            inputs: {x: inputs.x}
            outputs: {y: {dtype: float32, shape: [n, 4]}}
        outputs: {y: scale.y, note: inputs.note, x: inputs.x}
    """,
    "text": """
        mode: serial
        inputs: {words: {dtype: string, shape: [n]}, blobs: {dtype: bytes, shape: [n]}}
        modules:
          upper:
            python: more.py:upper
            inputs: {words: inputs.words, blobs: inputs.blobs}
            outputs:
              words: {dtype: string, shape: [n]}
              blobs: {dtype: bytes, shape: [n]}
              pieces: {dtype: int64, sequence: true}
        outputs: {words: upper.words, blobs: upper.blobs, pieces: upper.pieces}
    """,
}
_MORE = """
def upper(words, blobs):
    assert all(type(word) is str for word in words) and all(type(blob) is bytes for blob in blobs)
    return [word.upper() for word in words], [blob[::-1] for blob in blobs], [[1], [2, 3]]
"""


def write_models(folder):
    (folder / "more.py").write_text(_MORE)
    write_pipeline(folder, "spare", MODELS["scale"])
    return [write_pipeline(folder, name, text) for name, text in MODELS.items()]


_ROW = {"y": {"dtype": "int64", "shape": [1]}}
_STREAMING = """
from streaming import count

def count_rows(x, **options):
    return (yield from ([y] for y in count(x.item(), **options)))

def count_large(x, folder):
    return (yield from count(x.item(), folder, size=131072))

def totals(x):
    yield from ({"y": y, "square": y * y} for y in range(x.item()))
    yield {"total": sum(range(x.item()))}

def spoilt(x):
    for y in count(-1, fails_at=2 if x == -2 else None):
        yield y if y < 2 else 1j
"""


def write_streaming_models(folder):
    """Each has the input `x`, of one number."""
    shutil.copy(stream_stages.__file__, folder / "streaming.py")
    (folder / "rows.py").write_text(_STREAMING)
    modules = {
        "count": {"python": "rows.py:count_rows", "outputs": _ROW},
        "large": {"python": "rows.py:count_large", "args": {"folder": str(folder)}},
        "totals": {
            "python": "rows.py:totals",
            "outputs": {"y": {}, "square": {}, "total": {"final": True}},
        },
        "spoilt": {"python": "rows.py:spoilt"},
        "double": {"python": "streaming.py:double", "outputs": _ROW},
        "sum": {
            "python": "streaming.py:accumulate",
            "state": {"so_far": "so_far"},
            "outputs": {**_ROW, "so_far": {}},
        },
    }
    for name, keys in modules.items():
        module = {"inputs": {"x": "inputs.x"}, "outputs": ["y"], **keys}
        pipeline = {
            "mode": "parallel" if name == "large" else "serial",
            "limits": {"session_ttl_s": 60},
            "inputs": {"x": _ROW["y"]},
            "modules": {"m": module},
            "outputs": {port: f"m.{port}" for port in module["outputs"] if port != "so_far"},
        }
        yield write_pipeline(folder, name, json.dumps(pipeline))


class Replies(queue.Queue):
    """A tritonclient's stream. A reply is (id, outputs, is final), or an error's text."""

    def __init__(self, client):
        super().__init__()
        self._client = client

    def __enter__(self):
        self._client.start_stream(self._add)
        return self

    def __exit__(self, kind, *_):
        self._client.stop_stream(cancel_requests=kind is not None)

    def take(self, count):
        return [self.get(timeout=60) for _ in range(count)]

    def _add(self, result, error):
        if error:
            self.put(error.message())
            return
        reply = result.get_response()
        outputs = {port.name: result.as_numpy(port.name).tolist() for port in reply.outputs}
        self.put((reply.id, outputs, reply.parameters["triton_final_response"].bool_param))


def caller(folder, remote, inputs=("x",), outputs=("y",), top=None, **keys):
    """A pipeline file around one remote module, `far`."""
    module = {"remote": remote, "inputs": {name: f"inputs.{name}" for name in inputs}}
    module |= {"outputs": keys.pop("declared")} if "declared" in keys else {}
    document = {"mode": "serial", "modules": {"far": module | keys}}
    document["outputs"] = {name: f"far.{name}" for name in outputs}
    return write_pipeline(folder, "caller", json.dumps(document | (top or {})))


def triton_inputs(**arrays):
    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
