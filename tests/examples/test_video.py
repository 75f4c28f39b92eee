import os
import runpy
import signal
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from support.examples import CONFIGS, counters_of
from support.pages import ocr_models
from support.waiting import wait_until

import stagewise

CONFIG = CONFIGS / "video/pipeline.yaml"
DEMO = runpy.run_path(str(CONFIG.with_name("demo.py")))
make_clip, centres = DEMO["make_clip"], DEMO["centres"]
# Longer than the window, so that the decoder is still open when the first results are read.
FRAMES = 60


@pytest.fixture(scope="module", autouse=True)
def models():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCR_MODELS", str(ocr_models()))
        yield


@pytest.fixture(scope="module")
def video():
    with stagewise.Pipeline(CONFIG) as pipeline:
        yield pipeline


@pytest.fixture
def session(video):
    with video.session() as session:
        yield session


@pytest.fixture(scope="module")
def clip():
    return make_clip(range(FRAMES))


@pytest.fixture(scope="module")
def expected(video, clip):
    with video.session() as session:
        return session.infer({"video": clip})["result"]


def results_of(chunks):
    return [chunk["result"] for chunk in chunks]


def assert_follow_the_words(results, frames):
    words = {}
    for result, frame in zip(results, frames, strict=True):
        assert [each["id"] for each in result["tracks"]] == [0, 1]
        for each in result["tracks"]:
            centre = np.reshape(each["box"], (2, 2)).mean(axis=0)
            (word,) = [word for word, at in centres(frame).items() if abs(centre - at).max() < 12]
            assert words.setdefault(each["id"], word) == word
    assert set(words.values()) == {"NORTH", "SOUTH"}


def test_tracks_keep_their_ids_and_follow_the_words(expected):
    assert [result["frame"] for result in expected] == list(range(FRAMES))
    assert_follow_the_words(expected, range(FRAMES))


def test_frames_are_batched_and_the_stream_equals_infer(video, session, clip, expected):
    before = counters_of(video, "detect")
    assert results_of(session.stream({"video": clip})) == expected
    after = counters_of(video, "detect")
    assert after["calls"] - before["calls"] == FRAMES
    assert after["tasks"] - before["tasks"] < FRAMES


def test_tracks_go_on_in_the_sessions_next_clip(session):
    def ids(frames):
        last = session.infer({"video": make_clip(frames)})["result"][-1]
        return [each["id"] for each in last["tracks"]]

    assert ids([0, 1]) == [0, 1]
    # The words have jumped, so they are new tracks; and then they are back.
    assert ids([30]) == [2, 3]
    assert ids([2]) == [0, 1]


def test_killing_every_worker_changes_nothing(video, session, clip, expected):
    chunks = session.stream({"video": clip})
    results = results_of(islice(chunks, 3))
    pids = [pid for worker in video.stats()["workers"].values() for pid in worker["pids"]]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    assert results + results_of(chunks) == expected
    assert sum(worker["restarts"] for worker in video.stats()["workers"].values()) == len(pids) > 0


def test_closing_stops_the_decoding(video, session):
    def temporary_files():
        (pid,) = video.stats()["workers"][counters_of(video, "decode")["worker"]]["pids"]
        files = map(os.path.realpath, Path(f"/proc/{pid}/fd").iterdir())
        nameless = [file for file in files if file.endswith("(deleted)")]
        return sum(file.startswith(tempfile.gettempdir()) for file in nameless)

    idle = temporary_files()
    before = video.stats()["requests"]["cancelled"], counters_of(video, "detect")["calls"]
    chunks = session.stream({"video": make_clip(range(500))})
    next(chunks)
    assert temporary_files() > idle
    chunks.close()
    wait_until(lambda: temporary_files() == idle)
    # The session's next request waits for the end of that one.
    assert len(session.infer({"video": make_clip([0])})["result"]) == 1
    assert video.stats()["requests"]["cancelled"] == before[0] + 1
    assert counters_of(video, "detect")["calls"] - before[1] < 100


@pytest.mark.parametrize("data", [b"", b"no video", b"/etc/hostname"])
def test_a_file_that_is_no_video_is_rejected(session, data):
    with pytest.raises(stagewise.RejectedError, match=f"these {len(data)} bytes are not"):
        session.infer({"video": data})


def test_a_playlist_cannot_name_another_file(tmp_path, clip):
    (tmp_path / "clip.mp4").write_bytes(clip)
    decode = runpy.run_path(str(CONFIG.with_name("stages.py")))["decode"]
    with open(tmp_path / "clip.mp4", "rb") as other:
        playlist = f"ffconcat version 1.0\nfile {other.fileno()}\n".encode()
        with pytest.raises(stagewise.RejectedError):
            next(decode(np.array(playlist, object), 640))


def test_the_demo_prints_each_frame():
    command = [sys.executable, CONFIG.with_name("demo.py"), "--frames=3"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert [line.split(":")[0] for line in lines] == ["frame 0", "frame 1", "frame 2"]
    assert all("#0 [" in line and "#1 [" in line for line in lines)
