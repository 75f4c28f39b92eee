from itertools import combinations, pairwise
from random import Random

import pytest

from stagewise.split.balance import RunCosts, Transfer, balance


def slowest(costs, transfers, cuts):
    """The cost as the definition gives it."""
    totals = []
    for start, end in pairwise([0, *cuts, len(costs)]):
        inside = range(start, end)
        crossing = [
            transfer
            for transfer in transfers
            if any((transfer.writer in inside) != (reader in inside) for reader in transfer.readers)
        ]
        totals.append(sum(costs[start:end]) + sum(transfer.cost for transfer in crossing))
    return max(totals)


def test_no_choice_of_cuts_is_better():
    random = Random(5)
    for _ in range(300):
        length = random.randint(2, 9)
        costs = [random.choice([0, random.random() * 10]) for _ in range(length)]
        transfers = []
        for writer in range(-1, length):
            later = range(writer + 1, length + 1)
            readers = sorted(random.sample(later, random.randint(0, min(3, len(later)))))
            transfers.append(
                Transfer(writer, tuple(readers), random.random() * random.choice([1, 20]))
            )
        candidates = random.sample(range(1, length), random.randint(1, length - 1))
        parts = random.randint(2, len(candidates) + 1)

        cuts = balance(RunCosts(costs, transfers), candidates, parts)

        choices = list(combinations(sorted(candidates), parts - 1))
        assert tuple(cuts) in choices
        best = min(slowest(costs, transfers, choice) for choice in choices)
        assert slowest(costs, transfers, cuts) == pytest.approx(best)


def test_a_large_tensor_moves_the_cut():
    transfers = [Transfer(0, (1,), 0.1), Transfer(1, (2,), 5.0), Transfer(2, (3,), 0.2)]
    assert balance(RunCosts([1, 1, 1, 1], transfers), [1, 2, 3], 2) == [1]


def test_the_parts_beside_the_slowest_are_even():
    assert balance(RunCosts([10, 1, 1, 1, 1], []), range(1, 5), 3) == [1, 3]
