"""What a fused module is made of, and what follows from that without reading a model.

In the fused graph every value of module M is named `M.NAME`, so an output's name is its source.
Module names hold no dot, which keeps these apart, and leaves names that start with a dot to us.
"""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from ....scheduler.graph import ModuleSpec, source_of, split_source
from ....scheduler.linking.tensor_types import is_fixed
from ....scheduler.signature import Signature, TensorType, fits

Shape = tuple[int | str, ...]


class Part(Struct, frozen=True):
    """One of the modules in a fused module."""

    spec: ModuleSpec
    signature: Signature
    # The source of each bound input.
    inputs: dict[str, str]


class Recipe(Struct, frozen=True):
    """The parts of a fused module, and how they are connected."""

    # In dependency order.
    parts: dict[str, Part]
    outputs: tuple[str, ...]
    # The folder to use if the compile cache is read-only.
    spare_folder: str

    def is_inside(self, source: str) -> bool:
        return split_source(source)[0] in self.parts

    def needed_for(self, outputs: Iterable[str]) -> list[str]:
        """The parts that `outputs` depend on, in order."""
        needed = {split_source(source)[0] for source in outputs}
        for name, part in reversed(self.parts.items()):
            if name in needed:
                needed.update(split_source(source)[0] for source in part.inputs.values())
        return [name for name in self.parts if name in needed]

    def bindings(self) -> Iterator[tuple[str, str, TensorType]]:
        """Each bound input of a needed part: the part, the source, and the type it must have."""
        for name in self.needed_for(self.outputs):
            part = self.parts[name]
            for port, source in part.inputs.items():
                yield name, source, part.signature.inputs[port]

    def output_type(self, source: str) -> TensorType:
        name, port = split_source(source)
        return self.parts[name].signature.outputs[port]

    def module_signature(self) -> Signature:
        """The ports that the worker sees.

        Inputs accept any type, so that a wrong one reaches the instance, which can name the right
        part. An input that only some outputs need is optional: its absence must not skip the
        others.
        """
        requires: dict[str, set[str]] = {}
        outside: dict[str, None] = {}
        for name, source, kind in self.bindings():
            if not self.is_inside(source):
                outside[source] = None
            if not kind.optional:
                found = (
                    requires.get(split_source(source)[0], set())
                    if self.is_inside(source)
                    else {source}
                )
                requires.setdefault(name, set()).update(found)
        needs = {source: requires.get(split_source(source)[0], set()) for source in self.outputs}
        always = set.intersection(*needs.values())
        graph = self.graph_signature()
        return Signature(
            {source: TensorType(optional=source not in always) for source in outside},
            {
                source: replace(kind, optional=kind.optional or needs[source] != always)
                for source, kind in graph.outputs.items()
            },
            accepts_params=any(part.signature.accepts_params for part in self.parts.values()),
        )

    def graph_signature(self) -> Signature:
        """The ports of the fused graph. An output's axes are named after the inputs they equal."""
        inputs: dict[str, TensorType] = {}
        # What each part's own axis names stand for.
        axes: dict[str, dict[int | str, int | str]] = {name: {} for name in self.parts}

        def renamed(source: str) -> TensorType:
            name, kind = split_source(source)[0], self.output_type(source)
            if not kind.shape:
                return kind
            shape = (
                axes[name].get(a, source_of(name, a)) if isinstance(a, str) else a
                for a in kind.shape
            )
            return replace(kind, shape=tuple(shape))

        for name, source, kind in self.bindings():
            if self.is_inside(source):
                given = renamed(source)
            else:
                given = inputs.setdefault(source, _as_graph_input(name, source, kind))
            for own, outer in zip(kind.shape or (), given.shape or (), strict=False):
                # Only a name: the worker would enforce a size, and the declared one may be wrong.
                if isinstance(own, str) and isinstance(outer, str):
                    first = axes[name].setdefault(own, outer)
                    if first != outer and (kind.shape or ()).count(own) > 1:
                        axes[name][own] = -1
        return Signature(inputs, {source: renamed(source) for source in self.outputs})

    def shape_checks(self) -> dict[str, list[Shape]]:
        """The shapes that a worker would check between the parts, and that nothing guarantees."""
        inputs = self.graph_signature().inputs
        checks: dict[str, list[Shape]] = {}
        for _, source, kind in self.bindings():
            # ONNX Runtime checks the shapes of a graph's inputs, unless they are scalars.
            known = (
                self.output_type(source).shape
                if self.is_inside(source)
                else inputs[source].shape or None
            )
            if kind.shape is None or kind.sequence:
                continue
            if known is None or not fits(known, kind.shape):
                checks.setdefault(source, []).append(kind.shape)
        for name in self.needed_for(self.outputs):
            for port, kind in self.parts[name].spec.outputs.items():
                source = source_of(name, port)
                if kind.shape is not None and not self.output_type(source).sequence:
                    checks.setdefault(source, []).append(kind.shape)
        return checks


def shape_output(source: str) -> str:
    """The extra output of the fused graph that holds the shape of `source`."""
    return f".shape.{source}"


def _as_graph_input(reader: str, source: str, kind: TensorType) -> TensorType:
    """The input type of the first part that reads the tensor.

    The optimiser assumes that axes with the same name are equal, so a name is kept only if that
    part uses it for one axis of the tensor.
    """
    shape = kind.shape and tuple(
        axis
        if is_fixed(axis)
        else source_of(reader, axis)
        if isinstance(axis, str) and kind.shape.count(axis) == 1
        else f".{source}.{index}"
        for index, axis in enumerate(kind.shape)
    )
    return replace(kind, shape=shape, optional=False)
