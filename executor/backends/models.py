"""What the kinds share that run one model file on a runtime from an extra."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from msgspec.structs import replace

from ...scheduler.errors import ConfigError, InputError
from ...scheduler.graph import ModuleSpec
from ...scheduler.signature import TensorType
from ..system.files import changed_since_load, resolve_file
from ..tensors.arrays import Data
from ..tensors.device import conform_input
from .cache import Cache
from .onnx.model_file import check_file


def require_extra(kind: str) -> None:
    """The kind, its extra and its runtime's package have one name."""
    if find_spec(kind) is None:
        raise ConfigError(f"`{kind}` needs the extra: pip install 'stagewise[{kind}]'")


def locate_model(spec: ModuleSpec, options: tuple[str, ...]) -> ModuleSpec:
    """The spec with a local path, if it has no other `options` than these."""
    if not isinstance(spec.target, str):
        raise ConfigError(f"`{spec.kind}` must be the path of a model, not {spec.target!r}")
    if spec.args or spec.files:
        raise ConfigError(f"a `{spec.kind}` module takes no `args` or `files`")
    for key in spec.options:
        if key not in options:
            raise ConfigError(f"`{spec.kind}` has no option {key!r}; it has: {', '.join(options)}")
    path = resolve_file(spec.target, spec.folder)
    check_file(path)
    return replace(spec, target=path)


def check_unchanged(path: str, digest: str) -> None:
    """A replica that starts late must not run another model than the others do."""
    if not Cache().is_unchanged(path, digest):
        raise ConfigError(changed_since_load(path))


def checked_inputs(inputs: Mapping[str, Data], ports: Mapping[str, TensorType]) -> dict[str, Data]:
    """The inputs that are present, in the ports' order."""
    checked = {}
    for name, port in ports.items():
        if name in inputs:
            checked[name] = conform_input(inputs[name], port, name)
        elif not port.optional:
            raise InputError(f"input {name!r} ({port}) is missing")
    return checked


def by_position(names: Collection[str], results: Sequence[Any]) -> dict[str, Any]:
    """`names` are those of all the results in order, or the numbers of some."""
    if all(name.isdecimal() for name in names):
        return {str(index): result for index, result in enumerate(results)}
    if len(results) != len(names):
        raise InputError(f"it gave {len(results)} tensors for {len(names)} outputs")
    return dict(zip(names, results, strict=True))


def _with_its_type(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


@contextmanager
def reading(path: str, reason_of: Callable[[Exception], str] = _with_its_type) -> Iterator[None]:
    """Turns a runtime's errors into ConfigError."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"cannot load {path}: {reason_of(error)}") from error
