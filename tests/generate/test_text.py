"""A reply's text, its end, and the choice of its tokens."""

import json
import random

import numpy as np
import pytest
from support.decoders import Reference, byte_tokenizer, text_of, tokens_of, write_export

import stagewise
from stagewise.executor.backends.generate.export import read_export
from stagewise.executor.backends.generate.sampling import Settings, choose
from stagewise.executor.backends.generate.text import Detokenizer, Tokenizer

PARTS = ["a", "b", "ab", " ", "é", "日本語", "🙂", "👩‍👩‍👧", "नमस्ते", "שלום", "\n", "\ufffd"]
HELLO = {"prompt": "Hello", "max_tokens": 30}


@pytest.mark.parametrize("fallback", [False, True])
def test_pieces_join_to_the_text_before_the_first_stop_string(tmp_path, fallback):
    folder = write_export(tmp_path, tokenizer=byte_tokenizer(fallback=fallback))
    tokenizer, rng = Tokenizer(read_export(str(folder))), random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(PARTS, k=rng.randint(1, 12)))
        stops = ["".join(rng.choices(PARTS[:-1], k=rng.randint(1, 2))) for _ in range(2)]
        tokens = list(text.encode())
        tokens.insert(rng.randrange(len(tokens)), 256)  # A special token, which has no text.
        detokenizer, joined = Detokenizer(tokenizer.decode, stops, [97]), ""
        for count, token in enumerate(tokens, 1):
            joined += detokenizer.add([token], is_last=count == len(tokens))
            if detokenizer.has_stopped:
                break
        found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert joined == (text[: min(found)[1]] if found else text)
        assert detokenizer.has_stopped == bool(found)


def test_a_reply_is_the_decoding_of_its_tokens_up_to_a_stop_string(start):
    pipeline = start()
    whole = pipeline.infer(HELLO | {"max_tokens": 200, "temperature": 2, "seed": 0})
    text = bytes(token for token in tokens_of(whole) if token < 256).decode(errors="replace")
    assert text_of(whole) == text
    assert [whole[key] for key in ("finish_reason", "prompt_tokens")] == ["length", 5]
    assert whole["completion_tokens"] == len(whole["text"]) == 200
    stop = next(text[at : at + 3] for at in range(50, 200) if text[at : at + 3].isascii())
    for stops in (stop, ["", "never", stop]):
        cut = pipeline.infer(
            HELLO | {"max_tokens": 200, "temperature": 2, "seed": 0, "stop": stops}
        )
        assert (text_of(cut), cut["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_every_listed_end_token_ends_a_reply_and_has_no_text(start):
    reference, prompts, replies, seen = Reference("merged"), [], [], set()
    for prompt in ([n] * n for n in range(1, 60)):
        reply = reference(prompt, 2)
        if len(prompts) < 4 and len(set(reply) - seen) == 2 and max(reply) < 256:
            prompts.append(prompt)
            replies.append(reply)
            seen.update(reply)
    ends = [reply[-1] for reply in replies]
    spelling = list(byte_tokenizer()["model"]["vocab"])[ends[3]]
    files = {
        "config": {"eos_token_id": ends[0]},
        "generation_config": {"eos_token_id": ends[1:3]},
        "tokenizer_config": {"eos_token": {"content": spelling}},
    }
    pipeline = start("merged", files=files, inputs={"input_ids": "inputs.input_ids"})
    for prompt, reply in zip(prompts, replies, strict=True):
        result = pipeline.infer({"input_ids": prompt})
        assert (tokens_of(result), result["finish_reason"]) == (reply, "stop")
        assert text_of(result) == bytes(reply[:-1]).decode(errors="replace")


def test_suppressed_tokens_are_never_chosen(start):
    config = {"suppress_tokens": list(range(3, 259)), "begin_suppress_tokens": [0, 1]}
    pipeline = start(files={"generation_config": config})
    tokens = tokens_of(pipeline.infer(HELLO | {"temperature": 1e6, "seed": 1}))
    assert (tokens[0], set(tokens)) == (2, {0, 1, 2})


def test_messages_and_tools_go_through_the_template(start):
    pipeline, tools = start("merged", args={"max_tokens": 6}), [{"name": "é<"}]
    parts = [{"type": "text", "text": "{{ 1 }}"}, {"type": "text", "text": "🙂"}]
    result = pipeline.infer({"messages": [{"role": "user", "content": parts}], "tools": tools})
    listed = json.dumps(tools, ensure_ascii=False).encode()
    prompt = [256, *listed, 258, *"user:{{ 1 }}\n🙂".encode(), 258, *b"assistant:"]
    assert result["prompt_tokens"] == len(prompt)
    assert tokens_of(result) == Reference("merged")(prompt, 6)


def test_a_developer_is_the_system_to_a_template_that_knows_none(start):
    pipeline = start("merged", args={"max_tokens": 1})
    result = pipeline.infer({"messages": [{"role": "developer", "content": "Hi"}]})
    assert result["prompt_tokens"] == len([256, 258, *b"system:Hi", 258, *b"assistant:"])


def test_a_template_runs_in_the_sandbox(start):
    settings = {"chat_template": "{{ messages.__class__.__mro__ }}"}
    pipeline = start("merged", files={"tokenizer_config": settings})
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    with pytest.raises(stagewise.InputError, match="unsafe"):
        pipeline.infer(chat)
    with pytest.raises(stagewise.InputError, match="no place for `tools`"):
        pipeline.infer(chat | {"tools": [{}]})


def test_a_seed_gives_the_same_tokens_beside_any_settings(start, steps):
    pipeline, seeded = start(), HELLO | {"temperature": 1, "top_p": 0.9, "seed": -7}
    alone, greedy = tokens_of(pipeline.infer(seeded)), tokens_of(pipeline.infer(HELLO))
    extremes = [{"temperature": 1e-45}, {"top_p": 0}, {"top_k": 1}, {"temperature": 3e38}]
    extremes += [{"top_k": 2**62}, {"seed": 2**63 - 1}, {}]
    results = steps.together(pipeline, [seeded | each for each in extremes])
    *others, among = map(tokens_of, results)
    assert among == alone != greedy
    assert others[:3] == [greedy] * 3
    assert others[4] == alone != others[5]


def test_wrong_requests_are_refused_and_the_others_go_on(start):
    pipeline, chat = start(), {"prompt": None}
    expected = tokens_of(pipeline.infer(HELLO))
    stream = pipeline.stream(HELLO)
    for wrong, reason in [
        ({"temperature": float("nan")}, "`temperature`"),
        ({"temperature": float("inf")}, "`temperature`"),
        ({"temperature": -1}, "`temperature`"),
        ({"top_p": 1.5}, "`top_p`"),
        ({"top_k": -2}, "`top_k`"),
        ({"max_tokens": 0}, "`max_tokens`"),
        ({"stop": [1]}, "`stop"),
        ({"stop": ["x"] * 65}, "`stop`"),
        ({"prompt": ""}, "empty"),
        ({"input_ids": [1]}, "not prompt and input_ids"),
        ({"tools": [{}]}, "go with `messages`"),
        (chat, "not none"),
        (chat | {"input_ids": [1, 259]}, "token 259"),
        (chat | {"input_ids": [-1]}, "token -1"),
        (chat | {"messages": []}, "at least one"),
        (chat | {"messages": [{"role": "user", "content": ""}], "tools": "x"}, "`tools` must be"),
        (chat | {"messages": ["Hi"]}, "`role`"),
        (chat | {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        (chat | {"messages": [{"role": "robot", "content": ""}]}, "no robots"),
        (chat | {"messages": [{"role": "usr", "content": ""}]}, "role 'usr' is none of"),
    ]:
        request = {key: value for key, value in (HELLO | wrong).items() if value is not None}
        with pytest.raises(stagewise.InputError, match=reason):
            pipeline.infer(request)
    assert [int(chunk["token"]) for chunk in stream if "token" in chunk] == expected


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 3}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_sampled_in_their_shares(settings, shares):
    logits, settings = np.log([0.1, 0.4, 0.2, 0.3], dtype=np.float32), Settings(**settings, seed=0)
    counts = np.bincount([choose(logits, settings, at) for at in range(1000)], minlength=4)
    np.testing.assert_allclose(counts / 1000, shares, atol=0.04)
    assert list(counts == 0) == [share == 0 for share in shares]


def test_under_for_each_the_replies_follow_each_other(bench):
    module = {"generate": str(write_export(bench.folder / "model")), "args": {"max_tokens": 3}}
    module |= {"inputs": {"prompt": "inputs.x"}, "for_each": ["prompt"], "outputs": ["token"]}
    pipeline = bench.start({"llm": module}, {"token": "llm.token"}, mode="serial")
    reference = Reference("grouped")
    expected = reference(b"one", 3) + reference(b"two", 3)
    assert tokens_of(pipeline.infer({"x": ["one", "two"]})) == expected
