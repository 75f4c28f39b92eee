"""Tracks the text in a video, and prints each frame's tracks as soon as they are known."""

import argparse
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

import stagewise

WIDTH, HEIGHT = 256, 128
FONT = cv2.FONT_HERSHEY_SIMPLEX


def centres(frame: int) -> dict[str, tuple[int, int]]:
    """Where the made-up clip has each word: they swing from side to side, in opposite senses."""
    swing = 4 * abs(frame % 60 - 30)
    return {"NORTH": (188 - swing, 36), "SOUTH": (68 + swing, 92)}


def make_clip(frames: Iterable[int]) -> bytes:
    """An MP4 file of these frames."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        writer = cv2.VideoWriter(file.name, cv2.VideoWriter.fourcc(*"mp4v"), 25, (WIDTH, HEIGHT))
        for frame in frames:
            image = np.full((HEIGHT, WIDTH, 3), 235, np.uint8)
            for word, (x, y) in centres(frame).items():
                (width, height), _ = cv2.getTextSize(word, FONT, 0.8, 2)
                cv2.putText(image, word, (x - width // 2, y + height // 2), FONT, 0.8, (0, 0, 0), 2)
            writer.write(image)
        writer.release()
        return Path(file.name).read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="default: a clip of two moving words")
    parser.add_argument("--frames", type=int, help="stop after this many")
    arguments = parser.parse_args()
    video = arguments.video.read_bytes() if arguments.video else make_clip(range(30))

    config = Path(__file__).with_name("pipeline.yaml")
    with stagewise.Pipeline(config) as pipeline, pipeline.session() as session:
        chunks = session.stream({"video": video})
        for chunk in islice(chunks, arguments.frames):
            tracks = (f"#{each['id']} {each['box']}" for each in chunk["result"]["tracks"])
            print(f"frame {chunk['result']['frame']}:", *tracks, flush=True)
        chunks.close()  # The rest is never decoded.


if __name__ == "__main__":
    try:
        main()
    except (OSError, stagewise.StagewiseError) as error:
        raise SystemExit(f"error: {error}") from None
