"""What Triton's sequence batcher gives a model, for a module with `stateful: session`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...executor.backends.current import current_call, current_session
from ...executor.rpc.open_inference import sequence_id_of
from ...executor.tensors.arrays import Array
from ...scheduler.errors import ConfigError, RejectedError
from .backend_utils import (
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_END,
    TRITONSERVER_REQUEST_FLAG_SEQUENCE_START,
)
from .ports import DTYPES

# By input: its `kind` and `dtype`, and for a flag the `values` for false and for true.
ControlInputs = Mapping[str, Mapping[str, Any]]

_FLAGS = ("START", "END", "READY")
_VALUE_KEYS = {"int32_false_true": "int32", "fp32_false_true": "float32", "bool_false_true": "bool"}
_ID_DTYPES = ("uint64", "int64", "uint32", "int32", "bytes")


def read_controls(batching: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """From the JSON form of `sequence_batching`."""
    controls: dict[str, dict[str, Any]] = {}
    for entry in batching.get("control_input", ()):
        name = entry.get("name", "")
        for control in entry.get("control", ()):
            kind = str(control.get("kind", "START")).removeprefix("CONTROL_SEQUENCE_")
            dtype = DTYPES.get(control.get("data_type"))
            key = next((key for key in _VALUE_KEYS if key in control), "")
            values = control.get(key)
            if kind == "CORRID" and dtype in _ID_DTYPES:
                controls[name] = {"kind": kind, "dtype": dtype}
            elif kind in _FLAGS and isinstance(values, list) and len(values) == 2:
                controls[name] = {"kind": kind, "dtype": _VALUE_KEYS[key], "values": values}
            else:
                raise ConfigError(
                    f"control input {name!r} must be START, END or READY with a value for false "
                    "and one for true, or CORRID with an integer or string data_type"
                )
    return controls


class Controls:
    """Makes a model's control inputs. As a module, it gives them to an ONNX model."""

    def __init__(self, controls: ControlInputs, batched: bool) -> None:
        self._controls = controls
        self._shape = (1, 1) if batched else (1,)
        dtypes = (each["dtype"] for each in controls.values() if each["kind"] == "CORRID")
        self._id_dtype = next(dtypes, None)

    def __call__(self) -> dict[str, Array]:
        return self.advance()[2]

    def advance(self) -> tuple[int | str, int, dict[str, Array]]:
        """The correlation id, flags and control inputs of the session's next request."""
        session, call = current_session(), current_call.get()
        sequence = self._sequence_id(session.id)
        starts, ends = "started" not in session.state, bool(call and call.ends_session)
        session.state["started"] = True
        truths, tensors = {"START": starts, "END": ends, "READY": True}, {}
        for name, control in self._controls.items():
            kind, dtype = control["kind"], control["dtype"]
            value = sequence if kind == "CORRID" else control["values"][truths[kind]]
            value = session.id.encode() if dtype == "bytes" else value
            tensors[name] = np.full(self._shape, value, dtype if _is_number(dtype) else object)
        flags = starts * TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
        return sequence, flags | ends * TRITONSERVER_REQUEST_FLAG_SEQUENCE_END, tensors

    def _sequence_id(self, session: str) -> int | str:
        dtype, sequence = self._id_dtype, sequence_id_of(session)
        if dtype is None:
            return sequence
        if not _is_number(dtype):
            return session
        most = np.iinfo(dtype).max
        if isinstance(sequence, str) and most >> 32:
            # Such as the id that `pipeline.session()` makes up. In 32 bits, two could collide.
            return int.from_bytes(hashlib.sha256(session.encode()).digest()[:8]) >> 1
        if isinstance(sequence, str) or sequence > most:
            raise RejectedError(f"the model takes sequence ids from 1 to {most}, not {session!r}")
        return sequence


def _is_number(dtype: str) -> bool:
    return dtype not in ("bytes", "string")


@dataclass
class _Slot:
    model: Any
    free: list[Any]

    def close(self) -> None:
        self.free.append(self.model)


class Slots:
    """The direct strategy lets a model keep a sequence's state in `self`, so each has an object."""

    def __init__(self, first: Any, make: Callable[[], Any]) -> None:
        self._free, self._make = [first], make

    def take(self) -> Any:
        """The current session's object. Another gets it once this one has ended."""
        state = current_session().state
        if "slot" not in state:
            state["slot"] = _Slot(self._free.pop() if self._free else self._make(), self._free)
        return state["slot"].model
