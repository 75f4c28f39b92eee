"""Encodes samples in the formats that the speech API has. Needs the `audio` extra."""

import io
from typing import Any, NamedTuple

import numpy as np

from ....executor.tensors.arrays import Array
from ....scheduler.errors import InputError, ModuleError

SAMPLE_RATES = range(1000, 384_001)
_USUAL_RATE = 48_000


class Format(NamedTuple):
    media_type: str
    container: str
    codec: str
    # None keeps the pipeline's rate, if the codec has it.
    rate: int | None = None


FORMATS = {
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame"),
    "opus": Format("audio/ogg", "ogg", "libopus"),
    "aac": Format("audio/aac", "adts", "aac"),
    "flac": Format("audio/flac", "flac", "flac"),
    "wav": Format("audio/wav", "wav", "pcm_s16le"),
    "pcm": Format("audio/pcm", "s16le", "pcm_s16le", 24_000),
}


class _Pipe(io.BytesIO):
    """Keeps the muxer from going back to a header that has been sent."""

    def seekable(self) -> bool:
        return False


class AudioEncoder:
    """One file of mono sound. With `streams`, its bytes are given as they are made."""

    def __init__(self, form: Format, *, streams: bool) -> None:
        try:
            import av
        except ImportError:
            raise InputError("to encode speech, the server needs `stagewise[audio]`") from None
        self._av, self._form, self._streams = av, form, streams
        self._file = _Pipe() if streams else io.BytesIO()
        # A page of Ogg is a second long by default, and is sent only once it is full.
        options = {"flush_packets": "1", "page_duration": "20000"}
        self._container = av.open(self._file, "w", form.container, container_options=options)
        self._track: Any = None
        self._written = 0

    def write(self, samples: Array, rate: int) -> bytes:
        """Every call has the same `rate`."""
        if rate not in SAMPLE_RATES:
            limits = f"from {SAMPLE_RATES[0]} to {SAMPLE_RATES[-1]}"
            raise ModuleError(f"the sample rate must be {limits}, but is {rate}")
        if not np.isfinite(samples).all():
            raise ModuleError("the pipeline's audio holds NaN or an infinity")
        if self._track is None:
            known = self._av.Codec(self._form.codec, "w").audio_rates or [rate]
            encoded_rate = self._form.rate or (rate if rate in known else _USUAL_RATE)
            self._track = self._container.add_stream(self._form.codec, encoded_rate, layout="mono")
            self._container.start_encoding()
        if len(samples):
            clipped = np.clip(samples.astype(np.float32), -1, 1)[None]
            frame = self._av.AudioFrame.from_ndarray(clipped, "flt", "mono")
            frame.sample_rate, frame.pts = rate, self._written
            self._written += len(samples)
            self._container.mux(self._track.encode(frame))
        return self._take() if self._streams else b""

    def finish(self) -> bytes:
        if self._track is None:
            return self.write(np.zeros(0), _USUAL_RATE) + self.finish()
        self._container.mux(self._track.encode(None))
        self._container.close()
        return self._take()

    def _take(self) -> bytes:
        data = self._file.getvalue()
        self._file.seek(0)
        self._file.truncate()
        return data
