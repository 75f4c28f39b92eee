"""The set-ups that `--tune` tries for each peer. The best for each measure is used from then on."""

from typing import NamedTuple

from peers.setups import Setup


class Candidates(NamedTuple):
    # What is used until `--tune` has run: for one request at a time, and under load.
    alone: Setup
    loaded: Setup
    others: tuple[Setup, ...] = ()

    def all(self) -> list[Setup]:
        return list(dict.fromkeys([self.alone, self.loaded, *self.others]))


def one(best: Setup, *others: Setup) -> Candidates:
    return Candidates(best, best, others)


PLAIN, HEAP = Setup(), Setup(keep_heap=True)
TWO_THREADS, TWO_INSTANCES = Setup(threads=2), Setup(instances=2)
# Tiny steps cost only their messages, which a batch shares.
# mosec waits for a batch to fill, so one as large as the load stalls it.
HOP = Candidates(PLAIN, Setup(batch=8), (TWO_INSTANCES, Setup(batch=16)))
# Large messages cost copies and page faults. Without `keep_heap`, whether glibc keeps its blocks
# depends on what the process has done before, so a trial would say little about a later run.
BIG = one(HEAP, Setup(instances=2, keep_heap=True))
# Two threads shorten a lone request, and two instances waste less under load.
EMBED = Candidates(
    TWO_THREADS,
    TWO_INSTANCES,
    (Setup(instances=2, batch=2), Setup(instances=2, batch=4), Setup(threads=2, batch=8)),
)
DIRECT = Setup(direct=True)
# The reader's batches share its messages, and a second source can send while the first waits.
STREAMS = Candidates(Setup(batch=16), Setup(instances=2, batch=64), (PLAIN, Setup(batch=64)))
# With larger batches of the oldest requests, Triton 2.51 crashes under this load.
SESSIONS = one(Setup(batch=16), Setup(batch=64, direct=True))

# Another port of the same server has the same best set-ups.
TUNED_AS = {"triton-rest": "triton", "triton-shm": "triton", "http-plain-shm": "http-plain"}
CANDIDATES: dict[str, dict[str, Candidates]] = {
    "triton": {"hop": HOP, "big": BIG, "embed": EMBED, "streams": STREAMS, "sessions": SESSIONS},
    "mosec": {"hop": HOP, "big": BIG, "embed": EMBED},
    "litserve": {
        "hop": Candidates(
            DIRECT, Setup(batch=16, direct=True), (PLAIN, Setup(instances=2, batch=8, direct=True))
        )
    },
    "infinity": {
        "embed": Candidates(
            Setup(batch=1), Setup(batch=4), (Setup(batch=8), Setup(batch=4, direct=True))
        )
    },
    "ray-serve": {
        "hop": one(DIRECT, PLAIN, Setup(direct=True, batch=16)),
        "big": one(
            Setup(direct=True, keep_heap=True, by_reference=True),
            Setup(direct=True, keep_heap=True),
        ),
        "embed": Candidates(
            Setup(direct=True, threads=2),
            Setup(direct=True, instances=2),
            (Setup(direct=True, instances=2, batch=4),),
        ),
    },
    "ray-graph": {
        "hop": one(PLAIN, TWO_INSTANCES),
        "big": one(HEAP, PLAIN),
        "embed": Candidates(TWO_THREADS, TWO_INSTANCES),
    },
    "rapidocr": {"ocr": one(Setup(threads=2, keep_heap=True), TWO_THREADS, HEAP)},
    "echo": {"hop": one(HEAP), "big": one(HEAP)},
    "http-echo": {"hop": one(HEAP), "big": one(HEAP)},
    "http-plain": {"big": one(HEAP)},
    "plain": {
        "hop": Candidates(PLAIN, TWO_INSTANCES),
        "big": Candidates(HEAP, Setup(instances=2, keep_heap=True)),
        "embed": Candidates(TWO_THREADS, TWO_INSTANCES),
    },
    "http-batches-direct": {"embed": one(DIRECT)},
    "batches": {"embed": one(Setup(instances=2, batch=8, keep_heap=True))},
}
