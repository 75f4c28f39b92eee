"""Generation in worker processes, through their deaths, and behind OpenAI's APIs."""

import os
import signal

import openai
import pytest
from support.decoders import Reference, llm, text_of, tokens_of, write_export
from support.servers import Server


@pytest.mark.local_only
def test_replies_go_on_from_their_last_tokens_after_deaths(start):
    pipeline = start(mode="parallel", limits={"stream_window": 2})
    greedy = {"prompt": "Hello", "max_tokens": 40}
    requests = [greedy, greedy | {"temperature": 1, "seed": 3}, greedy | {"temperature": 5}]
    expected = [pipeline.infer(request) for request in requests[:2]]
    assert tokens_of(expected[0]) == Reference("grouped")(b"Hello", 40)
    # This stop string begins before the first death, and ends after the second.
    whole = text_of(expected[0])
    requests.append(greedy | {"stop": (stop := whole[4:-6])})
    streams = [pipeline.stream(request) for request in requests]
    chunks = [[] for _ in streams]
    for _ in range(2):
        for read, stream in zip(chunks, streams, strict=True):
            read += [next(stream) for _ in range(9)]
        (pid,) = pipeline.stats()["workers"]["llm"]["pids"]
        os.kill(pid, signal.SIGKILL)
    results = []
    for read, stream in zip(chunks, streams, strict=True):
        read += stream
        results.append({key: [each[key] for each in read if key in each] for key in expected[0]})
    assert pipeline.stats()["workers"]["llm"]["restarts"] == 2
    assert list(map(tokens_of, results[:2])) == list(map(tokens_of, expected))
    stopped = results.pop()
    assert (text_of(stopped), stopped["finish_reason"]) == (whole.partition(stop)[0], ["stop"])
    for result in results:
        data = bytes(token for token in tokens_of(result) if token < 256)
        assert text_of(result) == data.decode(errors="replace")
        assert result["completion_tokens"] == [len(result["token"])] == [40]


@pytest.mark.local_only
@pytest.mark.filterwarnings("ignore:deprecated")
def test_openais_client_gets_chat_and_completions(bench):
    keys = llm(write_export(bench.folder / "model"))
    path = bench.write(**keys, api=["chat", "completions"], mode="serial")
    reference = Reference("grouped")

    def text(prompt):
        return bytes(each for each in reference(prompt, 12) if each < 256).decode(errors="replace")

    with (
        Server(path, "--rest-port", 0) as server,
        openai.OpenAI(base_url=f"{server.rest_url}/v1", api_key="none") as client,
    ):
        common = {"model": bench.folder.name, "max_tokens": 12}
        reply = client.completions.create(prompt="Hello", **common)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text(b"Hello"), "length")
        assert reply.usage.total_tokens == 17
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stop": ["never"], **common}
        chunks = client.chat.completions.create(stream=True, **chat)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert streamed == text([256, 258, *b"user:Hi", 258, *b"assistant:"])
        with pytest.raises(openai.BadRequestError, match="`top_p`"):
            client.chat.completions.create(top_p=2, **chat)
