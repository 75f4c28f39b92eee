"""Names the ports of a model that takes and gives its values by position."""

from collections.abc import Callable, Sequence
from typing import Any

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import Signature

# From a value for each input of the signature, None where it is absent, to the outputs by name.
Forward = Callable[[list[Any]], dict[str, Any]]


def input_names(signature: Signature, spec: ModuleSpec) -> list[str]:
    """`options.inputs` renames the first inputs, unless it holds only the model's own names."""
    own, given = list(signature.inputs), spec.options.get("inputs", [])
    if set(given) <= set(own):
        return own
    if len(given) > len(own):
        raise ConfigError(
            f"`options.inputs` has {len(given)} names, but the model takes: {', '.join(own)}"
        )
    return distinct([*given, *own[len(given) :]], "inputs")


def output_names(count: int, spec: ModuleSpec) -> list[str]:
    """For results with no names of their own."""
    if all(name.isdecimal() for name in spec.outputs):
        return [str(index) for index in range(count)]
    if len(spec.outputs) != count:
        raise ConfigError(
            f"the model gives {count} output(s) by position, but `outputs` has "
            f"{len(spec.outputs)}; name them all in order, or use their numbers, from 0"
        )
    return list(spec.outputs)


def distinct(names: Sequence[str], what: str) -> list[str]:
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"two of the model's {what} would be named {name!r}")
    return list(names)
