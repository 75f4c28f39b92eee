"""How often a start builds and calls a module, as docs/planner.md says: a call may cost money."""

import os
import signal
from collections import Counter

import pytest
from support.servers import Server, worker_pids
from support.waiting import wait_until

import stagewise
from stagewise.cli import main

WARMUP = [{"x": [1]}, {"x": [2]}]
S = len(WARMUP)


class Meter:
    """What a `Hoard` was asked to do, and in which process."""

    def __init__(self, folder):
        self.log = folder / "log"
        self.log.touch()

    def module(self, **keys):
        return {"python": "Hoard", "args": {"log": str(self.log)}, **keys}

    def counts(self, is_counted=lambda pid: True):
        lines = map(str.split, self.log.read_text().splitlines())
        return Counter(what for what, pid in lines if is_counted(int(pid)))


@pytest.fixture
def meter(tmp_path):
    return Meter(tmp_path)


def test_measuring_and_warm_up(write, meter):
    modules = {"paid": meter.module(), "wide": {"python": "same", "worker": {"replicas": 3}}}
    with stagewise.Pipeline(write(modules, warmup=WARMUP)) as pipeline:
        pids = worker_pids(pipeline)
        in_workers = meter.counts(lambda pid: pid in pids)
        measuring = meter.counts(lambda pid: pid not in pids)
        stats = pipeline.stats()
    replicas = [len(worker["pids"]) for worker in stats["workers"].values()]
    assert in_workers["call"] == max(replicas) * S and in_workers["load"] in replicas
    assert S <= measuring.pop("call") <= 4 * S and measuring == {"load": 1, "close": 1}


def test_warm_up_follows_the_widest_worker_and_a_restart_has_none(write, meter):
    modules = {"paid": meter.module(worker={}), "b": {"python": "same", "worker": {"replicas": 2}}}
    with stagewise.Pipeline(write(modules, warmup=WARMUP)) as pipeline:
        assert meter.counts() == {"load": 1, "call": 2 * S}
        os.kill(*pipeline.stats()["workers"]["paid"]["pids"], signal.SIGKILL)
        wait_until(lambda: meter.counts()["load"] == 2)
        pipeline.infer({"x": [3]})
        assert meter.counts() == {"load": 2, "call": 2 * S + 1}


def test_serial_mode_and_for_each(write, meter):
    path = write({"paid": meter.module(for_each="x")}, warmup=[{"x": [1, 2, 3]}])
    with stagewise.Pipeline(path, mode="serial"):
        assert meter.counts() == {"load": 1, "call": 3}


def test_check_calls_nothing_and_plan_only_measures(write, meter):
    path = str(write({"paid": meter.module()}, warmup=WARMUP))
    assert main(["check", path]) == 0 and not meter.counts()
    assert main(["plan", path]) == 0
    counts = meter.counts()
    assert S <= counts.pop("call") <= 4 * S and counts == {"load": 1, "close": 1}


@pytest.mark.parametrize(
    ("keys", "warmup"), [({"side_effects": True}, WARMUP), ({"stateful": True}, WARMUP), ({}, [])]
)
def test_the_ways_to_have_no_calls(write, meter, keys, warmup):
    modules = {"first": {"python": "same"}, "paid": meter.module(**keys), "after": meter.module()}
    with stagewise.Pipeline(write(modules, warmup=warmup)):
        assert meter.counts().keys() == {"load"}


def test_warm_up_calls_a_remote_module_and_measuring_does_not(write, meter):
    with Server(write({"paid": meter.module()}, "model.yaml", mode="serial")) as server:
        remote = {"remote": {"target": server.target, "model": "model"}}
        path = write({"first": {"python": "same"}, "remote": remote}, warmup=WARMUP)
        with stagewise.Pipeline(path) as pipeline:
            replicas = max(len(worker["pids"]) for worker in pipeline.stats()["workers"].values())
            assert meter.counts() == {"load": 1, "call": replicas * S}
