"""Shared memory and budgets on other Pythons, kernels and containers than this one."""

import mmap
import os
from types import SimpleNamespace

import numpy as np
import pytest
from support.behaviour import module

from stagewise.executor.system import budget
from stagewise.executor.tensors import arena
from stagewise.scheduler.machine.buffers import BufferPool

MB = 1 << 20


def refuse(*_):
    return -1


def test_shared_memory_needs_neither_pythons_memfd_nor_madv_remove(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.delattr(mmap, "MADV_REMOVE", raising=False)
    shared, pool = arena.Arena(), BufferPool(print)
    assert os.readlink(f"/proc/self/fd/{shared.descriptor}").startswith("/memfd:stagewise")
    assert not os.get_inheritable(shared.descriptor)
    # The first is never written: it puts the others beyond what 32 bits can address.
    _, *buffers = (pool.acquire(*each) for each in enumerate([1 << 33, 4 * MB, 4 * MB, 4 * MB]))
    for buffer in buffers:
        shared.write(buffer).fill(1)
    shared.discard(buffers[1])
    assert os.fstat(shared.descriptor).st_blocks * 512 == 8 * MB
    assert [shared.read(buffer).sum() for buffer in buffers] == [4 * MB, 0, 4 * MB]
    shared.close()


@pytest.mark.parametrize(
    "libc", [SimpleNamespace(), SimpleNamespace(memfd_create=refuse, fallocate=refuse)]
)
def test_a_system_with_no_memfd_and_no_holes_reuses_a_file_on_disk(monkeypatch, libc):
    monkeypatch.setattr(arena, "_LIBC", libc)
    shared = arena.Arena()
    pool = BufferPool(shared.discard, reuses=False)
    for turn in range(8):
        buffer = pool.acquire(0, 4 * MB)
        shared.write(buffer).fill(turn)
        assert (shared.read(buffer) == turn).all()
        pool.release([buffer], 0)
    assert 4 * MB <= os.fstat(shared.descriptor).st_blocks * 512 < 8 * MB
    shared.close()


def test_workers_share_tensors_through_a_file_on_disk(bench, monkeypatch):
    monkeypatch.setattr(arena, "_LIBC", SimpleNamespace())
    twice = {"a": "inputs.x", "b": "inputs.x"}
    modules = {"a": twice, "b": twice | {"b": "a.y"}}
    pipeline = bench.start({name: module("add", each, worker={}) for name, each in modules.items()})
    x = np.arange(MB, dtype=np.float32)
    assert (pipeline.infer({"x": x})["y"] == 3 * x).all()


@pytest.mark.parametrize(
    ("own", "seen", "limited"),
    [
        ("/slurm/job 7/step", "slurm/job 7/step", "slurm/job 7/step"),
        ("/slurm/job 7/step", "slurm/job 7/step", "slurm"),
        # A container's tree starts at its own cgroup.
        ("/docker/abc", "", ""),
        ("/docker/abc/service/worker", "service/worker", "service"),
    ],
)
def test_budgets_follow_nested_cgroups_of_version_1(tmp_path, monkeypatch, own, seen, limited):
    def limit(folder, quota, memory):
        for name, value in [
            ("cpu.cfs_quota_us", quota),
            ("cpu.cfs_period_us", 100_000),
            ("memory.limit_in_bytes", memory),
        ]:
            (path := tmp_path / name.split(".")[0] / folder).mkdir(parents=True, exist_ok=True)
            (path / name).write_text(f"{value}\n")

    (tmp_path / "own").write_text(f"5:cpuset:/other\n4:memory:{own}\n3:cpu,cpuacct:{own}\n0::/\n")
    monkeypatch.setattr(budget, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(budget, "usable_cpus", lambda: set(range(64)))
    limit("other", 100_000, MB)
    limit(seen, -1, 2**63 - 4096)
    assert budget.cpu_budget(tmp_path) == 64
    limit(limited, 250_000, 64 * MB)
    assert (budget.cpu_budget(tmp_path), budget.memory_budget(tmp_path)) == (3, 64 * MB)
