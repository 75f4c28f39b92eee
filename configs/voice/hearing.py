"""What stands before and after Whisper."""

import io
import json
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from stagewise import RejectedError

Array = NDArray[Any]

RATE, SECONDS = 16_000, 30
WINDOW, HOP, BANDS = 400, 160, 80
# FFmpeg also reads playlists, with which a caller could name other files.
FORMATS = {"format_whitelist": "wav,mp3,flac,ogg,aac,mov,matroska"}


def read_samples(data: bytes) -> Array:
    """A sound file as mono samples at Whisper's rate."""
    resampler = av.AudioResampler("flt", "mono", RATE)
    frames, seconds = [], 0.0
    try:
        with av.open(io.BytesIO(data), "r", container_options=FORMATS) as file:
            for frame in file.decode(audio=0):
                seconds += frame.samples / frame.sample_rate
                # The slack is for the padding that a codec adds.
                if seconds > SECONDS + 0.2:
                    raise RejectedError(f"the sound is longer than {SECONDS} s, Whisper's limit")
                frames += resampler.resample(frame)
            frames += resampler.resample(None)
    except RejectedError:
        raise
    except (av.FFmpegError, IndexError, ValueError):
        frames = []
    if not frames:
        raise RejectedError(
            f"these {len(data)} bytes hold no sound in WAV, MP3, FLAC, Ogg, AAC, MP4 or WebM form"
        )
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    if not np.isfinite(samples).all():
        raise RejectedError("the sound has samples that are not finite")
    return samples[: RATE * SECONDS]


def mel_filters() -> Array:
    """Triangles of equal area on Slaney's scale: linear up to 1 kHz, then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, BANDS + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.array([np.interp(hertz, each, [0, 2 / np.ptp(each), 0]) for each in corners])


class Prepare:
    """A sound file to its log-mel spectrogram, and the tokens that a transcript starts with."""

    def __init__(self, config: str) -> None:
        self._config = json.loads(Path(config).read_bytes())
        self._filters = mel_filters()

    def __call__(self, audio: Array, language: Array) -> tuple[Array, Array]:
        start = self._start(language.item())
        samples = read_samples(audio.item())
        padded = np.pad(np.pad(samples, (0, RATE * SECONDS - len(samples))), WINDOW // 2, "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, WINDOW)[:-1:HOP]
        power = np.abs(np.fft.rfft(windows * np.hanning(WINDOW + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters @ power.T, 1e-10))
        features = np.maximum(levels, levels.max() - 8) / 4 + 1
        return features[None].astype(np.float32), start

    def _start(self, language: str) -> Array:
        config = self._config
        if (token := config["lang_to_id"].get(f"<|{language}|>")) is None:
            raise RejectedError(f"Whisper has no language {language[:20]!r}; give a code, as 'en'")
        first, task = config["decoder_start_token_id"], config["task_to_id"]["transcribe"]
        return np.array([first, token, task, config["no_timestamps_token_id"]])


def join(pieces: list[Array]) -> str:
    return "".join(piece.item() for piece in pieces).strip()
