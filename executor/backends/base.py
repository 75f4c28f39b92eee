"""The interface between Stagewise and a module kind.

A package adds a kind by naming a `Backend` subclass in the entry point group `stagewise.backends`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from msgspec.structs import replace

from ...scheduler.errors import InputError
from ...scheduler.graph import Device, ModuleSpec, Traits
from ...scheduler.signature import Signature
from ..tensors.arrays import Array, Data

# A folder of stage files; a model with its external data; or a file or folder, just as it is.
PathKind = Literal["code", "model", "data"]
# Gives the path to use on a cluster's node in place of one on the server.
Move = Callable[[PathKind, str], str]


@dataclass(frozen=True)
class Resources:
    """What one replica may use."""

    threads: int = 1
    device: str = "cpu"
    # How many calls the module gets at once.
    calls: int = 1


@dataclass(frozen=True)
class SessionState:
    """What a module with `stateful: session` has of one session."""

    id: str
    state: dict[str, Any]


class Call:
    """What a backend may want to know about the call in hand."""

    # If not 0, nothing else is running, and the call may use this many threads.
    lone_threads = 0
    # For a module with `stateful: session`.
    session: SessionState | None = None
    # Its request is the last of that session. A session may also end between requests.
    ends_session = False
    # Other calls run beside it, and it has no side effects, so a cancel may end it at any point.
    may_be_interrupted = False
    # A generator that sets this before each `yield` is not run again from its start after a death.
    # It gets those of the delivered elements, joined, as `resumes_from`, and gives the rest.
    checkpoint: bytes | None = None
    resumes_from = b""
    # For the stats: what a generator's instance holds for all of its calls.
    cache_bytes = 0
    # The module's `Backend.tensor_device`, and the outputs that a later module would read there.
    device: Device | None = None
    device_outputs: tuple[str, ...] = ()

    def __init__(self, outputs: tuple[str, ...], deadline: float | None = None) -> None:
        # The outputs that someone reads. Others may be left out.
        self.outputs = outputs
        # On the clock of `time.monotonic`.
        self.deadline = deadline

    def allocate(self, output: str, dtype: str, shape: tuple[int, ...]) -> Array | None:
        """Shared memory to compute `output` into and return, where that saves a copy."""
        return None

    def cancelled(self) -> bool:
        """Whether nobody wants the result any more."""
        return False

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """For concurrent backends: `callback` runs, on any thread, once the result is unwanted."""

    def begin(self) -> None:
        """With the trait `batches_steps`: its wait for a place is over, so its timeout starts."""


class Instance(ABC):
    """A loaded module, in one replica."""

    # True if the instance never writes to an array after returning it, which spares a copy.
    gives_up_outputs: ClassVar[bool] = False
    # True if it takes a json input as a scalar array of its UTF-8 text, not as Python data.
    takes_json_text: ClassVar[bool] = False

    @abstractmethod
    def run(self, inputs: Mapping[str, Data], call: Call) -> Any:
        """Outputs by name. Inputs are read-only, and absent ones are left out.

        Lists and scalars are converted to the signature's types, and arrays are checked against
        them. An optional output may be None. If the signature `yields`, it returns an iterator of
        such mappings. An `iterate` input is an iterator.
        """

    def set_params(self, params: Mapping[str, Array]) -> None:
        """Raises InputError, having changed nothing, if `params` do not fit."""
        raise InputError("this kind of module has no parameters")

    def close_state(self, value: Any) -> None:
        """Closes a value of a session's state, at the session's end."""
        value.close()

    def close(self) -> None:  # noqa: B027 - most instances have nothing to close
        """Called once, when the replica stops in good order."""


class Backend(ABC):
    """A module kind. Its methods report a user's mistake by raising ConfigError."""

    # How many calls an instance takes at once, each on a thread. More than one is for kinds
    # that wait instead of computing, or that have the trait `batches_steps`.
    concurrency: ClassVar[int] = 1

    # The next two, and the methods after `tensor_device`, serve the built-in kinds, and may change.
    traits: ClassVar[Traits] = Traits()
    # The keys of a mapping `target` that are text, even where they look like numbers.
    text_keys: ClassVar[tuple[str, ...]] = ()

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        """Checks the form of `spec.target` and makes its paths local. Runs no user code."""
        return spec

    @abstractmethod
    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        """The module's ports. In parallel mode this runs in a short-lived process."""

    @abstractmethod
    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        """Makes the module ready to run. Called once in each replica."""

    def tensor_device(self, spec: ModuleSpec, resources: Resources) -> Device | None:
        """The DLPack device on which the module takes and gives tensors, as well as arrays.

        The planner asks too, so this imports nothing heavy.
        """
        return None

    def warnings_for(self, spec: ModuleSpec) -> list[str]:
        """What is probably a mistake in a spec that `locate` has returned."""
        return []

    def relocate(self, spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
        """The spec with each of its paths passed through `move`."""
        spec = replace(spec, files={name: move("data", path) for name, path in spec.files.items()})
        if isinstance(spec.target, str) and os.path.isabs(spec.target):
            return replace(spec, target=move("data", spec.target))
        return spec

    def content_of(self, signature: Signature) -> bytes:
        """Stands for the code or model that was inspected, and is equal as long as that is."""
        return signature.snapshot

    def on_cpu(self, spec: ModuleSpec) -> ModuleSpec:
        """The spec without whatever asks for another device: an equal one, if nothing does."""
        return spec
