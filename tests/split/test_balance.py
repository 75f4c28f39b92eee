from itertools import combinations, pairwise
from random import Random

import pytest

from stagewise.split.balance import Flow, Row, balance


def slowest(costs, flows, cuts):
    """The cost as the definition gives it."""
    totals = []
    for start, end in pairwise([0, *cuts, len(costs)]):
        inside = range(start, end)
        crossing = [
            flow
            for flow in flows
            if any((flow.writer in inside) != (reader in inside) for reader in flow.readers)
        ]
        totals.append(sum(costs[start:end]) + sum(flow.cost for flow in crossing))
    return max(totals)


def test_no_choice_of_cuts_is_better():
    random = Random(5)
    for _ in range(300):
        length = random.randint(2, 9)
        costs = [random.choice([0, random.random() * 10]) for _ in range(length)]
        flows = []
        for writer in range(-1, length):
            later = range(writer + 1, length + 1)
            readers = sorted(random.sample(later, random.randint(0, min(3, len(later)))))
            flows.append(Flow(writer, tuple(readers), random.random() * random.choice([1, 20])))
        candidates = random.sample(range(1, length), random.randint(1, length - 1))
        parts = random.randint(2, len(candidates) + 1)

        cuts = balance(Row(costs, flows), candidates, parts)

        choices = list(combinations(sorted(candidates), parts - 1))
        assert tuple(cuts) in choices
        best = min(slowest(costs, flows, choice) for choice in choices)
        assert slowest(costs, flows, cuts) == pytest.approx(best)


def test_a_large_tensor_moves_the_cut():
    flows = [Flow(0, (1,), 0.1), Flow(1, (2,), 5.0), Flow(2, (3,), 0.2)]
    assert balance(Row([1, 1, 1, 1], flows), [1, 2, 3], 2) == [1]


def test_the_parts_beside_the_slowest_are_even():
    assert balance(Row([10, 1, 1, 1, 1], []), range(1, 5), 3) == [1, 3]
