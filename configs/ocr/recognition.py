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

    def __init__(self, model: str, min_score: float = 0.5) -> None:
        metadata = {entry.key: entry.value for entry in onnx.load(model).metadata_props}
        if "character" not in metadata:
            raise ValueError(f"{model} has no alphabet: its metadata lacks the key 'character'")
        self._alphabet = ["", *metadata["character"].splitlines(), " "]
        self._min_score = min_score

    def __call__(self, lines: list[Array], boxes: Array) -> tuple[Array, Array, Array]:
        """The text, score and box of each line that reads as something."""
        readings = [self._read(line[0]) for line in lines]
        texts = np.array([text for text, _ in readings], object)
        scores = np.array([score for _, score in readings], np.float32)
        legible = scores >= self._min_score
        return texts[legible], scores[legible], boxes[legible]

    def _read(self, probabilities: Array) -> tuple[str, float]:
        best = probabilities.argmax(axis=1)
        steps = np.flatnonzero((best != BLANK) & (best != np.append(BLANK, best[:-1])))
        text = "".join(self._alphabet[index] for index in best[steps])
        return text, float(probabilities[steps, best[steps]].mean()) if text.strip() else 0.0
