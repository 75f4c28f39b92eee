"""Modules whose outputs the status page shows in each of its ways."""

import itertools
import time
from pathlib import Path

import numpy as np

RATE = 8000


def speak(text, folder):
    """Yields each word, with half a second of a tone. Some words are orders."""
    folder = Path(folder.item())
    try:
        for word in text.item().split():
            while word == "wait" and not (folder / "go").exists():
                time.sleep(0.005)
            if word == "fail":
                raise ValueError("<b>no</b> more")
            for _ in itertools.count() if word == "forever" else [0]:
                yield {
                    "word": f"{word} ",
                    "audio": np.full(RATE // 2, 0.25, np.float32),
                    "sample_rate": RATE,
                }
                time.sleep(0.01)
    finally:
        (folder / "closed").touch()


def hum(text):
    return {"wave": np.full(len(text.item()) * RATE, 0.25, np.float32), "hertz": RATE}


def flood(count):
    for number in range(count.item()):
        yield {"number": number, "text": f"{number:>1000}"}


def add(x, before=0):
    return before + x
