"""`batch.mask` on published encoders of four families: its error, and the CPU time that it saves.

    python benchmarks/padding.py [FAMILY ...]

The models are exported in Infinity's environment, which has torch and transformers, and are kept
beside it. Exits with 1 if a model does not skip its padding, or if a result differs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import process_time

import numpy as np
import yaml
from harness import environments
from harness.workloads import ROOT

import stagewise
from stagewise.executor.config.loader import load_graph

FAMILIES = {
    "BERT": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "DistilBERT": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "MPNet": ("sentence-transformers/all-mpnet-base-v2", "AutoModel"),
    "T5": ("google-t5/t5-small", "T5EncoderModel"),
}
TOLERANCE = 1e-4
ROUNDS = 8


def exported(family: str) -> Path:
    path = environments.DEFAULT_FOLDER / f"{family}.onnx"
    if not path.exists():
        environments.install(environments.DEFAULT_FOLDER, "infinity")
        python, partial = path.with_name("infinity") / "bin/python", path.with_suffix(".partial")
        script = ROOT / "benchmarks/peers/export_encoder.py"
        subprocess.run([python, "-PWignore", script, *FAMILIES[family], partial], check=True)
        partial.rename(path)
    return path


def start(model: Path, folder: str, **batch: str) -> stagewise.Pipeline:
    module = {"onnx": str(model), "inputs": {"ids": "inputs.ids", "mask": "inputs.mask"}}
    module |= {
        "batch": {"max_size": 8, **batch},
        "options": {"session": {"intra_op_num_threads": 1}},
    }
    path = Path(folder, "pipeline.yaml")
    path.write_text(yaml.safe_dump({"modules": {"m": module}, "outputs": {"y": "m.y"}}))
    return stagewise.Pipeline(path, mode="serial")


def compare(plain: stagewise.Pipeline, masked: stagewise.Pipeline) -> tuple[float, float]:
    """The largest error and the median gain, on 8 rows of 10 to 32 tokens."""
    rng, errors, gains = np.random.default_rng(0), [], []
    for turn in range(ROUNDS):
        mask = np.arange(32) < rng.integers(10, 33, (8, 1))
        # Padding on the right, on the left, and in holes.
        mask = [mask, mask[:, ::-1], rng.permuted(mask, axis=1)][turn % 3]
        inputs = {"ids": rng.integers(1000, 20_000, mask.shape), "mask": mask.astype(np.int64)}
        results, seconds = [], []
        for pipeline in (plain, masked):
            before = process_time()
            y = pipeline.infer(inputs)["y"]
            seconds.append(process_time() - before)
            results.append(y[mask] if y.ndim == 3 else y)
        errors.append(np.abs(results[0] - results[1]).max())
        gains.append(seconds[0] / seconds[1])
    return float(np.max(errors)), float(np.median(gains))


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if unknown := set(sys.argv[1:]) - set(FAMILIES):
        sys.exit(f"{min(unknown)!r} is not one of {', '.join(FAMILIES)}")
    for family in sys.argv[1:] or FAMILIES:
        model = exported(family)
        with (
            tempfile.TemporaryDirectory() as folder,
            start(model, folder) as plain,
            start(model, folder, mask="mask") as masked,
        ):
            padding = load_graph(Path(folder, "pipeline.yaml")).modules["m"].signature.padding
            error, gain = compare(plain, masked)
        print(f"{family}: {gain:.2f} times as fast, largest error {error:.1e}; {padding.reason}")
        if not (padding.is_skipped and error <= TOLERANCE):
            sys.exit(1)


if __name__ == "__main__":
    main()
