"""Where the examples are, and what their answers are compared with."""

import json
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "configs"


class PlainEncoder:
    """all-MiniLM-L6-v2 on one text at a time, with no padding and none of the examples' code."""

    def __init__(self):
        import onnxruntime
        import tokenizers
        from huggingface_hub import hf_hub_download

        repository = "Xenova/all-MiniLM-L6-v2"
        description = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())
        description["padding"] = None
        description["truncation"]["max_length"] = 256
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        model = hf_hub_download(repository, "onnx/model.onnx")
        self._session = onnxruntime.InferenceSession(model, options)

    def __call__(self, texts):
        return np.stack([self._embed(text) for text in texts])

    def _embed(self, text):
        encoding = self._tokenizer.encode(text)
        feeds = {
            "input_ids": np.array([encoding.ids]),
            "attention_mask": np.array([encoding.attention_mask]),
            "token_type_ids": np.array([encoding.type_ids]),
        }
        mean = self._session.run(None, feeds)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)


def counters_of(pipeline, module):
    """The counters of the stage that holds `module`."""
    (stage,) = [each for each in pipeline.stats()["stages"].values() if module in each["modules"]]
    return stage
