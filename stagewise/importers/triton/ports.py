"""A Triton model's inputs and outputs, as its configuration declares them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

DTYPES = {
    "TYPE_BOOL": "bool",
    **{
        f"TYPE_{kind.upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)
    },
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_BF16": "bfloat16",
    "TYPE_STRING": "bytes",
}


@dataclass(frozen=True)
class Port:
    """One input or output. `None` is what the configuration does not say."""

    dtype: str | None = None
    # Both start with the batch axis, which Triton's `dims` leave out. `shape` is what the
    # model's caller sees, and `reshaped`, where it differs, what the model does.
    shape: tuple[int, ...] | None = None
    reshaped: tuple[int, ...] | None = None
    batched: bool = False
    optional: bool = False

    @property
    def dims(self) -> tuple[int, ...] | None:
        return self.shape[1:] if self.shape and self.batched else self.shape

    @property
    def inside(self) -> "Port":
        return self if self.reshaped is None else replace(self, shape=self.reshaped, reshaped=None)

    def declaration(self, batch_axis: str | int = -1) -> dict[str, Any]:
        """The port's type as a pipeline file writes it."""
        declared: dict[str, Any] = {"dtype": self.dtype} if self.dtype else {}
        if self.shape is not None:
            declared["shape"] = [batch_axis, *self.shape[1:]] if self.batched else self.shape
        return declared | ({"optional": True} if self.optional else {})


def read_ports(config: Mapping[str, Any], side: str) -> dict[str, Port]:
    """The `input` or `output` ports of a configuration in its JSON form."""
    batch = (-1,) if config["max_batch_size"] > 0 else ()
    ports = {}
    for entry in config[side]:
        shape = (*batch, *entry["dims"]) if entry.get("dims") else None
        reshaped = (*batch, *entry["reshape"].get("shape", ())) if "reshape" in entry else None
        ports[entry["name"]] = Port(
            DTYPES.get(entry.get("data_type")),
            shape,
            None if reshaped == shape else reshaped,
            batched=bool(batch),
            optional=bool(entry.get("optional")),
        )
    return ports


def can_match(one: Sequence[int] | None, other: Sequence[int] | None) -> bool:
    """Whether one tensor could have both shapes."""
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(
        a == b or -1 in (a, b) for a, b in zip(one, other, strict=True)
    )
