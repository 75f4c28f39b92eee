"""Asks the voice assistant questions aloud, in one session, and saves its spoken answers."""

import argparse
import io
import time
import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import stagewise

FOLDER = Path(__file__).parent
QUESTION = "Why is the sky blue?"


def wav_of(pieces: list[NDArray[Any]], rate: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        for samples in pieces:
            writer.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    return file.getvalue()


def say(*texts: str) -> list[bytes]:
    """A WAV file of each text, the same every time."""
    with stagewise.Pipeline(FOLDER / "piper.yaml", mode="serial") as piper:
        spoken = [piper.infer({"text": text, "variation": 0}) for text in texts]
    return [wav_of(each["audio"], int(each["sample_rate"][0])) for each in spoken]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = f"sound files (default: Piper asks {QUESTION!r})"
    parser.add_argument("questions", nargs="*", type=Path, help=default)
    parser.add_argument("--output", type=Path, default=Path("answer.wav"))
    arguments = parser.parse_args()
    questions = [path.read_bytes() for path in arguments.questions] or say(QUESTION)

    sound, rate = [], 16_000
    with stagewise.Pipeline(FOLDER / "pipeline.yaml") as pipeline, pipeline.session() as session:
        for question in questions:
            start = time.perf_counter()
            for chunk in session.stream({"audio": question}):
                now = f"{time.perf_counter() - start:5.1f} s"
                for name in ("question", "sentence"):
                    if name in chunk:
                        print(f"{now}  {name}: {chunk[name].item().strip()}", flush=True)
                if "audio" in chunk:
                    sound.append(chunk["audio"])
                    rate = int(chunk["sample_rate"])
                    print(f"{now}  sound: {len(chunk['audio']) / rate:.1f} s", flush=True)
    arguments.output.write_bytes(wav_of(sound, rate))
    print(f"The answer is in {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except (OSError, stagewise.StagewiseError) as error:
        raise SystemExit(f"error: {error}") from None
