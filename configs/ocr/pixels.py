"""The form in which all three PaddleOCR models take an image."""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# The height at which the angle classifier and the recogniser see a line.
LINE_HEIGHT = 48


def to_planes(image: Array, width: int) -> Array:
    """BGR bytes [h, w, 3] as float32 [3, h, width] from -1 to 1, padded on the right with zeros."""
    planes = np.zeros((3, image.shape[0], width), np.float32)
    content = planes[:, :, : image.shape[1]]
    np.multiply(image.transpose(2, 0, 1), np.float32(2 / 255), out=content)
    content -= 1
    return planes


def to_line(crop: Array, width: int) -> Array:
    """The planes of a crop scaled to the line height, then padded or squeezed to `width`."""
    natural = math.ceil(crop.shape[1] / crop.shape[0] * LINE_HEIGHT)
    return to_planes(cv2.resize(crop, (min(natural, width), LINE_HEIGHT)), width)
