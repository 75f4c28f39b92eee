"""From crops to the recogniser's input, and from its output to text."""

import cv2
import numpy as np
import onnx
from pixels import LINE_HEIGHT, Array, to_line

# How sure the angle classifier must be before a line is turned over.
UPSIDE_DOWN = 0.9
# The recogniser was trained on lines padded to the first width. The second bounds its memory.
MIN_WIDTH = 320
MAX_WIDTH = 4096
BLANK = 0


def upright(crops: list[Array], angles: Array, group: int) -> list[Array]:
    """Each crop the right way up, as a batch of one for the recogniser.

    The recogniser sees a line's padding, and now and then reads it differently for it. So lines
    are padded as PaddleOCR pads them: in order of width, each `group` to the widest among them.
    """
    widths = [crop.shape[1] / crop.shape[0] * LINE_HEIGHT for crop in crops]
    order = np.argsort(widths)
    lines = {}
    for start in range(0, len(order), group):
        members = order[start : start + group]
        padded = int(np.clip(widths[members[-1]], MIN_WIDTH, MAX_WIDTH))
        for index in members:
            crop = crops[index]
            if angles[index, 1] > UPSIDE_DOWN:
                crop = cv2.rotate(crop, cv2.ROTATE_180)
            lines[index] = to_line(crop, padded)[None]
    return [lines[index] for index in range(len(crops))]


class Spell:
    """Greedy CTC decoding, with the alphabet that the recogniser's file carries."""

    def __init__(self, model: str) -> None:
        metadata = {entry.key: entry.value for entry in onnx.load(model).metadata_props}
        if "character" not in metadata:
            raise ValueError(f"{model} has no alphabet: its metadata lacks the key 'character'")
        self._alphabet = ["", *metadata["character"].splitlines(), " "]

    def __call__(self, probabilities: Array) -> tuple[str, float]:
        """The text of one line, and the mean probability of its characters."""
        best = probabilities[0].argmax(axis=1)
        steps = np.flatnonzero((best != BLANK) & (best != np.append(BLANK, best[:-1])))
        text = "".join(self._alphabet[index] for index in best[steps])
        return text, float(probabilities[0, steps, best[steps]].mean()) if text.strip() else 0.0


def collect(
    texts: list[Array], scores: list[Array], boxes: Array, min_score: float
) -> tuple[list[str], Array, Array]:
    """The text, score and box of each line that reads as something."""
    score = np.array(scores, np.float32)
    legible = np.flatnonzero(score >= min_score)
    return [texts[index].item() for index in legible], score[legible], boxes[legible]
