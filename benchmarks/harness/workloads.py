"""Writes each workload's folder: its models, requests, answers and pipeline files.

The answers come from none of the systems under test, except that RapidOCR is the one for OCR.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from peers import stream_steps

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tests"))

SENTENCES = 256
PAGES = 10
SESSIONS = 64
REQUESTS_A_SESSION = 32
WORDS = """
    the a of to and in that it was for on with as at by from but they we you after before while
    morning train harbour kitchen letter market river season station village weather window garden
    engineer neighbour teacher committee passenger invoice delivery timetable thunderstorm bakery
    opened carried noticed repaired explained cancelled waited returned painted measured forgot
    quiet early narrow yellow crowded careful unexpected wooden distant slowly rarely together
"""


def write_workload(name: str, folder: Path) -> None:
    """`name` is one of `WRITERS`, or chainN for hop with N models."""
    folder.mkdir(parents=True)
    if name in WRITERS:
        facts = WRITERS[name](folder)
    else:
        facts = write_chain(folder, int(name.removeprefix("chain")))
    (folder / "workload.json").write_text(json.dumps({"concurrency": 16} | facts))
    if pipeline_file(folder).exists():
        write_split(pipeline_file(folder), folder / "split.yaml")


def pipeline_file(folder: Path, checkout: Path = ROOT, *, split: bool = False) -> Path:
    if split:
        return folder / "split.yaml"
    example = checkout / "configs" / folder.name
    return (example if folder.name in ("embed", "ocr") else folder) / "pipeline.yaml"


def write_split(source: Path, target: Path) -> None:
    """The same pipeline with one process for each module."""
    document = yaml.safe_load(source.read_text()) | {"name": target.parent.name}
    for module in document["modules"].values():
        module["worker"] = {}
        if "python" in module:
            module["python"] = str(source.parent / module["python"])
    for sample in document.get("warmup", ()):
        for value in sample.values():
            if isinstance(value, dict):
                value["file"] = str(source.parent / value["file"])
    target.write_text(yaml.safe_dump(document, sort_keys=False))


def write_chain(
    folder: Path, length: int = 3, *, width: int = 16, requests: int = 509
) -> dict[str, Any]:
    from support.models import add_model

    files, modules, source = {}, {}, "inputs.x"
    for number in range(1, length + 1):
        name = f"add{number}"
        files[name] = str(folder / f"{name}.onnx")
        add_model(Path(files[name]), float(number), shape=["n", width])
        modules[name] = {"onnx": files[name], "inputs": {"x": source}}
        source = f"{name}.y"
    document = {"modules": modules, "outputs": {"y": source}}
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    # Whole numbers, so that the sum is exact in whatever order it is taken.
    rows = np.random.default_rng(0).integers(0, 1 << 20, (requests, 1, width)).astype(np.float32)
    np.save(folder / "requests.npy", rows)
    np.save(folder / "answers.npy", rows + length * (length + 1) // 2)
    return {"kind": "chain", "input": "x", "output": "y", "files": files}


def write_streams(folder: Path) -> dict[str, Any]:
    modules = {
        "count": {"inputs": {"x": "inputs.x"}, "outputs": ["y"]},
        "double": {"inputs": {"x": "count.y"}, "for_each": ["x"], "outputs": ["y"]},
    }
    modules["double"]["batch"] = {"max_size": 64}
    rows = np.random.default_rng(0).integers(0, 1 << 20, (61, 1, 16))
    answers = (rows[:, None] + np.arange(stream_steps.ELEMENTS)[:, None, None]) * 2
    return write_steps(folder, modules, rows, answers)


def write_sessions(folder: Path) -> dict[str, Any]:
    """The requests are in order, one session after another."""
    module = {"inputs": {"x": "inputs.x"}, "state": {"so_far": "so_far"}}
    module["batch"] = {"max_size": SESSIONS}
    modules = {"accumulate": module | {"outputs": ["y", "so_far"]}}
    rows = np.random.default_rng(0).integers(0, 1 << 16, (SESSIONS, REQUESTS_A_SESSION, 16))
    cases = rows.reshape(-1, 1, 16), rows.cumsum(1).reshape(-1, 1, 16)
    return write_steps(folder, modules, *cases) | {"concurrency": SESSIONS}


def write_steps(folder: Path, modules: dict[str, Any], rows: Any, answers: Any) -> dict[str, Any]:
    for name, module in modules.items():
        module["python"] = f"{stream_steps.__file__}:{name}"
    document = {
        "inputs": {"x": {"dtype": "float32", "shape": ["n", 16]}},
        "modules": modules,
        "outputs": {"y": f"{list(modules)[-1]}.y"},
    }
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(document, sort_keys=False))
    np.save(folder / "requests.npy", rows.astype(np.float32))
    np.save(folder / "answers.npy", answers.astype(np.float32))
    return {"kind": folder.name, "input": "x", "output": "y", "files": {}}


def write_embed(folder: Path) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from support.examples import PlainEncoder

    rng, words = random.Random(0), WORDS.split()
    texts = [
        " ".join(rng.choices(words, k=rng.randint(8, 30))).capitalize() + "."
        for _ in range(SENTENCES)
    ]
    np.save(folder / "answers.npy", PlainEncoder()(texts)[:, None])
    paths = {"model": "onnx/model.onnx", "vocabulary": "tokenizer.json"}
    paths |= {"config": "config.json", "tokenizer": "tokenizer_config.json"}
    files = {key: hf_hub_download("Xenova/all-MiniLM-L6-v2", path) for key, path in paths.items()}
    return {"kind": "embed", "input": "text", "output": "embedding", "files": files, "texts": texts}


def write_ocr(folder: Path) -> dict[str, Any]:
    from rapidocr import RapidOCR
    from support.pages import draw_page, ocr_models

    read = RapidOCR(params={"Global.log_level": "error"})
    pages = [folder / f"page{seed}.png" for seed in range(PAGES)]
    for seed, page in enumerate(pages):
        page.write_bytes(draw_page(seed).png)
    return {
        "kind": "ocr",
        "input": "image",
        "output": "text",
        "concurrency": 4,
        "files": {"models": str(ocr_models())},
        "pages": [str(page) for page in pages],
        "lines": [read(page.read_bytes()).txts for page in pages],
    }


WRITERS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "hop": write_chain,
    "big": lambda folder: write_chain(folder, width=1 << 20, requests=5) | {"concurrency": 4},
    "embed": write_embed,
    "ocr": write_ocr,
    "streams": write_streams,
    "sessions": write_sessions,
}
