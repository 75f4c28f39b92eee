"""What stands before and after a Piper voice. `piper-tts` is under the GPL."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

from stagewise import RejectedError

Array = NDArray[Any]

MAX_CHARACTERS = 4096
# A longer sentence is spoken in parts, since the model's memory grows with the length squared.
MAX_PHONEMES = 300


class Phonemes:
    """For each sentence of a text: the model's three inputs, and the voice's sample rate."""

    def __init__(self, config: str) -> None:
        self._config = json.loads(Path(config).read_bytes())
        self._espeak = EspeakPhonemizer()

    def __call__(
        self, text: Array, speed: Array, variation: Array
    ) -> Iterator[tuple[Array, Array, Array, int]]:
        if len(text.item()) > MAX_CHARACTERS:
            raise RejectedError(f"the text is longer than {MAX_CHARACTERS} characters")
        if not (0.25 <= speed <= 4 and 0 <= variation <= 2):
            raise RejectedError("speed must be from 0.25 to 4, and variation from 0 to 2")
        config, usual = self._config, self._config["inference"]
        scales = np.array([usual["noise_scale"], usual["length_scale"], usual["noise_w"]], "f")
        scales *= [variation, 1 / speed, variation]
        words = text.item().replace("\0", " ")
        for sentence in self._espeak.phonemize(config["espeak"]["voice"], words):
            for part in textwrap.wrap("".join(sentence), MAX_PHONEMES):
                ids = phonemes_to_ids(list(part), config["phoneme_id_map"])
                yield np.array([ids]), np.array([len(ids)]), scales, config["audio"]["sample_rate"]


def flatten(sound: Array, rate: Array) -> tuple[Array, Array]:
    return sound.reshape(-1), rate
