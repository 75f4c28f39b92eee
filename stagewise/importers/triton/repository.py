"""The models in a Triton model repository: their configuration, ports and versions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...scheduler.errors import ConfigError
from ...scheduler.signature import closest
from .pbtxt import Message, parse

CONFIG_FILE = "config.pbtxt"
DTYPES = {
    "TYPE_BOOL": "bool",
    **{
        f"TYPE_{kind.upper()}{n}": f"{kind}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)
    },
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_BF16": "bfloat16",
    "TYPE_STRING": "bytes",
}
_BACKENDS = {"onnxruntime_onnx": "onnxruntime", "tensorrt_plan": "tensorrt"}
_FILES = {"onnxruntime": "model.onnx", "python": "model.py"}


@dataclass(frozen=True)
class Port:
    dtype: str | None
    # Both start with the batch axis, which Triton's `dims` leave out. `shape` is what the
    # ensemble sees, and `reshaped`, where it differs, what the model does.
    shape: tuple[int, ...] | None
    reshaped: tuple[int, ...] | None
    batched: bool
    optional: bool

    def declaration(self, batch_axis: str | int = -1) -> dict[str, Any]:
        """The port as a pipeline file writes it."""
        declared: dict[str, Any] = {"dtype": self.dtype} if self.dtype else {}
        if self.shape is not None:
            declared["shape"] = [batch_axis, *self.shape[1:]] if self.batched else self.shape
        return declared | ({"optional": True} if self.optional else {})


class Model:
    def __init__(self, folder: Path) -> None:
        self.name, self.folder = folder.name, folder
        self.config = config = read_config(folder)
        config.dismiss("name", "version_policy")
        self.max_batch_size = config.get("max_batch_size", 0)
        self.inputs = dict(map(self._port, config.all("input", Message)))
        self.outputs = dict(map(self._port, config.all("output", Message)))
        self.versions = sorted(
            int(path.name)
            for path in folder.iterdir()
            if path.is_dir() and path.name.isascii() and path.name.isdigit()
        )
        self._filename = config.get("default_model_filename", "")
        platform = config.get("platform", "")
        self.backend = config.get("backend", "") or _BACKENDS.get(platform, platform)
        self.backend = self.backend or self._guess_backend()

    def version(self, wanted: int) -> int:
        """`wanted`, or for -1 the newest version that the model's policy serves."""
        if wanted == -1:
            served = self.config.child("version_policy").child("specific").all("versions", int)
            wanted = max(served or self.versions, default=1)
        if wanted not in self.versions:
            found = ", ".join(map(str, self.versions)) or "none"
            raise ConfigError(f"{self.folder} has no version {wanted}; it has: {found}")
        return wanted

    def file(self, version: int) -> Path:
        usual = _FILES[self.backend]
        path = self.folder / str(version) / (self._filename or usual)
        # An ONNX model with external weights is a folder.
        path = path / usual if path.is_dir() else path
        if not path.is_file():
            raise ConfigError(f"model {self.name!r} needs {path}, which does not exist")
        return path

    def _port(self, entry: Message) -> tuple[str, Port]:
        name, dtype = entry.get("name", ""), entry.get("data_type", "")
        if not name:
            raise ConfigError(f"{entry.location}: an input or output has no name")
        if dtype and dtype not in DTYPES:
            raise ConfigError(f"{entry.location}: {name!r} has an unknown data_type, {dtype}")
        batch = (-1,) if self.max_batch_size > 0 else ()
        shape = (*batch, *entry.all("dims", int)) if "dims" in entry else None
        reshaped = (*batch, *entry.child("reshape").all("shape", int))
        if "reshape" in entry and (shape is None or shape.count(-1) != reshaped.count(-1)):
            raise ConfigError(f"{entry.location}: the reshape of {name!r} does not fit its dims")
        # Only a hint to clients.
        entry.dismiss("format")
        return name, Port(
            DTYPES.get(dtype),
            shape,
            reshaped if "reshape" in entry and reshaped != shape else None,
            batched=bool(batch),
            optional=entry.get("optional", False),
        )

    def _guess_backend(self) -> str:
        """As Triton does, where the configuration does not say."""
        if "ensemble_scheduling" in self.config:
            return "ensemble"
        for backend, name in _FILES.items():
            if self._filename.endswith(Path(name).suffix) or any(self.folder.glob(f"*/{name}")):
                return backend
        return "unknown"


class Repository:
    def __init__(self, folder: Path) -> None:
        try:
            self._names = sorted(path.name for path in folder.iterdir() if path.is_dir())
        except OSError as error:
            raise ConfigError(f"cannot read the repository {folder}: {error.strerror}") from None
        self.folder = folder
        # Those that were asked for.
        self.models: dict[str, Model] = {}

    def find(self, name: str, location: str = "") -> Model:
        if name not in self._names:
            guess = closest(name, self._names)
            raise ConfigError(
                f"{location or self.folder}: there is no model {name!r}; "
                f"the repository has: {', '.join(self._names) or 'none'}"
                + (f"; did you mean {guess!r}?" if guess else "")
            )
        if name not in self.models:
            self.models[name] = Model(self.folder / name)
        return self.models[name]


def read_config(folder: Path) -> Message:
    """A model may have no configuration, and leave it to its backend."""
    path = folder / CONFIG_FILE
    try:
        return parse(path.read_text(encoding="utf-8-sig", errors="replace"), str(path))
    except FileNotFoundError:
        return Message(str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
