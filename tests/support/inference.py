"""Pipelines for tests of the Open Inference Protocol, and tritonclient's inputs for them."""

from tritonclient.grpc import InferInput
from tritonclient.utils import np_to_triton_dtype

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


def triton_inputs(**arrays):
    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
