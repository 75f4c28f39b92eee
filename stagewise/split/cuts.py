"""Decides which ONNX nodes go in which part: by cost, or at the tensors that a user names."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import onnx_ir as ir

from ..scheduler.errors import InputError
from ..scheduler.signature import suggestion
from .balance import RunCosts, Transfer, balance
from .model import Model, name_of
from .profile import Profile

# A rough price, for the part on each side, of handing a tensor over through shared memory.
_SECONDS_PER_TENSOR = 10e-6
_BYTES_PER_SECOND = 5e9


def transfer_seconds(size: int) -> float:
    return _SECONDS_PER_TENSOR + size / _BYTES_PER_SECOND


def balanced_parts(
    model: Model, sizes: Mapping[ir.Value, int], profile: Profile, count: int
) -> list[list[int]]:
    """The positions in each of `count` parts. Only the tensors in `sizes` can cross a cut."""
    possible = set(range(1, len(model.nodes)))
    for value, readers in model.readers.items():
        if value not in sizes:
            inner = [reader for reader in readers if reader < len(model.nodes)]
            possible.difference_update(range(model.writers[value] + 1, max(inner, default=0) + 1))
    if len(possible) < count - 1:
        raise InputError(
            f"{model.path} can be cut into at most {len(possible) + 1} parts, not {count}"
        )
    clean = possible & profile.clean_cuts
    transfers = [
        Transfer(model.writers[value], tuple(model.readers[value]), transfer_seconds(size))
        for value, size in sizes.items()
    ]
    cuts = balance(
        RunCosts(profile.seconds, transfers), clean if len(clean) >= count - 1 else possible, count
    )
    return [list(range(start, end)) for start, end in pairwise([0, *cuts, len(model.nodes)])]


def parts_at(model: Model, names: Sequence[str]) -> list[list[int]]:
    """Each named tensor ends a part, which holds what it needs and no earlier part has."""
    left = {node: position for position, node in enumerate(model.nodes)}
    parts = []
    for value in sorted(_find_tensors(model, names), key=model.writers.__getitem__):
        part = [left.pop(node) for node in model.ancestors([value]) if node in left]
        if not part or not left:
            raise InputError(
                f"a cut at {value.name!r} leaves an empty part: "
                + ("nothing comes after it" if part else "another name makes the same cut")
            )
        parts.append(part)
    return [*parts, list(left.values())]


def check_crossings(model: Model, parts: list[list[int]], sizes: Mapping[ir.Value, int]) -> None:
    for part in parts:
        for value in model.ports(part)[0]:
            if value not in sizes:
                raise InputError(
                    f"{value.name!r} would cross a cut, and only plain tensors of NumPy's "
                    "types can; cut before it is made or after its last use"
                )


def _find_tensors(model: Model, names: Sequence[str]) -> list[ir.Value]:
    inner = {name_of(value): value for value, writer in model.writers.items() if writer >= 0}
    found = []
    for text in names:
        # A tensor's own name may hold commas.
        for name in [text] if text in inner else text.split(","):
            if name not in inner:
                raise InputError(f"cannot cut at {name!r}: {_why_not(model, name, inner)}")
            found.append(inner[name])
    return found


def _why_not(model: Model, name: str, inner: Mapping[str, ir.Value]) -> str:
    graph = model.whole.graph
    if name in map(name_of, model.inputs):
        return "it is an input of the model"
    if name in graph.initializers or any(name in map(name_of, node.outputs) for node in graph):
        return "it does not lie between the model's inputs and its outputs"
    if name and any(name in map(name_of, node.outputs) for node in graph.all_nodes()):
        return "it lies inside an If, a Loop or a Scan, which stays whole"
    for node in model.nodes:
        if name and node.name == name:
            return f"it is a node; did you mean its output, {node.outputs[0].name!r}?"
    return "the model has no such tensor" + suggestion(name, inner)
