"""The models in a Triton model repository: their configuration, ports and versions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...scheduler.errors import ConfigError
from ...scheduler.signature import suggestion
from .configuration import read_config
from .pbtxt import Message
from .ports import DTYPES, Port, read_ports

_BACKENDS = {
    "onnxruntime_onnx": "onnxruntime",
    "pytorch_libtorch": "pytorch",
    "tensorrt_plan": "tensorrt",
}
_FILES = {
    "onnxruntime": "model.onnx",
    "openvino": "model.xml",
    "pytorch": "model.pt",
    "python": "model.py",
}


class Model:
    """One folder of the repository."""

    def __init__(self, folder: Path) -> None:
        self.name, self.folder = folder.name, folder
        self.config = config = read_config(folder)
        config.dismiss("name", "version_policy")
        self.max_batch_size = config.get("max_batch_size", 0)
        self.batches_dynamically = "dynamic_batching" in config
        self.has_sequences = "sequence_batching" in config
        self.is_decoupled = config.child("model_transaction_policy").get("decoupled", False)
        self.inputs, self.outputs = self._ports("input"), self._ports("output")
        # Why the model could not be asked for the rest of its configuration.
        self.why_incomplete = ""
        self.versions = sorted(
            int(path.name)
            for path in folder.iterdir()
            if path.is_dir() and path.name.isascii() and path.name.isdigit()
        )
        self._filename = config.get("default_model_filename", "")
        platform = config.get("platform", "")
        self.backend = config.get("backend", "") or _BACKENDS.get(platform, platform)
        self.backend = self.backend or self._guess_backend()

    def served_versions(self) -> list[int]:
        """Those that the model's policy chooses, oldest first."""
        policy = self.config.child("version_policy")
        count = (
            len(self.versions) if "all" in policy else policy.child("latest").get("num_versions", 1)
        )
        return (
            sorted(policy.child("specific").all("versions", int)) or self.versions[-count:] or [1]
        )

    def file(self, version: int = -1) -> Path:
        """Of that version, or for -1 of the newest that is served."""
        if version == -1:
            version = self.served_versions()[-1]
        if version not in self.versions:
            found = ", ".join(map(str, self.versions)) or "none"
            raise ConfigError(f"{self.folder} has no version {version}; it has: {found}")
        usual = _FILES[self.backend]
        path = self.folder / str(version) / (self._filename or usual)
        # An ONNX model with external weights is a folder.
        path = path / usual if path.is_dir() else path
        if not path.is_file():
            raise ConfigError(f"model {self.name!r} needs {path}, which does not exist")
        return path

    def _ports(self, side: str) -> dict[str, Port]:
        entries = [_read_port(entry) for entry in self.config.all(side, Message)]
        return read_ports({"max_batch_size": self.max_batch_size, side: entries}, side)

    def _guess_backend(self) -> str:
        """As Triton does, where the configuration does not say."""
        if "ensemble_scheduling" in self.config:
            return "ensemble"
        for backend, name in _FILES.items():
            if self._filename.endswith(Path(name).suffix) or any(self.folder.glob(f"*/{name}")):
                return backend
        return "unknown"


class Repository:
    """Reads each model when it is first asked for, and has `complete` finish it."""

    def __init__(self, folder: Path, complete: Callable[[Model], None]) -> None:
        self._complete = complete
        try:
            self._names = sorted(path.name for path in folder.iterdir() if path.is_dir())
        except OSError as error:
            raise ConfigError(f"cannot read the repository {folder}: {error.strerror}") from None
        self.folder = folder
        # Those that were asked for.
        self.models: dict[str, Model] = {}

    def find(self, name: str, location: str = "") -> Model:
        if name not in self._names:
            raise ConfigError(
                f"{location or self.folder}: there is no model {name!r}; "
                f"the repository has: {', '.join(self._names) or 'none'}"
                + suggestion(name, self._names)
            )
        if name not in self.models:
            self.models[name] = Model(self.folder / name)
            self._complete(self.models[name])
        return self.models[name]


def _read_port(entry: Message) -> dict[str, Any]:
    name, dtype, dims = entry.get("name", ""), entry.get("data_type", ""), entry.all("dims", int)
    if not name:
        raise ConfigError(f"{entry.location}: an input or output has no name")
    if dtype and dtype not in DTYPES:
        raise ConfigError(f"{entry.location}: {name!r} has an unknown data_type, {dtype}")
    # Only a hint to clients.
    entry.dismiss("format")
    port = {
        "name": name,
        "data_type": dtype,
        "dims": dims,
        "optional": entry.get("optional", False),
    }
    if "reshape" not in entry:
        return port
    shape = entry.child("reshape").all("shape", int)
    if not dims or dims.count(-1) != shape.count(-1):
        raise ConfigError(f"{entry.location}: the reshape of {name!r} does not fit its dims")
    return port | {"reshape": {"shape": shape}}
