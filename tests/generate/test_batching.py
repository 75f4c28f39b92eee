"""Continuous batching changes no token, and its cache is reused, bounded and counted."""

import random

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.decoders import CONTEXT, TOKEN_BYTES, Reference, build_decoder, tokens_of
from support.waiting import wait_until

import stagewise
from stagewise.executor.backends.generate.batcher import Batcher
from stagewise.executor.backends.generate.caches import GrowingCache, InPlaceCache
from stagewise.executor.backends.generate.slots import Slots


def prompt(length, seed=0):
    return list(random.Random(f"{length} {seed}").randbytes(length))


def ask(ids, count, **more):
    return {"input_ids": ids, "max_tokens": count, **more}


@pytest.mark.parametrize(
    ("style", "cache", "batches"),
    [
        ("grouped", InPlaceCache, True),
        ("merged", GrowingCache, True),
        ("unpadded", GrowingCache, False),
        ("unmasked", GrowingCache, True),
    ],
)
def test_sixteen_prompts_get_the_tokens_of_a_plain_loop(start, steps, style, cache, batches):
    pipeline, reference = start(style), Reference(style)
    cases = [(prompt(1 + n * n), 24 - n) for n in range(15)] + [(prompt(2, 1), 1)]
    results = steps.together(pipeline, [ask(*case) for case in cases])
    assert [tokens_of(result) for result in results] == [reference(*case) for case in cases]
    assert {type(each) for each in steps.caches} == {cache}
    assert (max(map(len, steps.fed)) > 1) == batches
    assert tokens_of(pipeline.infer(ask(*cases[9]))) == reference(*cases[9])


@pytest.mark.parametrize("style", ["grouped", "merged"])
def test_requests_that_share_beginnings_come_and_go_in_few_slots(start, style):
    pipeline, reference, rng = start(style, concurrency=4), Reference(style), random.Random(1)
    stems = [prompt(40, seed) for seed in range(3)]
    cases = [
        (rng.choice(stems)[: rng.randint(1, 40)] + prompt(rng.randint(0, 3), n), rng.randint(1, 12))
        for n in range(40)
    ]
    tickets = [pipeline.run(ask(*case)) for case in cases]
    for ticket, case in zip(tickets, cases, strict=True):
        assert tokens_of(pipeline.get_output(ticket)) == reference(*case)


def test_a_decoder_may_give_only_the_last_logits(start):
    model = build_decoder("grouped")
    head = model.graph.node.pop()
    model.graph.initializer.append(numpy_helper.from_array(np.array([-1]), "final"))
    model.graph.node.append(helper.make_node("Gather", [head.input[0], "final"], ["x"], axis=1))
    model.graph.node.append(helper.make_node("MatMul", ["x", "head"], ["logits"]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    result = start(files={"model": model}).infer(ask(prompt(300), 3))
    assert tokens_of(result) == Reference("grouped")(prompt(300), 3)


def test_a_long_prompt_is_fed_in_pieces_between_the_steps_of_a_reply(start, steps):
    pipeline = start()
    steps.gate.clear()
    tickets = [pipeline.run(ask(prompt(2), 4))]
    wait_until(lambda: steps.fed)
    tickets.append(pipeline.run(ask(prompt(500), 1)))
    wait_until(lambda: len(steps.added) == 2)
    steps.gate.set()
    for ticket in tickets:
        pipeline.get_output(ticket)
    assert steps.fed == [[2], [64], [1], [64], [1], [64], [1], [256], [52]]


@pytest.mark.parametrize("style", ["grouped", "merged"])
def test_later_turns_of_two_conversations_are_fed_only_what_is_new(start, steps, style):
    pipeline, reference = start(style), Reference(style)
    system = prompt(100)
    talks = [[*system, 1, 2, 3], [*system, 4, 5, 6]]
    for turn in range(3):
        for talk in talks:
            steps.fed.clear()
            reply = tokens_of(pipeline.infer(ask(talk, 5)))
            assert reply == reference(talk, 5)
            assert steps.fed[0] == [103 if not turn and talk is talks[0] else 3]
            talk += [*reply, 7, 8]


@pytest.mark.parametrize(("style", "at_once"), [("grouped", 4), ("merged", 2)])
def test_requests_wait_for_memory_and_old_prompts_give_way(start, steps, style, at_once):
    pipeline, reference = start(style, options={"cache_mb": 1}), Reference(style)
    cases = [(prompt(490, seed), 10) for seed in range(7)]
    results = steps.together(pipeline, [ask(*case) for case in cases])
    assert tokens_of(results[-1]) == reference(*cases[-1])
    assert steps.most_admitted == at_once
    (cache,) = steps.caches
    held = sum(len(slot.tokens) for slot in cache.slots) * TOKEN_BYTES
    assert 499 * TOKEN_BYTES <= held <= 1 << 20
    assert 0 < pipeline.stats()["stages"]["llm"]["cache_bytes"] <= 1 << 20


def test_steps_append_to_the_cache_where_it_lies(start, steps):
    pipeline = start()
    first = tokens_of(pipeline.infer(ask(prompt(500), 1)))
    (cache,) = steps.caches
    keys = next(iter(cache._arrays.values()))
    before = keys.copy()
    pipeline.infer(ask(prompt(500) + first, 3))
    assert np.flatnonzero((keys != before).any(axis=(0, 1, 3))).tolist() == [500, 501, 502]
    assert pipeline.stats()["stages"]["llm"]["cache_bytes"] == 503 * TOKEN_BYTES


def test_the_context_ends_a_reply_and_refuses_a_longer_prompt(start):
    pipeline = start()
    result = pipeline.infer(ask(prompt(CONTEXT - 3), 2**62))
    assert (len(result["token"]), result["finish_reason"]) == (3, "length")
    with pytest.raises(stagewise.InputError, match="has 1,024 tokens, but the context holds 1,024"):
        pipeline.infer(ask(prompt(CONTEXT), 1))
    with pytest.raises(stagewise.InputError, match="has 1,000,000 characters"):
        pipeline.infer({"prompt": "a" * 10**6})


def test_unread_streams_pause_and_hold_nobody_up(start, steps):
    pipeline, reference = start(concurrency=2, limits={"stream_window": 2}), Reference("grouped")
    streams = [pipeline.stream(ask(prompt(3, seed), 60)) for seed in range(2)]
    firsts = [next(stream) for stream in streams]
    wait_until(lambda: all(each.is_paused for each in steps.added))
    # The stream's window, the unread tokens that pause it, and those not yet handed over.
    assert max(each.reply_length for each in steps.added) <= 2 + 12 + 8
    assert tokens_of(pipeline.infer(ask(prompt(5), 4))) == reference(prompt(5), 4)
    for seed, (first, stream) in enumerate(zip(firsts, streams, strict=True)):
        tokens = [int(chunk["token"]) for chunk in (first, *stream) if "token" in chunk]
        assert tokens == reference(prompt(3, seed), 60)


def test_requests_that_wait_for_a_place_leave_a_task_for_the_replies(start, steps):
    pipeline = start(concurrency=2, limits={"stream_window": 1})
    streams = [pipeline.stream(ask(prompt(3, seed), 60)) for seed in range(2)]
    for stream in streams:
        next(stream)
    wait_until(lambda: all(each.is_paused and each.unread.qsize() > 2 for each in steps.added))
    steps.gate.clear()
    tickets = [pipeline.run(ask(prompt(5, seed), 1)) for seed in range(2)]
    wait_until(lambda: len(steps.added) > 2)
    assert pipeline.stats()["stages"]["llm"]["queued"] >= 1
    # The decoder stands still, so only a free task can bring these.
    chunks = [next(streams[0]) for _ in range(3)]
    assert [int(each["token"]) for each in chunks] == Reference("grouped")(prompt(3), 4)[1:]
    steps.gate.set()
    assert [len(pipeline.get_output(ticket)["token"]) for ticket in tickets] == [1, 1]


def test_a_timeout_counts_the_work_and_not_the_wait_for_a_place(start, steps):
    pipeline = start(timeout_ms=300)
    steps.gate.clear()
    first = pipeline.run(ask([1], 1))
    wait_until(lambda: steps.fed)
    pipeline.run(ask([2], 1))
    wait_until(lambda: len(steps.added) == 2)
    with pytest.raises(stagewise.ModuleError, match="timeout_ms of 300"):
        pipeline.get_output(first)
    # A clock of the second request would have run out before this later deadline does.
    with pytest.raises(stagewise.DeadlineError):
        pipeline.infer(ask([3], 1), deadline=0.4)
    assert pipeline.stats()["stages"]["llm"]["failed"] == 1
    assert not steps.added[1].is_dropped


def test_cancelled_requests_do_not_pile_up_behind_one_that_waits(start, steps, monkeypatch):
    monkeypatch.setattr(Slots, "take", lambda *_: False)
    pipeline = start()
    pipeline.run(ask([1], 1))
    wait_until(lambda: steps.added)
    ticket = pipeline.run(ask([2], 1))
    wait_until(lambda: len(steps.added) == 2)
    pipeline.cancel(ticket)
    wait_until(lambda: list(steps.batcher._waiting) == steps.added[:1])


def test_tokens_that_are_ready_share_a_task(start, monkeypatch):
    add = Batcher.add

    def add_and_wait(batcher, generation):
        add(batcher, generation)
        wait_until(lambda: generation.unread.qsize() == 8)

    monkeypatch.setattr(Batcher, "add", add_and_wait)
    monkeypatch.setattr("stagewise.executor.worker.context.TaskContext.longest_step_s", 60)
    pipeline = start()
    assert tokens_of(pipeline.infer(ask(prompt(3), 8))) == Reference("grouped")(prompt(3), 8)
    # Steps of 1, 1, 2 and 4 tokens, and one for the final outputs.
    assert pipeline.stats()["stages"]["llm"]["tasks"] == 5


def test_a_cancel_takes_effect_at_the_next_step(start, steps):
    pipeline = start()
    steps.gate.clear()
    ticket = pipeline.run(ask(prompt(1000), 10))
    wait_until(lambda: steps.fed)
    pipeline.cancel(ticket)
    wait_until(lambda: steps.added and steps.added[0].is_dropped)
    steps.gate.set()
    pipeline.infer(ask([6], 1))
    assert steps.fed == [[256], [1]]
