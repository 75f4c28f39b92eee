"""Adds a module of `edges` where a tensor cannot go from one model to the next as it is."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from ...scheduler.graph import INPUTS, source_of, split_source
from . import edges
from .ports import Port


@dataclass(frozen=True)
class Tensor:
    """A value in the pipeline, and what its writer declares of it."""

    source: str
    port: Port
    # It may be absent, or have another type: nothing checks what a Python model gives.
    can_stray: bool = False
    # An input of its writer, which shows how many rows that was given.
    request: str | None = None
    # For a stream, the decoupled step whose responses it follows.
    stream: str | None = None


class Links:
    """Adds to `modules`. `stem` is what a new module is named after."""

    def __init__(self, modules: dict[str, dict[str, Any]]) -> None:
        self._modules = modules

    def match_batching(self, stem: str, tensor: Tensor, reader: Port) -> Tensor:
        """Triton's rule for a tensor between a model that batches and one that does not."""
        shape, dims = tensor.port.shape, reader.dims
        if shape is None or dims is None or tensor.port.batched == reader.batched:
            return tensor
        if not tensor.can_stray and len(shape) != len(dims) + tensor.port.batched:
            return tensor
        inputs = {}
        if tensor.can_stray and tensor.request and not reader.batched:
            inputs["request"] = tensor.request
        function = edges.add_batch_axis if reader.batched else edges.strip_batch_axis
        result = replace(tensor, port=reader, can_stray=True)
        return self._add(f"{stem}_batch", function, {"dims": dims}, result, inputs)

    def convert(self, stem: str, tensor: Tensor, before: Port, after: Port) -> Tensor:
        args = _conversion(before, after)
        result = replace(tensor, port=replace(after, optional=tensor.port.optional))
        return self._add(stem, edges.convert, args, result) if args else tensor

    def admit(self, stem: str, tensor: Tensor, label: str, before: Port, after: Port) -> Tensor:
        """`convert`, with a check against `before` unless the tensor is sure to pass it."""
        if not tensor.can_stray and _implies(tensor.port, before):
            return self.convert(stem, tensor, before, after)
        args = {"label": label, "expect": before.dtype, "shape": before.shape}
        args = {key: value for key, value in args.items() if value is not None}
        # A decoupled step's response may have nothing for this reader.
        flags = {"optional": True} if before.optional or tensor.stream else {}
        all_args = args | flags | _conversion(before, after)
        port = replace(after, optional=bool(flags))
        return self._add(
            stem, edges.admit, all_args, Tensor(tensor.source, port, stream=tensor.stream)
        )

    def join(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        """Triton gives one response for the nth elements of all streams, whoever wrote them."""
        if len({split_source(tensor.source)[0] for tensor in streams.values()}) == 1:
            return streams
        name = unique("response", [INPUTS, *self._modules])
        self._modules[name] = {
            "python": f"{edges.__name__}:{edges.Join.__name__}",
            INPUTS: {port: tensor.source for port, tensor in streams.items()},
            "for_each": list(streams),
            "outputs": {port: tensor.port.declaration() for port, tensor in streams.items()},
            "check_outputs": False,
        }
        return {
            port: replace(tensor, source=source_of(name, port), can_stray=True)
            for port, tensor in streams.items()
        }

    def _add(
        self,
        stem: str,
        function: Callable[..., object],
        args: dict[str, Any],
        result: Tensor,
        inputs: dict[str, str] | None = None,
    ) -> Tensor:
        """`result` still has the source that the module is to read."""
        # The others are skipped when their input is absent.
        optional = function is edges.admit and result.port.optional
        name = unique(stem, [INPUTS, *self._modules])
        self._modules[name] = {
            "python": f"{edges.__name__}:{function.__name__}",
            "args": args,
            INPUTS: {"value": result.source} | (inputs or {}),
            "outputs": {"value": replace(result.port, optional=optional).declaration()},
        } | ({"check_outputs": False} if result.can_stray else {})
        if result.stream:
            self._modules[name]["for_each"] = ["value"]
        return replace(result, source=source_of(name, "value"))


def unique(name: str, taken: Collection[str]) -> str:
    """`name`, made fit for a module or a file."""
    stem = name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name


def _conversion(before: Port, after: Port) -> dict[str, Any]:
    args: dict[str, Any] = {}
    if before.shape != after.shape:
        args |= {"shape": before.shape, "reshape": after.shape}
    if before.dtype != after.dtype:
        args["dtype"] = after.dtype
    return args


def _implies(given: Port, wanted: Port) -> bool:
    if given.optional and not wanted.optional:
        return False
    if given.shape is None or wanted.shape is None:
        return True
    return len(given.shape) == len(wanted.shape) and all(
        axis in (-1, size) for size, axis in zip(given.shape, wanted.shape, strict=True)
    )
