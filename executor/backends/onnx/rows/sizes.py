"""Sizes that are not known until a call, as products of unknowns. `ROWS` is the batch's length."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from hashlib import sha256
from itertools import count
from operator import mul

_numbers = count()


@dataclass(frozen=True)
class Product:
    """A whole number times at least one unknown."""

    factor: int
    unknowns: tuple[str, ...]

    def __mul__(self, other: "Size") -> "Size":
        factor, unknowns = _parts(other)
        return _size(self.factor * factor, (*self.unknowns, *unknowns))

    __rmul__ = __mul__


Size = int | Product
Shape = tuple[Size, ...]

ROWS = Product(1, ("rows",))


def unknown(*name: object) -> Product:
    """Equal to another only if both are given the same name."""
    # A digest, since a name may hold other unknowns, to any depth.
    label = sha256(repr(name).encode()).hexdigest() if name else str(next(_numbers))
    return Product(1, (label,))


def counts_rows(size: object) -> bool:
    return isinstance(size, Product) and ROWS.unknowns[0] in size.unknowns


def product(sizes: Iterable[Size]) -> Size:
    return reduce(mul, sizes, 1)


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless it divides evenly, whatever the unknowns are."""
    (factor, unknowns), (other_factor, others) = _parts(size), _parts(divisor)
    if other_factor == 0 or factor % other_factor or Counter(others) - Counter(unknowns):
        return None
    return _size(factor // other_factor, (Counter(unknowns) - Counter(others)).elements())


def _parts(size: Size) -> tuple[int, tuple[str, ...]]:
    return (size.factor, size.unknowns) if isinstance(size, Product) else (size, ())


def _size(factor: int, unknowns: Iterable[str]) -> Size:
    ordered = tuple(sorted(unknowns))
    return Product(factor, ordered) if factor and ordered else factor
