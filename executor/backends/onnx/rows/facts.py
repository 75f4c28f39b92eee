"""What is known of a tensor in a batch, and an ONNX node as the operators' rules see it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from ..protos import attribute_of
from .sizes import ROWS, Shape, Size, counts_rows, product, quotient


class Unproved(Exception):
    """The rows cannot be followed through an ONNX node. The message follows the node's name."""


class Mixed(Unproved):
    """An ONNX node combines different rows of the batch."""

    def __init__(self) -> None:
        super().__init__("works across the rows of the batch")


class Index(NamedTuple):
    """Each element is its row's number times `step`, plus something in `[0, below)`."""

    step: Size
    below: Size
    # That holds for the first position on the last axis. The others do not depend on the number.
    leads: bool = False


@dataclass(frozen=True, eq=False)
class Fact:
    """What is known of one tensor in a batch.

    With an `axis`, each position on that axis holds what its row would give alone. Without one, the
    tensor is the same in every batch, except for `values` that count the rows and an `index` that
    numbers them.
    """

    dtype: int = 0
    shape: Shape | None = None
    axis: int | None = None
    # The axis may be several merged into one: [outer, rows, anything].
    outer: Size = 1
    # The elements of a small tensor, as Python numbers and `Product`s.
    values: np.ndarray[Any, np.dtype[np.object_]] | None = None
    index: Index | None = None
    # For a tensor of unknown rank, the input whose rank it has.
    ranked_as: str = ""
    # Why nothing is known, and why one row depends on others.
    unproved: str = ""
    mixed: str = ""

    @property
    def sizes(self) -> Shape:
        if self.shape is None:
            raise Unproved("reads a tensor whose rank is not known")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def elements(self) -> list[Any]:
        if self.values is None:
            raise Unproved("takes sizes or axes that are not known")
        return list(self.values.flat)

    @property
    def holds_row_count(self) -> bool:
        return self.values is not None and any(map(counts_rows, self.values.flat))

    @property
    def holds_row_numbers(self) -> bool:
        return self.index is not None and self.index.step != 0

    @property
    def varies(self) -> bool:
        """Whether it depends on the batch in any way."""
        return self.axis is not None or bool(self.unproved) or self.holds_row_count

    @property
    def layout(self) -> tuple[Size, Size]:
        """Equal for two tensors whose rows are arranged the same way on their axes."""
        assert self.axis is not None
        return self.sizes[self.axis], self.outer

    def with_shape(self, shape: Shape, axis: int | None) -> "Fact":
        """A tensor with the rows on `axis`, arranged as in this one."""
        if self.axis is None or axis is None:
            return Fact(shape=shape)
        return Fact(0, (*shape[:axis], self.sizes[self.axis], *shape[axis + 1 :]), axis, self.outer)

    def transposed(self, order: list[int]) -> "Fact":
        axis = None if self.axis is None else order.index(self.axis)
        return self.with_shape(tuple(self.sizes[each] for each in order), axis)

    def reshaped(self, shape: Shape) -> "Fact":
        """The same elements in the same order."""
        result = uniform(shape)
        if self.axis is None and result.axis is None:
            return result
        if self.axis is not None and result.axis is not None:
            # The sizes multiply to the same, so either side of the rows shows where they lie.
            size, ours = shape[result.axis], self.sizes
            before = self.outer * product(ours[: self.axis])
            outer = quotient(before, product(shape[: result.axis]))
            if outer is None and (onward := quotient(product(ours[self.axis :]), self.outer)):
                inner = quotient(onward, ROWS * product(shape[result.axis + 1 :]))
                outer = inner and quotient(size, inner * ROWS)
            if outer is not None and quotient(size, outer * ROWS) is not None:
                return replace(result, outer=outer)
        raise Unproved("gives a shape in which no axis is the batch")


def uniform(shape: Shape) -> Fact:
    """A tensor whose elements are all the same."""
    axes = [axis for axis, size in enumerate(shape) if counts_rows(size)]
    if counts_rows(quotient(product(shape), ROWS)):
        raise Unproved("has the batch on two axes")
    return Fact(shape=shape, axis=axes[0] if axes else None)


@dataclass
class Node:
    """An ONNX node, with what is known of its inputs."""

    proto: NodeProto
    opset: int
    # None for an input that is left out.
    inputs: list[Fact | None]
    # What ONNX's own inference says of each output.
    inferred: list[Fact]

    def __getitem__(self, position: int) -> Fact:
        if (fact := self.get(position)) is None:
            raise Unproved("lacks an input")
        return fact

    def get(self, position: int) -> Fact | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def given(self) -> list[Fact]:
        return [fact for fact in self.inputs if fact]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute_of(self.proto, name, default)

    def setting(self, name: str, position: int) -> list[Any]:
        """A list that is an attribute in old opsets and an input in new ones. Empty if neither."""
        fact = self.get(position)
        return fact.elements if fact else list(self.attribute(name, ()))

    def axes(self, position: int, rank: int) -> list[int]:
        return [index(axis, rank) for axis in self.setting("axes", position)]

    def axis(self, default: int) -> int:
        return index(self.attribute("axis", default), self[0].rank)

    def takes_rows_only_at(self, *positions: int) -> None:
        for position, fact in enumerate(self.inputs):
            if fact and fact.axis is not None and position not in positions:
                raise Unproved(f"takes the batch as its input {position}")


def index(axis: Size, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Unproved("takes an axis that is not known")
    return axis % rank
