"""From an image file to the detector's input, and from its heat map to one crop for each line."""

from collections.abc import Iterator

import cv2
import numpy as np
from pixels import LINE_HEIGHT, Array, to_line, to_planes

from stagewise import RejectedError

# The detector sees the page with its short side this long or longer, if the long side allows.
SHORT_SIDE = 736
LONG_SIDE = 2000
STRIDE = 32

TEXT_HEAT = 0.3
MIN_MEAN_HEAT = 0.5
MIN_THICKNESS = 3
MAX_REGIONS = 1000
# The detector marks only the core of a line. Its margin is this times area over perimeter.
MARGIN_RATIO = 1.6
# Boxes whose tops are closer than this are on one row.
ROW_GAP = 10
PREVIEW_WIDTH = 192


def load(image: Array) -> tuple[Array, Array]:
    """The decoded page, and the detector's input."""
    data = np.frombuffer(image.item(), np.uint8)
    page = cv2.imdecode(data, cv2.IMREAD_COLOR) if data.size else None
    if page is None:
        raise RejectedError(f"these {data.size} bytes are not an image that OpenCV can decode")
    height, width, _ = page.shape
    scale = min(max(SHORT_SIDE / min(height, width), 1), LONG_SIDE / max(height, width))
    size = [max(round(int(side * scale) / STRIDE), 1) * STRIDE for side in (width, height)]
    return page, to_planes(cv2.resize(page, size), size[0])[None]


def crop(page: Array, heat: Array) -> tuple[Array, list[Array], Array]:
    """In reading order: each line's corners, its pixels, and the angle classifier's view of it."""
    boxes = in_reading_order(list(find_boxes(heat[0, 0], page.shape[1], page.shape[0])))
    crops = [cut_out(page, box) for box in boxes]
    previews = np.empty((len(crops), 3, LINE_HEIGHT, PREVIEW_WIDTH), np.float32)
    for preview, line in zip(previews, crops, strict=True):
        preview[:] = to_line(line, PREVIEW_WIDTH)
    return np.array(boxes, np.int32).reshape(-1, 4, 2), crops, previews


def find_boxes(heat: Array, width: int, height: int) -> Iterator[Array]:
    """The corners of every line on a page of this size, clockwise from the top left."""
    marked = cv2.dilate((heat > TEXT_HEAT).view(np.uint8), np.ones((2, 2), np.uint8))
    outlines, _ = cv2.findContours(marked, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    heat_size = np.array(heat.shape[::-1], np.float32)
    page_size = np.array([width, height], np.float32)
    for outline in outlines[:MAX_REGIONS]:
        rectangle = cv2.minAreaRect(outline)
        a, b = rectangle[1]
        core = cv2.boxPoints(rectangle).astype(np.int32)
        if min(a, b) < MIN_THICKNESS or mean_inside(heat, core) < MIN_MEAN_HEAT:
            continue
        corners = grow(core, MARGIN_RATIO * a * b / (2 * (a + b)))
        box = clockwise(np.rint(corners / heat_size * page_size).clip(0, page_size - 1))
        if min(sides(box)) > MIN_THICKNESS:
            yield box


def mean_inside(heat: Array, corners: Array) -> float:
    left, top = corners.min(axis=0).clip(0)
    right, bottom = corners.max(axis=0) + 1
    window = heat[top:bottom, left:right]
    inside = np.zeros(window.shape, np.uint8)
    cv2.fillConvexPoly(inside, corners - (left, top), 1)
    return float(cv2.mean(window, inside)[0])


def grow(corners: Array, margin: float) -> Array:
    """The rectangle around a quadrilateral whose edges have each moved out by `margin`."""
    ends = np.roll(corners, -1, axis=0)
    dx, dy = (ends - corners).T
    outward = np.stack([dy, -dx], axis=1) * (margin / np.hypot(dx, dy))[:, None]
    moved = np.rint(np.concatenate([corners + outward, ends + outward]))
    return cv2.boxPoints(cv2.minAreaRect(moved.astype(np.int32)))


def clockwise(corners: Array) -> Array:
    by_x = sorted(corners.tolist())
    top_left, bottom_left = sorted(by_x[:2], key=lambda point: point[1])
    top_right, bottom_right = sorted(by_x[2:], key=lambda point: point[1])
    return np.array([top_left, top_right, bottom_right, bottom_left], np.float32)


def sides(box: Array) -> tuple[int, int]:
    top, right, bottom, left = np.hypot(*(box - box[[1, 2, 3, 0]]).T)
    return int(max(top, bottom)), int(max(left, right))


def in_reading_order(boxes: list[Array]) -> list[Array]:
    rows: list[list[Array]] = []
    for box in sorted(boxes, key=lambda box: box[0, 1]):
        if not rows or box[0, 1] - rows[-1][-1][0, 1] >= ROW_GAP:
            rows.append([])
        rows[-1].append(box)
    return [box for row in rows for box in sorted(row, key=lambda box: box[0, 0])]


def cut_out(page: Array, box: Array) -> Array:
    """The pixels inside `box`, straightened. A vertical line is laid on its side."""
    width, height = sides(box)
    straight = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    left, top = box[0].astype(int)
    if np.array_equal(box - box[0], straight):  # Most lines are level, and need no resampling.
        line = page[top : top + height, left : left + width]
    else:
        line = cv2.warpPerspective(
            page,
            cv2.getPerspectiveTransform(box, straight),
            (width, height),
            flags=cv2.INTER_CUBIC,
            borderMode=cv2.BORDER_REPLICATE,
        )
    return np.ascontiguousarray(np.rot90(line) if height >= 1.5 * width else line)
