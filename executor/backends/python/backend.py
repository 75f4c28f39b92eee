"""Finds a user's function or class, and reads a signature from its parameters."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from inspect import Parameter
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ANY_DEVICE, Device, ModuleSpec, Traits
from ....scheduler.signature import Signature, TensorType, suggestion
from ...system.files import resolve_file
from ..base import Backend, Instance, Move, Resources
from ..devices import check_device, module_device, share_with_threads
from .imports import Folder, public_text
from .instance import PythonInstance
from .names import owner_of
from .snapshot import Snapshot, kept_folders

_PACKAGE_FOLDER = os.path.dirname(__file__)
# An annotation may name something that is imported only for a type checker.
_UNEVALUATED: dict[str, Any] = {}
if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED["annotation_format"] = Format.STRING


class PythonBackend(Backend):
    traits = Traits(
        outputs_are_declared=True,
        params_advice="a Python module needs to be a class with a `set_params` method",
    )

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        source, name = _split_target(spec.target)
        if spec.options:
            raise ConfigError("a Python module takes `args`, not `options`")
        if both := sorted(spec.args.keys() & spec.files.keys()):
            raise ConfigError(f"{both[0]!r} is in both `args` and `files`")
        if not source.endswith(".py"):
            return spec
        return replace(spec, target=f"{resolve_file(source, spec.folder)}:{name}")

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        folder, module, target = _import_target(spec, resources.device)
        name = _split_target(spec.target)[1]
        given = {**spec.args, **spec.files}
        if inspect.isclass(target):
            built_with = _Parameters(name, target)
            called_with = _call_parameters(name, target)
            problems = built_with.unknown(spec) + built_with.missing(given)
            given = {}
        else:
            is_network = _calls_forward(type(target))
            called_with = _Parameters(name, target.forward if is_network else target)
            problems = called_with.unknown(spec) + [
                f"{port!r} is both an input and in `{_section(port, spec)}`"
                for port in spec.inputs
                if port in given
            ]
        if problems:
            raise ConfigError("\n".join(problems))
        inputs = {
            port: TensorType(optional=has_default)
            for port, has_default in called_with.named.items()
            if port not in given
        }
        if called_with.takes_any:
            other = TensorType(optional=getattr(target, "inputs_are_optional", False) is True)
            inputs |= {port: other for port in spec.inputs if port not in inputs}
        accepts_params = callable(getattr(target, "set_params", None))
        snapshot = folder.snapshot(_directory_of(spec), module)
        if inspect.isclass(target) and hasattr(target, "_kept_files"):
            places = target._kept_files({**spec.args, **spec.files}).items()
            others = {key: Folder.at(path).keep(path, files) for key, (path, files) in places}
            snapshot = replace(snapshot, others=others)
        return Signature(
            inputs,
            dict(spec.outputs),
            accepts_params=accepts_params,
            snapshot=snapshot.encode(),
            yields=called_with.yields,
            is_async=called_with.is_async,
        )

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        device = resources.device
        share_with_threads(device)
        snapshot = Snapshot.decode(signature.snapshot) if signature.snapshot else None
        folder, _, target = _import_target(spec, device, snapshot)
        given = {**spec.args, **spec.files}
        if not inspect.isclass(target):
            return PythonInstance(spec.name, signature, folder, target, given, device, owned=False)
        token = kept_folders.set(snapshot.others if snapshot else {})
        try:
            with folder:
                built = _on(device, lambda: target(**given))
        except (Exception, SystemExit) as error:
            raise ConfigError(f"cannot build {target.__name__}: {_describe(error)}") from error
        finally:
            kept_folders.reset(token)
        return PythonInstance(spec.name, signature, folder, built, {}, device, owned=True)

    def content_of(self, signature: Signature) -> bytes:
        return signature.snapshot and Snapshot.decode(signature.snapshot).content()

    def tensor_device(self, spec: ModuleSpec, resources: Resources) -> Device | None:
        return ANY_DEVICE if spec.device_tensors else None

    def relocate(self, spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
        spec = replace(spec, files={name: move("data", path) for name, path in spec.files.items()})
        source = spec.target.rpartition(":")[0]
        if source.endswith(".py"):
            folder = os.path.dirname(source)
            return replace(spec, target=move("code", folder) + spec.target.removeprefix(folder))
        is_installed = not Snapshot.decode(signature.snapshot).sources
        return spec if is_installed else replace(spec, folder=move("code", spec.folder))


class _Parameters:
    """What a callable takes by keyword."""

    def __init__(
        self, label: str, function: Callable[..., Any], *, skip_self: bool = False
    ) -> None:
        codes = (function, getattr(function, "__call__", None))  # noqa: B004 - an object's method
        is_async_generator = any(map(inspect.isasyncgenfunction, codes))
        self.yields = is_async_generator or any(map(inspect.isgeneratorfunction, codes))
        self.is_async = is_async_generator or any(map(inspect.iscoroutinefunction, codes))
        try:
            parameters = list(inspect.signature(function, **_UNEVALUATED).parameters.values())
        except (TypeError, ValueError):  # Compiled code need not say.
            parameters = [Parameter("keywords", Parameter.VAR_KEYWORD)]
        if skip_self and parameters and parameters[0].kind < Parameter.VAR_POSITIONAL:
            del parameters[0]
        self.label = label
        self.takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters)
        # Whether each has a default.
        self.named: dict[str, bool] = {}
        for each in parameters:
            if each.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                self.named[each.name] = each.default is not Parameter.empty
            elif each.kind is Parameter.POSITIONAL_ONLY and each.default is Parameter.empty:
                raise ConfigError(
                    f"{label} takes {each.name!r} only by position, but a module is called with "
                    "keywords; wrap it in a function of your own"
                )

    def unknown(self, spec: ModuleSpec) -> list[str]:
        problems = []
        for name in () if self.takes_any else (*spec.args, *spec.files):
            if name not in self.named:
                text = (
                    f"`{_section(name, spec)}` has {name!r}, which {self.label} does not take; "
                    f"it takes: {', '.join(self.named) or 'nothing'}"
                )
                problems.append(text + suggestion(name, self.named))
        return problems

    def missing(self, given: dict[str, Any]) -> list[str]:
        return [
            f"{self.label} needs {name!r}; give it in `args` or `files`"
            for name, has_default in self.named.items()
            if not has_default and name not in given
        ]


def _call_parameters(name: str, cls: type) -> _Parameters:
    called = "forward" if _calls_forward(cls) else "__call__"
    method = next((vars(base)[called] for base in cls.__mro__ if called in vars(base)), None)
    if method is None:
        raise ConfigError(f"class {name} has no __call__ method to take its inputs")
    function = method.__func__ if isinstance(method, staticmethod | classmethod) else method
    return _Parameters(f"{name}.{called}", function, skip_self=not isinstance(method, staticmethod))


def _calls_forward(cls: type) -> bool:
    """Whether it is a torch module, whose `__call__` hands anything on to its own `forward`."""
    base = getattr(sys.modules.get("torch.nn"), "Module", None)
    if base is None or not issubclass(cls, base) or cls.__call__ is not base.__call__:
        return False
    # Otherwise each object gets its own, as in TorchScript.
    forward = inspect.getattr_static(cls, "forward")
    return inspect.isfunction(forward) and forward is not base.forward


def _section(name: str, spec: ModuleSpec) -> str:
    return "args" if name in spec.args else "files"


def _split_target(target: object) -> tuple[str, str]:
    source, _, name = target.rpartition(":") if isinstance(target, str) else ("", "", "")
    if not _is_dotted(name) or not (source.endswith(".py") or _is_dotted(source)):
        raise ConfigError(f"`python` must be file.py:name or package.module:name, not {target!r}")
    if source == "__main__":
        raise ConfigError(
            f"{target!r} names the running script or notebook, which workers do not have; "
            f"move {name} to a file and write FILE.py:{name}"
        )
    return source, name


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _directory_of(spec: ModuleSpec) -> str:
    source = _split_target(spec.target)[0]
    return os.path.dirname(os.path.join(spec.folder, source))


def _on(device: str, action: Callable[[], Any]) -> Any:
    token = module_device.set(device)
    try:
        return action()
    finally:
        module_device.reset(token)


def _import_target(
    spec: ModuleSpec, device: str, snapshot: Snapshot | None = None
) -> tuple[Folder, ModuleType, Any]:
    check_device(device)
    source, name = _split_target(spec.target)
    shown = os.path.basename(source)
    folder = Folder.at(_directory_of(spec), snapshot)
    importer = folder.import_file if source.endswith(".py") else folder.import_name
    try:
        found = module = _on(device, lambda: importer(shown))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"cannot import {shown}: {_describe(error)}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            known = [
                key for key, value in inspect.getmembers_static(found, callable) if key[0] != "_"
            ]
            raise ConfigError(f"{shown} has no {name!r}{suggestion(part, known)}")
        found = getattr(found, part)
    if not callable(found):
        raise ConfigError(f"{shown}:{name} is {type(found).__name__}, not a function or a class")
    return folder, module, found


def _describe(error: BaseException) -> str:
    """The error on one line, with the deepest place in the user's own files that led to it."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith((_PACKAGE_FOLDER, "<"))
        and not str(frame.f_globals.get("__name__")).startswith("importlib")
    ]
    own = [(frame, line) for frame, line in frames if owner_of(frame)]
    text = public_text(f"{type(error).__name__}: {error}")
    if not frames:
        return text
    frame, line = (own or frames)[-1]
    return f"{frame.f_code.co_filename}:{line}: {text}"
