import threading

import pytest
from support.decoders import llm, write_export
from support.waiting import wait_until

from stagewise.executor.backends.generate.batcher import Batcher
from stagewise.executor.backends.generate.caches import GrowingCache, InPlaceCache


@pytest.fixture
def start(bench):
    """Starts a pipeline on a tiny decoder, in serial mode unless told otherwise."""

    def start(style="grouped", *, files=(), mode="serial", limits=None, **keys):
        folder = write_export(bench.folder / f"model{len(bench.pipelines)}", style, **dict(files))
        return bench.start(**llm(folder, **keys), mode=mode, limits=limits or {})

    return start


class Steps:
    """What a decoder in this process is fed: for each step, how many tokens each row gets."""

    def __init__(self):
        self.fed, self.added, self.caches = [], [], set()
        self.most_admitted, self.batcher = 0, None
        self.gate = threading.Event()
        self.gate.set()

    def together(self, pipeline, requests):
        """No step is computed until the replica has been sent all that it takes at first."""
        self.gate.clear()
        expected = len(self.added) + min(len(requests), 15)
        tickets = [pipeline.run(request) for request in requests]
        wait_until(lambda: len(self.added) >= expected)
        self.gate.set()
        return [pipeline.get_output(ticket) for ticket in tickets]


@pytest.fixture
def steps(monkeypatch):
    steps, add = Steps(), Batcher.add

    def watched(real):
        def run(cache, slots, tokens):
            if threading.current_thread().name == "stagewise-generate":
                steps.fed.append([len(row) for row in tokens])
                steps.caches.add(cache)
                steps.most_admitted = max(steps.most_admitted, len(steps.batcher._slots.taken))
                steps.gate.wait()
            return real(cache, slots, tokens)

        return run

    def watched_add(batcher, generation):
        steps.batcher = batcher
        add(batcher, generation)
        steps.added.append(generation)

    for cache in (InPlaceCache, GrowingCache):
        monkeypatch.setattr(cache, "run", watched(cache.run))
    monkeypatch.setattr(Batcher, "add", watched_add)
    yield steps
    steps.gate.set()
