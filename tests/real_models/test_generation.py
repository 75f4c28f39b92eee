"""SmolLM2, Whisper and Piper themselves, against other programs. Run by `make test-generate`."""

import json
import os
import runpy
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from support.examples import CONFIGS, ROOT
from support.servers import Server, worker_pids
from support.waiting import wait_until

import stagewise

MODEL = ROOT / "models/smollm2-fp32"
VOICE = CONFIGS / "voice"
STORY = """
    The old lighthouse stood at the end of a long spit of sand, and every evening its keeper climbed
    the two hundred steps to light the lamp, wind the clockwork and write down the state of the sea,
    because the fishing boats of three villages depended on him to find their way home through the
    fog that came in with the autumn tides and sometimes stayed for a week or more
"""
WORDS = STORY.split()
# From one word to all of them, each with another beginning.
PROMPTS = [" ".join(WORDS[index : 1 + index * 5]) for index in range(16)]
TOKENS = 16
SPOKEN = [
    "Why is the sky blue?",
    "The night train leaves from platform four at ten past nine.",
    "Add 250 grams of flour, two eggs and a little salt.",
    "She said, hello there! Then she closed the door (quietly) and went home.",
    " ".join(WORDS) + ".",
]
say = runpy.run_path(str(VOICE / "demo.py"))["say"]


def reference(name, **arguments):
    command = [ROOT / ".venv/export/bin/python", Path(__file__).with_name("references.py"), name]
    return json.loads(subprocess.check_output(command, input=json.dumps(arguments), text=True))


def cpu_seconds(pids):
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    config = tmp_path_factory.mktemp("decoder") / "decoder.yaml"
    inputs = {name: f"inputs.{name}" for name in ("prompt", "max_tokens")}
    modules = {"model": {"generate": str(MODEL), "inputs": inputs}}
    # A window that no reply fills, or back-pressure would pass for a hang-up.
    document = {"modules": modules, "outputs": {"token": "model.token"}}
    config.write_text(json.dumps(document | {"limits": {"stream_window": 1000}}))
    with stagewise.Pipeline(config) as pipeline:
        yield pipeline


def test_greedy_tokens_are_onnxruntime_genais_among_sixteen_and_alone(decoder):
    expected = reference("tokens", folder=str(MODEL), prompts=PROMPTS, max_tokens=TOKENS)
    assert [len(each) for each in expected] == [TOKENS] * 16
    requests = [{"prompt": prompt, "max_tokens": TOKENS} for prompt in PROMPTS]
    tickets = [decoder.run(request) for request in requests]
    assert [np.ravel(decoder.get_output(each)["token"]).tolist() for each in tickets] == expected
    for request, tokens in list(zip(requests, expected, strict=True))[::3]:
        assert np.ravel(decoder.infer(request)["token"]).tolist() == tokens


def test_hanging_up_frees_the_cores(decoder):
    pids = worker_pids(decoder)
    chunks = decoder.stream({"prompt": "1, 2, 3, 4, 5,", "max_tokens": 500})
    next(chunks)
    start = cpu_seconds(pids)
    for _ in range(10):
        next(chunks)
    step = (cpu_seconds(pids) - start) / 10
    chunks.close()
    wait_until(lambda: decoder.stats()["requests"]["cancelled"])
    readings = [cpu_seconds(pids)]

    def is_idle():
        time.sleep(0.2)
        readings.append(cpu_seconds(pids))
        return readings[-1] - readings[-2] < step / 10

    wait_until(is_idle)
    # One step, and room for a step's cost to vary. The rest of the reply would be 490.
    assert readings[-1] - readings[0] < 3 * step


def test_the_chat_example_answers_the_stock_client():
    with Server(CONFIGS / "chat/pipeline.yaml", "--rest-port", "0") as server:
        client = openai.OpenAI(base_url=f"{server.rest_url}/v1", api_key="none")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content


def test_whispers_text_is_that_of_transformers(tmp_path):
    clips = say(*SPOKEN)
    read_samples = runpy.run_path(str(VOICE / "hearing.py"))["read_samples"]
    paths = [str(tmp_path / f"{number}.npy") for number in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        np.save(path, read_samples(clip))
    with ThreadPoolExecutor() as pool:
        expected = pool.submit(reference, "transcripts", clips=paths)
        with stagewise.Pipeline(VOICE / "whisper.yaml", mode="serial") as whisper:
            texts = [each["text"].item() for each in whisper.map({"audio": c} for c in clips)]
    assert texts == expected.result()
    assert texts[0] == SPOKEN[0]


@pytest.fixture(scope="module")
def voice():
    with stagewise.Pipeline(VOICE / "pipeline.yaml") as pipeline:
        yield pipeline


def test_killing_every_worker_in_mid_reply_changes_no_word_nor_the_history(voice):
    clips = say("Why is the sky blue?", "Say that again.")
    first, second = (
        {"audio": clip, "max_tokens": n} for clip, n in zip(clips, (48, 12), strict=True)
    )
    with voice.session() as session:
        expected = [session.infer(request)["sentence"] for request in (first, second)]
    with voice.session() as without_history:
        assert without_history.infer(second)["sentence"] != expected[1]

    sentences, sounds, pids = [], 0, worker_pids(voice)
    with voice.session() as session:
        for chunk in session.stream(first):
            sentences += [chunk["sentence"]] if "sentence" in chunk else []
            if "sentence" in chunk and len(sentences) == 1:
                for pid in pids:
                    os.kill(pid, signal.SIGKILL)
            sounds += "audio" in chunk
        assert [sentences, session.infer(second)["sentence"]] == expected
    assert sounds >= len(sentences) > 1
    wait_until(lambda: sum(w["restarts"] for w in voice.stats()["workers"].values()) == len(pids))
