"""Other programs' answers. Runs in the export's environment, with JSON in and JSON out."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]


def tokens(folder, prompts, max_tokens):
    """onnxruntime-genai's greedy tokens, for one prompt at a time."""
    peer = runpy.run_path(str(ROOT / "benchmarks/peers/genai_server.py"))
    model = peer["load"](folder)
    tokenizer = peer["genai"].Tokenizer(model)
    return [list(peer["greedy"](model, tokenizer.encode(each), max_tokens)) for each in prompts]


def transcripts(clips):
    """From transformers, with its own spectrogram, on OpenAI's weights in torch."""
    import torch
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    torch.set_num_threads(1)  # The pipeline under test runs meanwhile.
    name = "openai/whisper-tiny"
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name)
    heard = processor([np.load(clip) for clip in clips], sampling_rate=16_000, return_tensors="pt")
    ids = model.generate(heard.input_features, language="en", task="transcribe", num_beams=1)
    return [text.strip() for text in processor.batch_decode(ids, skip_special_tokens=True)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
