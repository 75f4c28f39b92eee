"""The well-known APIs, called by the stock clients on their default settings."""

import io
import sys
import wave

import av
import cohere
import httpx
import numpy as np
import openai
import pytest
from support.servers import Server, write_pipeline
from support.waiting import wait_until

from stagewise import InputError
from stagewise.server.rest.apis.audio import FORMATS, AudioEncoder

STAGES = """
import itertools, json, time
from pathlib import Path
import numpy as np
import stagewise

def embed(sentences):
    rows = [[len(each), np.nan if each == "nan" else 0.1] for each in sentences if each != "drop"]
    return np.array(rows), np.array([len(each.split()) for each in sentences])

def score(query, documents):
    return np.array([each.count(query.item()) for each in documents], np.float32), len(documents)

def words(text, folder):
    for word in text.split():
        if word == "fail":
            raise ValueError("the model broke")
        if word == "reject":
            raise stagewise.RejectedError("not that word")
        if word == "wait":
            while not Path(folder, "go").exists():
                time.sleep(0.005)
        if word == "forever":
            try:
                yield from itertools.repeat("again")
            finally:
                Path(folder, "closed").touch()
        yield word

def chat(messages, folder, max_tokens=99):
    count = 0
    for word in itertools.islice(words(messages[-1]["content"], folder), int(max_tokens)):
        count += 1
        yield {"text": word + " ", "token": count}
    reason = "length" if count == max_tokens else "stop"
    yield {"reason": reason, "read": len(messages), "written": count, "sources": [{"page": 7}]}

def complete(prompt, stop=None):
    return prompt.item().upper() + (json.dumps(stop) if stop else "")

def listen(audio, folder, language="", temperature=0):
    for word in words(audio.item().decode(), folder):
        yield {"text": word + " "}
    yield {"heard": {"language": np.asarray(language).item(), "temperature": temperature}}

def speak(text, folder, voice):
    pitch = {"low": 220, "high": 880}[voice.item()]
    for _ in words(text.item(), folder):
        yield (np.sin(np.arange(11025) * 2 * np.pi * pitch / 22050) / 2).astype(np.float32), 22050

def late(text):
    for _ in range(int(text.item())):
        yield {"audio": np.zeros(2400, np.float32)}
    yield {"rate": 24000}

def beep(text):
    if text == "stereo":
        return np.zeros((2, 4), np.float32), 8000
    return np.array([0, 0.5, 2, -2], np.float32), 8000
"""
PIPELINES = {
    "embed": """
        api: {embeddings: {text: sentences}}
        modules:
          m: {python: stages.py:embed, inputs: {sentences: inputs.sentences}, outputs: [v, n]}
        outputs: {embedding: m.v, prompt_tokens: m.n}
    """,
    "rank": """
        api: [rerank]
        modules:
          m:
            python: stages.py:score
            inputs: {query: inputs.query, documents: inputs.documents}
            outputs: [score, seen]
        outputs: {score: m.score, seen: m.seen}
    """,
    "chat": """
        api: [chat]
        inputs: {messages: {dtype: json}, max_tokens: {dtype: int64, shape: [], optional: true}}
        modules:
          m:
            python: stages.py:chat
            args: {folder: "${FOLDER}"}
            inputs: {messages: inputs.messages, max_tokens: inputs.max_tokens}
            outputs:
              {text: {}, token: {}, reason: {final: true}, read: {final: true},
               written: {final: true}, sources: {dtype: json, final: true}}
        outputs:
          {text: m.text, token: m.token, finish_reason: m.reason, prompt_tokens: m.read,
           completion_tokens: m.written, sources: m.sources}
    """,
    "complete": """
        api: [completions]
        mode: serial
        inputs: {prompt: {dtype: string, shape: []}, stop: {dtype: json, optional: true}}
        modules:
          m:
            python: stages.py:complete
            inputs: {prompt: inputs.prompt, stop: inputs.stop}
            outputs: [text]
        outputs: {text: m.text}
    """,
    "listen": """
        api: [transcriptions]
        inputs:
          audio: {dtype: bytes, shape: []}
          language: {dtype: string, shape: [], optional: true}
          temperature: {dtype: float32, shape: [], optional: true}
        modules:
          m:
            python: stages.py:listen
            args: {folder: "${FOLDER}"}
            inputs:
              {audio: inputs.audio, language: inputs.language, temperature: inputs.temperature}
            outputs: {text: {}, heard: {dtype: json, final: true}}
        outputs: {text: m.text, heard: m.heard}
    """,
    "speak": """
        api: [speech]
        modules:
          m:
            python: stages.py:speak
            args: {folder: "${FOLDER}"}
            inputs: {text: inputs.text, voice: inputs.voice}
            outputs: [audio, rate]
        outputs: {audio: m.audio, sample_rate: m.rate}
    """,
    "beep": """
        api: [speech]
        mode: serial
        modules:
          m: {python: stages.py:beep, inputs: {text: inputs.text}, outputs: [audio, rate]}
        outputs: {audio: m.audio, sample_rate: m.rate}
    """,
    "late": """
        api: [speech]
        mode: serial
        modules:
          m:
            python: stages.py:late
            inputs: {text: inputs.text}
            outputs: {audio: {}, rate: {final: true}}
        outputs: {audio: m.audio, sample_rate: m.rate}
        limits: {max_memory_mb: 2}
    """,
    "plain": """
        mode: serial
        modules:
          m: {python: stages.py:beep, inputs: {text: inputs.text}, outputs: [audio, rate]}
        outputs: {audio: m.audio}
    """,
}
TOKEN = "a-token-for-these-tests"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("apis")


@pytest.fixture(scope="module")
def url(folder):
    (folder / "stages.py").write_text(STAGES)
    paths = [write_pipeline(folder, name, text) for name, text in PIPELINES.items()]
    env = {"FOLDER": folder, "STAGEWISE_TOKEN": TOKEN}
    with Server(*paths, "--rest-port", "0", env=env) as server:
        yield server.rest_url
        assert "Exception in ASGI application" not in server.log


@pytest.fixture
def client(url, folder):
    for mark in ("go", "closed"):
        (folder / mark).unlink(missing_ok=True)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN) as client:
        yield client


def say(client, text, **fields):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="chat", messages=messages, **fields)


def speech(client, text, **fields):
    create = client.audio.speech.with_streaming_response.create
    return create(model="speak", input=text, **{"voice": "low", **fields})


def test_models_are_the_pipelines_that_offer_an_api(client):
    assert {model.id for model in client.models.list()} == PIPELINES.keys() - {"plain"}
    assert client.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError, match="nothing"):
        client.models.retrieve("nothing")
    with pytest.raises(openai.NotFoundError, match=r"'chat' is not offered.*: embed"):
        client.embeddings.create(model="chat", input="a")


def test_the_key_is_the_servers_token(client, url):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2("wrong", base_url=url).rerank(model="rank", query="a", documents=["a"])


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}, {"user": "someone"}])
def test_embeddings(client, fields):
    reply = client.embeddings.create(model="embed", input=["a cat", "é"], **fields)
    assert [each.index for each in reply.data] == [0, 1]
    vectors = [each.embedding for each in reply.data]
    np.testing.assert_allclose(vectors, [[5, 0.1], [1, 0.1]], rtol=1e-7)
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embed", 3, 3)
    assert len(client.embeddings.create(model="embed", input="one text", **fields).data) == 1


@pytest.mark.parametrize(("text", "told"), [("drop", "1 rows for 2"), ("nan", "NaN")])
def test_embeddings_that_cannot_be_right_are_an_error(client, text, told):
    with pytest.raises(openai.InternalServerError, match=told):
        client.embeddings.create(model="embed", input=["a", text])


def test_rerank(url):
    documents = ["a", "a a a", "b", "a a", "a!"]
    second = cohere.ClientV2(TOKEN, base_url=url)
    reply = second.rerank(model="rank", query="a", documents=documents, top_n=4)
    ranking = [(each.index, each.relevance_score) for each in reply.results]
    assert (ranking, reply.seen) == ([(1, 3), (3, 2), (0, 1), (4, 1)], 5)

    first, objects = cohere.Client(TOKEN, base_url=url), ["b", {"text": "a", "title": "b b"}]
    results = first.rerank(query="a", documents=objects, return_documents=True).results
    assert [each.document.text for each in results] == ["a", "b"]
    assert results[0].document.title == "b b"
    results = first.rerank(query="b", documents=objects, rank_fields=["title", "text"]).results
    assert [(each.relevance_score, each.document) for each in results] == [(2, None), (1, None)]
    with pytest.raises(cohere.BadRequestError, match="documents"):
        second.rerank(model="rank", query="a", documents=objects)
    with pytest.raises(cohere.BadRequestError, match="document 0 has no text 'text'"):
        first.rerank(query="a", documents=[{"title": "a"}])


def test_chat(client):
    reply = say(client, "one two three", max_completion_tokens=2, temperature=0.5, n=1, tools=[])
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "one two ")
    assert (choice.finish_reason, reply.sources, reply.token) == ("length", [{"page": 7}], [1, 2])
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 3)


def test_chat_streams_as_it_goes_and_ends_with_the_other_outputs(client, folder):
    stream = say(client, "one wait", stream=True, stream_options={"include_usage": True})
    first = next(stream).choices[0].delta
    assert (first.role, first.content) == ("assistant", "one ")
    (folder / "go").touch()
    second, end, last = stream
    assert (second.choices[0].delta.content, end.choices[0].finish_reason) == ("wait ", "stop")
    assert (last.choices, last.usage.total_tokens) == ([], 3)
    assert (last.sources, last.token) == ([{"page": 7}], [1, 2])


@pytest.mark.parametrize(("text", "answer"), [("one two", "one two "), ("", "")])
def test_the_clients_own_helper_joins_a_stream(client, text, answer):
    messages = [{"role": "user", "content": text}]
    with client.chat.completions.stream(model="chat", messages=messages) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", answer)


def test_an_error_before_the_first_chunk_has_its_status(client):
    with pytest.raises(openai.BadRequestError, match="not that word"):
        say(client, "reject", stream=True)
    with pytest.raises(openai.BadRequestError, match="not that word"), speech(client, "reject"):
        pass
    with pytest.raises(openai.InternalServerError, match="the model broke") as caught:
        say(client, "fail", stream=True)
    assert caught.value.request.headers["x-stainless-retry-count"] == "0"


def test_an_error_after_the_first_chunk_is_raised_by_the_client(client):
    transcribe = client.audio.transcriptions.create
    for stream in (
        say(client, "one fail", stream=True),
        transcribe(model="listen", file=b"one fail", stream=True),
    ):
        assert "one " in next(stream).to_json()
        with pytest.raises(openai.APIError, match="the model broke"):
            next(stream)
    with speech(client, "one fail") as reply, pytest.raises(Exception, match="incomplete chunked"):
        reply.read()


def test_a_hang_up_closes_the_generator(client, folder):
    with say(client, "forever", stream=True, max_tokens=10**12) as stream:
        next(stream)
    wait_until((folder / "closed").exists)
    (folder / "closed").unlink()
    with speech(client, "forever") as reply:
        next(reply.iter_bytes())
    wait_until((folder / "closed").exists)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_of_a_pipeline_with_no_stream(client):
    reply = client.completions.create(model="complete", prompt=["hi"], stop=["x"], max_tokens=5)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ('HI["x"]', "stop")
    assert reply.usage is None
    stream = client.completions.create(model="complete", prompt="hi", stream=True)
    choices = [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in stream]
    assert choices == [("HI", None), ("", "stop")]


def test_transcriptions(client):
    def transcribe(**fields):
        return client.audio.transcriptions.create(model="listen", file=b"one two", **fields)

    reply = transcribe(language="12", temperature=0.5, prompt="ignored")
    assert (reply.text, reply.heard) == ("one two ", {"language": "12", "temperature": 0.5})
    assert transcribe(response_format="text") == "one two "
    *deltas, done = transcribe(stream=True)
    assert [each.delta for each in deltas] == ["one ", "two "]
    assert (done.type, done.text, done.heard["language"]) == (
        "transcript.text.done",
        "one two ",
        "",
    )
    for name, value in ("response_format", "srt"), ("timestamp_granularities", ["word"]):
        with pytest.raises(openai.BadRequestError, match=name):
            transcribe(**{name: value})


@pytest.mark.parametrize("form", [None, "opus", "aac", "flac", "wav", "pcm"])
def test_speech_has_the_pitch_and_the_length_in_each_format(client, form):
    fields = {"response_format": form} if form else {}
    data = client.audio.speech.create(model="speak", input="a b", voice="high", **fields).content
    if form == "pcm":
        samples, rate = np.frombuffer(data, "<i2"), 24000
    else:
        with av.open(io.BytesIO(data)) as file:
            assert file.format.name == {None: "mp3", "opus": "ogg"}.get(form, form)
            frames = list(file.decode(audio=0))
        samples, rate = np.hstack([each.to_ndarray()[0] for each in frames]), frames[0].sample_rate
    assert len(samples) / rate == pytest.approx(1.04, abs=0.05)
    assert np.abs(np.fft.rfft(samples, rate)).argmax() == 880


def test_speech_streams_as_it_goes(client, folder):
    with speech(client, "one wait", response_format="pcm") as reply:
        pieces = reply.iter_bytes()
        first = next(pieces)
        (folder / "go").touch()
        assert len(first + b"".join(pieces)) == 2 * 24000


def test_whole_speech_has_a_true_header_and_is_clipped(client):
    reply = client.audio.speech.create(model="beep", input="a", voice="x", response_format="wav")
    with wave.open(io.BytesIO(reply.content)) as file:
        assert (file.getframerate(), file.getnframes()) == (8000, 4)
        assert np.frombuffer(file.readframes(4), "<i2").tolist() == [0, 16384, 32767, -32768]


def test_an_untyped_output_that_does_not_fit_its_role_is_an_error(client):
    with pytest.raises(openai.InternalServerError, match=r"'audio' must be .* float32 \[2, 4\]"):
        client.audio.speech.create(model="beep", input="stereo", voice="x")


def test_sound_waits_for_its_rate_within_the_memory_limit(client):
    fields = {"model": "late", "voice": "x", "response_format": "pcm"}
    assert client.audio.speech.create(input="3", **fields).content == bytes(2 * 3 * 2400)
    with pytest.raises(openai.APIStatusError, match=r"hold back.*max_memory_mb of 2"):
        client.audio.speech.create(input="1000", **fields)


def test_without_its_extra_speech_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"stagewise\[audio\]"):
        AudioEncoder(FORMATS["mp3"], streams=False)


CHAT = "/v1/chat/completions", {"model": "chat", "messages": [{"role": "user", "content": "a"}]}
EMBED = "/v1/embeddings", {"model": "embed", "input": "a"}
COMPLETE = "/v1/completions", {"model": "complete", "prompt": "a"}
SPEAK = "/v1/audio/speech", {"model": "speak", "input": "a", "voice": "low"}
RANK = "/v2/rerank", {"model": "rank", "query": "a", "documents": ["a"]}


@pytest.mark.parametrize(
    ("call", "name", "value"),
    [
        (CHAT, "n", 2),
        (CHAT, "tools", [{"type": "function"}]),
        (CHAT, "response_format", {"type": "json_object"}),
        (CHAT, "logprobs", True),
        (CHAT, "stop", ["."]),
        (COMPLETE, "logit_bias", {"1": -100}),
        (CHAT, "messages", []),
        (CHAT, "messages", "a"),
        (CHAT, "max_tokens", "many"),
        (CHAT, "model", None),
        (CHAT, "stream", "yes"),
        (EMBED, "dimensions", 1),
        (EMBED, "input", [[1, 2]]),
        (EMBED, "input", []),
        (EMBED, "encoding_format", "int8"),
        (COMPLETE, "prompt", ["a", "b"]),
        (COMPLETE, "echo", True),
        (COMPLETE, "logprobs", 0),
        (SPEAK, "response_format", "midi"),
        (SPEAK, "speed", 2),
        (SPEAK, "stream_format", "sse"),
        (SPEAK, "voice", None),
        (RANK, "top_n", 0),
        (RANK, "documents", []),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(url, call, name, value):
    path, body = call
    headers = {"Authorization": f"Bearer {TOKEN}"}
    reply = httpx.post(url + path, json=body | {name: value}, headers=headers)
    assert reply.status_code == 400
    assert name in reply.json().get("error", reply.json())["message"]
