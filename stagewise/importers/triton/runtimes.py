"""How Triton's PyTorch and OpenVINO backends match a configuration with a model's own ports."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...executor.backends.models import reading
from ...executor.backends.openvino import runtime
from .ports import Port


def positions(names: Collection[str]) -> dict[str, int]:
    """For TorchScript: the numbers, if all names are like INPUT__0, or else the order listed."""
    numbers = {name: name.partition("__")[2] for name in names}
    if all(number.isdecimal() for number in numbers.values()):
        return {name: int(number) for name, number in numbers.items()}
    return {name: position for position, name in enumerate(names)}


class IrPorts:
    """The ports of an OpenVINO model. Raises ConfigError if it, or OpenVINO, cannot be loaded."""

    def __init__(self, path: Path) -> None:
        with reading(str(path), runtime.reason_of):
            model = runtime.core().read_model(path)
        signature = runtime.read_signature(model)
        self.keeps_state = bool(model.get_variables())
        self.inputs, self.outputs = (
            {name: Port(port.dtype, _sizes(port.shape)) for name, port in side.items()}
            for side in (signature.inputs, signature.outputs)
        )
        # A port may have several names, of which its module knows one.
        self.input_names = _aliases(self.inputs, model.inputs)
        self.output_names = _aliases(self.outputs, model.outputs)


def _sizes(shape: tuple[int | str, ...] | None) -> tuple[int, ...] | None:
    return None if shape is None else tuple(map(int, shape))


def _aliases(names: Collection[str], ports: list[Any]) -> dict[str, str]:
    pairs = zip(names, ports, strict=True)
    return {alias: name for name, port in pairs for alias in port.get_names()}
