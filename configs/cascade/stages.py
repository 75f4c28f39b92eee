"""A cheap router and a better one."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

Array = NDArray[Any]


def read_topics(path: str | Path) -> dict[str, dict[str, list[str]]]:
    return dict(yaml.safe_load(Path(path).read_bytes()))


class Keywords:
    """Confident when the text has keywords of exactly one topic."""

    def __init__(self, topics: str) -> None:
        self._topic_of = {
            word: name for name, topic in read_topics(topics).items() for word in topic["keywords"]
        }

    def __call__(self, text: Array) -> dict[str, object]:
        words = re.findall(r"\w+", text.item().casefold())
        found = {self._topic_of[word] for word in words if word in self._topic_of}
        return {
            "topic": min(found, default=""),
            "confident": len(found) == 1,
            "sentences": text.reshape(1),
        }


class Nearest:
    """The topic whose examples lie closest to the embedding."""

    def __init__(self, topics: str, centres: str) -> None:
        self._names = list(read_topics(topics))
        self._centres = np.load(centres)
        if len(self._centres) != len(self._names):
            raise ValueError(f"{centres} does not match {topics}: run make_centres.py")

    def __call__(self, embedding: Array) -> str:
        return self._names[int(np.argmax(self._centres @ embedding[0]))]
