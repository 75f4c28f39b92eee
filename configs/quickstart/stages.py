"""The Python modules of the quickstart: plain functions on NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The classes of palette.onnx, in order, each with its tint.
PALETTE = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
    "white": (1, 1, 1),
}
NAMES = list(PALETTE)


def normalize(pixels: Array) -> tuple[Array, Array]:
    """Splits each pixel into its colour at full brightness, and its brightness."""
    levels = pixels.astype(np.float32) + 1  # So that black has a tint too.
    peak = levels.max(axis=1)
    return levels / peak[:, None], peak / 256


def describe(probabilities: Array, brightness: Array, dark_below: Array) -> list[str]:
    names = [NAMES[index] for index in probabilities.argmax(axis=1)]
    return [
        darken(name) if level < dark_below else name
        for name, level in zip(names, brightness, strict=True)
    ]


def darken(name: str) -> str:
    return "black" if name == "white" else f"dark {name}"
