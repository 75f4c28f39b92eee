"""Cuts a list of ONNX nodes into runs so that the slowest run is as fast as it can be.

Cut `c` lies before node `c`. A run pays for its nodes, for each tensor that it reads from outside,
and for each tensor that it writes for a later run; a run that a tensor skips pays nothing for it.
That cost does not always grow with a run's length, so greedy methods and bisection are wrong here.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Costs = NDArray[np.float64]


@dataclass(frozen=True)
class Transfer:
    """A tensor, and what it costs the run on either side of a cut to hand it over."""

    # -1 for an input of the model.
    writer: int
    # Ascending. An output of the model is also read one past the last node.
    readers: tuple[int, ...]
    cost: float


class RunCosts:
    """The cost of any run of consecutive ONNX nodes, transfers included."""

    def __init__(self, costs: Sequence[float], transfers: Sequence[Transfer]) -> None:
        self.length = len(costs)
        self._costs = np.array([0.0, *costs])
        self._transfers = [transfer for transfer in transfers if transfer.readers]
        self._writers = np.array([transfer.writer for transfer in self._transfers], dtype=np.intp)
        self._last_readers = np.array(
            [transfer.readers[-1] for transfer in self._transfers], dtype=np.intp
        )
        self._transfer_costs = np.array([transfer.cost for transfer in self._transfers])

    def costs_from(self, start: int) -> Costs:
        """The cost of the run from cut `start` to each cut; infinite where it would be empty."""
        steps = np.append(self._costs, 0.0)
        steps[: start + 1] = 0.0
        written = self._writers >= start
        np.add.at(steps, self._writers[written] + 1, self._transfer_costs[written])
        np.subtract.at(steps, self._last_readers[written] + 1, self._transfer_costs[written])
        for index in np.flatnonzero(~written & (self._last_readers >= start)):
            transfer = self._transfers[index]
            steps[transfer.readers[bisect_left(transfer.readers, start)] + 1] += transfer.cost
        totals = np.cumsum(steps[:-1])
        totals[: start + 1] = np.inf
        return totals


def balance(run_costs: RunCosts, candidates: Iterable[int], parts: int) -> list[int]:
    """The `parts - 1` best cuts among `candidates`, of which there must be enough."""
    starts = [0, *sorted(candidates)]
    slowest, _ = _search(run_costs, starts, parts, np.maximum)

    # Many choices share the same slowest run. The most even leaves most room for error.
    def add_square(so_far: Costs, run: Costs) -> Costs:
        return np.where(run <= slowest, so_far + run * run, np.inf)

    return _search(run_costs, starts, parts, add_square)[1]


def _search(
    run_costs: RunCosts, starts: list[int], parts: int, extend: Callable[[Costs, Costs], Costs]
) -> tuple[float, list[int]]:
    # best[k, c] is the least score of k runs that end at cut c; the last began at began[k, c].
    best = np.full((parts + 1, run_costs.length + 1), np.inf)
    best[0, 0] = 0.0
    began = np.zeros(best.shape, dtype=np.intp)
    for start in starts:
        scores = extend(best[:-1, start, None], run_costs.costs_from(start))
        better = scores < best[1:]
        best[1:][better] = scores[better]
        began[1:][better] = start
    cuts = [run_costs.length]
    for count in range(parts, 1, -1):
        cuts.append(int(began[count, cuts[-1]]))
    return float(best[parts, run_costs.length]), cuts[:0:-1]
