"""Decodes a video, turns the detector's heat maps into boxes, and follows those between frames."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from stagewise import RejectedError

Array = NDArray[Any]

# FFmpeg also reads playlists, with which a caller could name other files.
os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = "format_whitelist;avi,matroska,mov"

STRIDE = 32
TEXT_HEAT = 0.3
MIN_THICKNESS = 3
MAX_BOXES = 100
# The detector marks only the core of a line. Its margin is this times area over perimeter.
MARGIN_RATIO = 1.6
MIN_OVERLAP = 0.2
# A track ends when it has been missing for more frames than this.
MAX_MISSES = 5


def decode(video: Array, long_side: int) -> Iterator[tuple[Array, Array, int]]:
    """For each frame: the detector's input, the frame's width and height, and its number."""
    frame = 0
    # OpenCV wants a path. A file with no name is gone even if the worker is killed.
    with tempfile.TemporaryFile() as file:
        file.write(video.item())
        file.flush()
        capture = cv2.VideoCapture(f"/dev/fd/{file.fileno()}", cv2.CAP_FFMPEG)
        try:
            while (image := capture.read()[1]) is not None:
                yield to_tensor(image, long_side), np.array(image.shape[1::-1]), frame
                frame += 1
        finally:
            capture.release()
    if not frame:
        size = len(video.item())
        raise RejectedError(f"these {size} bytes are not an MP4, MOV, AVI, MKV or WebM video")


def to_tensor(image: Array, long_side: int) -> Array:
    """BGR bytes as float32 [1, 3, height, width] from -1 to 1, shrunk to at most `long_side`."""
    scale = min(long_side / max(image.shape[:2]), 1)
    size = [max(round(side * scale / STRIDE), 1) * STRIDE for side in image.shape[1::-1]]
    return cv2.dnn.blobFromImage(image, 2 / 255, size, (127.5, 127.5, 127.5))


def locate(heat: Array, size: Array) -> Array:
    """Left, top, right and bottom of the largest lines of text, in the frame's pixels."""
    marked = (heat[0, 0] > TEXT_HEAT).view(np.uint8)
    outlines, _ = cv2.findContours(marked, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = []
    for outline in sorted(outlines, key=cv2.contourArea, reverse=True)[:MAX_BOXES]:
        x, y, width, height = cv2.boundingRect(outline)
        if min(width, height) >= MIN_THICKNESS:
            margin = MARGIN_RATIO * width * height / (2 * (width + height))
            boxes.append([[x - margin, y - margin], [x + width + margin, y + height + margin]])
    corners = np.reshape(boxes, (-1, 2, 2)) * size / marked.shape[::-1]
    return np.array(corners.clip(0, size).round(), np.int32).reshape(-1, 4)


def track(boxes: Array, frame: Array, memory: dict[str, Any]) -> dict[str, Any]:
    """Gives each box the id of the track that it overlaps most, or else a new one."""
    tracks, found = memory["tracks"], boxes.tolist()
    pairs = [
        (overlap(each["box"], box), each["id"], index)
        for each in tracks
        for index, box in enumerate(found)
    ]
    ids: dict[int, int] = {}
    for score, track_id, index in sorted(pairs, reverse=True):
        if score >= MIN_OVERLAP and index not in ids and track_id not in ids.values():
            ids[index] = track_id
    for index in range(len(found)):
        if index not in ids:
            ids[index] = memory["next_id"]
            memory["next_id"] += 1

    seen = [{"id": ids[index], "box": found[index]} for index in sorted(ids, key=ids.__getitem__)]
    memory["tracks"] = [each | {"misses": 0} for each in seen] + [
        each | {"misses": each["misses"] + 1}
        for each in tracks
        if each["id"] not in ids.values() and each["misses"] < MAX_MISSES
    ]
    return {"result": {"frame": frame.item(), "tracks": seen}, "memory": memory}


def overlap(a: list[int], b: list[int]) -> float:
    """Intersection over union."""
    shared = area([*map(max, a[:2], b[:2]), *map(min, a[2:], b[2:])])
    return shared / max(area(a) + area(b) - shared, 1)


def area(box: list[int]) -> int:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
