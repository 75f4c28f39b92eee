"""Shared memory is pooled, bounded, and given back."""

import os

import numpy as np
from support.behaviour import module
from support.waiting import wait_until

from stagewise.executor.system.budget import cpu_budget, memory_budget
from stagewise.executor.tensors.arena import Arena
from stagewise.scheduler.machine.buffers import IDLE_S, BufferPool, capacity_of

MB = 1 << 20


def test_a_steady_load_maps_nothing_new_and_copies_once_a_hop(bench):
    modules = {"a": module("scale", worker={}), "b": module("scale", {"x": "a.y"}, worker={})}
    pipeline = bench.start(modules)

    def run_ten():
        for _ in range(10):
            pipeline.infer({"x": np.ones(4 * MB, np.int8)})
            wait_until(lambda: pipeline.stats()["memory"]["leased_bytes"] == 0)
        return pipeline.stats()["memory"]

    before, after = run_ten(), run_ten()
    change = {name: after[name] - before[name] for name in before}
    assert change["buffers_created"] == change["managed_bytes"] == 0
    assert change["copies"] == change["reused_tensors"] == 30
    assert change["bytes_moved"] == 30 * 4 * MB


def test_a_fast_stage_does_not_run_ahead_of_a_slow_one_past_the_limit(bench):
    modules = {
        "inflate": module("inflate", args={"size": 4 * MB}, worker={}),
        "slow": module("gated", {"x": "inflate.y"}, args=bench.args, worker={}),
        "shrink": module("first_element", {"x": "slow.y"}, worker={}),
    }
    pipeline = bench.start(modules, limits={"max_memory_mb": 16})
    pipeline.infer({"x": 0})
    tickets = [bench.hold(pipeline), *(pipeline.run({"x": x}) for x in range(100))]
    wait_until(lambda: pipeline.stats()["memory"]["leased_bytes"] >= 16 * MB)
    bench.open_gate()
    assert [pipeline.get_output(ticket)["y"][0] for ticket in tickets] == list(range(-1, 100))
    assert pipeline.stats()["memory"]["managed_bytes"] <= 48 * MB


def test_a_group_shrinks_after_an_outlier_and_empties_when_idle():
    discarded = []
    pool = BufferPool(discarded.append)

    def use(size):
        pool.learn(0, size)
        pool.release([pool.acquire(0, size)], now=0)

    use(MB)
    use(100 * MB)
    assert pool.managed_bytes == 100 * MB
    for _ in range(64):
        use(MB)
    assert (pool.managed_bytes, pool.created) == (MB, 3)
    pool.trim(IDLE_S)
    assert pool.managed_bytes == 0
    assert list(map(capacity_of, discarded)) == [MB, 128 * MB, MB]


def test_a_discarded_buffer_gives_its_pages_back():
    arena, buffer = Arena(), BufferPool(print).acquire(0, 4 * MB)
    arena.write(buffer).fill(1)
    assert os.fstat(arena.descriptor).st_blocks * 512 == 4 * MB
    arena.discard(buffer)
    assert os.fstat(arena.descriptor).st_blocks == 0
    arena.close()


def test_budgets_follow_the_cgroup(tmp_path):
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert cpu_budget(tmp_path) == len(os.sched_getaffinity(0))
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text(f"{64 * MB}\n")
    assert (cpu_budget(tmp_path), memory_budget(tmp_path)) == (1, 64 * MB)
