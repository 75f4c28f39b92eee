"""The chat and voice examples. tests/real_models has them with a real chat model."""

import runpy

import numpy as np
import openai
import pytest
import yaml
from support.decoders import VOCABULARY, write_export
from support.examples import CONFIGS
from support.servers import Server

import stagewise

VOICE = CONFIGS / "voice"
conversation, hearing, demo = (
    runpy.run_path(str(VOICE / f"{name}.py")) for name in ("conversation", "hearing", "demo")
)
QUESTION = "Why is the sky blue?"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    configs = [VOICE / f"{name}.yaml" for name in ("whisper", "piper", "pipeline")]
    flags = ["--mode", "serial", "--rest-port", "0"]
    # Its random words must be ones that can be spoken.
    config = {"suppress_tokens": sorted({*range(VOCABULARY)} - {*b"abcdefghijklmnop"})}
    folder = write_export(tmp_path_factory.mktemp("model"), "merged", generation_config=config)
    env = {"CHAT_MODEL": folder}
    with Server(*configs, CONFIGS / "chat/pipeline.yaml", *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.rest_url}/v1", api_key="none")


def speak(client, text, **fields):
    fields |= {"model": "piper", "voice": "any", "input": text, "extra_body": {"variation": 0}}
    return client.audio.speech.create(**fields).content


def test_whisper_hears_what_piper_says(client):
    clip = speak(client, QUESTION)
    assert client.audio.transcriptions.create(model="whisper", file=clip).text == QUESTION


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_chat_and_completions_pass_their_fields_to_the_model(client):
    fields = {"model": "chat", "prompt": "Hello", "max_tokens": 6}
    text = client.completions.create(**fields).choices[0].text
    assert len(text) == 6
    stopped = client.completions.create(**fields, stop=text[-2:]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text.partition(text[-2:])[0], "stop")
    messages = [{"role": "user", "content": "Hello"}]
    reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=3)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


def test_the_assistant_speaks_a_reply_that_follows_from_the_history(server, client):
    request = {"audio": speak(client, QUESTION, response_format="wav"), "max_tokens": 6}
    system = yaml.safe_load((VOICE / "turn.yaml").read_text())["modules"]["prompt"]["args"]
    messages = [{"role": "system", "content": system["system"]}]
    with server.client().pipeline("voice").session() as session:
        for _ in range(2):
            messages.append({"role": "user", "content": QUESTION})
            reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=6)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            turn = session.infer(request)
            assert "".join(map(str, turn["sentence"])) == messages[-1]["content"]
            assert np.abs(np.concatenate(turn["audio"])).max() > 0.01
    assert messages[2] != messages[4]


def test_speed_shortens_the_sound(client):
    usual, fast = (len(speak(client, "Hello.", speed=n, response_format="pcm")) for n in (1, 2))
    assert 0.4 * usual < fast < 0.8 * usual


def test_a_text_with_nothing_to_say_gives_no_sound(client):
    assert speak(client, " \0 ", response_format="pcm") == b""


def test_what_cannot_be_spoken_or_heard_gets_a_400_with_the_cause(client):
    with pytest.raises(openai.BadRequestError, match="longer than 4096"):
        speak(client, "a" * 4097)
    with pytest.raises(openai.BadRequestError, match="speed must be"):
        speak(client, "a", speed=0)
    long = demo["wav_of"]([np.zeros(31 * 8000)], 8000)
    for cause, fields in [
        ("longer than 30 s", {"file": long}),
        ("no language 'xx'", {"file": long, "language": "xx"}),
        ("hold no sound", {"file": b"no sound"}),
        ("hold no sound", {"file": demo["wav_of"]([], 8000)}),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            client.audio.transcriptions.create(model="whisper", **fields)


def test_a_playlist_cannot_name_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clip.wav").write_bytes(clip := demo["wav_of"]([np.zeros(8000)], 8000))
    assert len(hearing["read_samples"](clip)) == 16_000
    with pytest.raises(stagewise.RejectedError):
        hearing["read_samples"](b"ffconcat version 1.0\nfile clip.wav\n")


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_sentences_are_the_same_however_the_text_arrives(size):
    pieces = [
        "Dr. J. Smith paid 3.50 for ",
        'a cup of "tea." ',
        "Steps:\n",
        "\n1. Boil it, e.g. in a pan! ",
        "on " * 40,
        "é" * 250,
    ]
    text = "".join(pieces)
    stream = (np.array(text[start : start + size], object) for start in range(0, len(text), size))
    assert list(conversation["sentences"](stream)) == pieces


def test_the_oldest_turns_are_forgotten_whole():
    history = []
    for word in ("one", "two", "three"):
        messages = conversation["prompt"](np.array(word), history, "Be brief.")
        history = conversation["remember"](messages, [np.array(word), np.array("!")], 180)
    assert [each["content"] for each in history] == ["two", "two!", "three", "three!"]
