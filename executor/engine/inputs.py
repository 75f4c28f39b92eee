"""Checks what a caller asks, and makes a request of it. On any thread."""

import hashlib
from collections.abc import Iterable, Mapping
from numbers import Real
from time import monotonic
from typing import Any

from numpy import ndarray

from ...scheduler.errors import InputError
from ...scheduler.graph import INPUTS, Graph, source_of, split_source
from ...scheduler.machine.messages import ParamUpdate
from ...scheduler.signature import TensorType
from ...scheduler.values import INLINE_BYTES
from ..tensors.arrays import DTYPE_NAMES, Data, conform, conform_request, unknown_name
from ..tensors.packing import Packer, pack, pack_small, unpack
from .request import Request, SessionUse, new_ticket

_LONGEST_ID = 1024
_MOST_KINDS = 1024
# Event loops cannot set a timer for any time at all.
_FOREVER_S = 1e9


class InputChecker:
    """The inputs and outputs of one version of a pipeline."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.sources = {name: source_of(INPUTS, name) for name in graph.inputs}
        self._needs_session = graph.needs_session
        self._passed: set[tuple[object, ...]] = set()
        self.all_outputs = tuple(graph.outputs)

    def request(
        self,
        inputs: Mapping[str, object],
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
        received_at: float | None = None,
        *,
        session: SessionUse | None = None,
        streams: bool = False,
    ) -> Request:
        """Raises InputError. `deadline` is in seconds, from `received_at` or else from now."""
        graph = self._graph
        if session and session.ends and not inputs:
            return self.empty_request(session, request_id)
        if session or self._needs_session:
            self._check_session(session)
        wanted = self.all_outputs if outputs is None else self._selection(outputs)
        request = Request(new_ticket(), graph, wanted, wants_all=outputs is None)
        request.session, request.streams = session, streams
        if deadline is not None and (seconds := seconds_of(deadline, "deadline")) is not None:
            request.deadline = (received_at or monotonic()) + seconds
        checked = self._conform(inputs)
        for name, data in checked.items():
            source = self.sources[name]
            if inline := pack_small(data):
                request.inputs[source] = inline
                request.size += len(inline.data)
                continue
            packer = Packer(data, graph.inputs[name].dtype)
            request.size += packer.cost
            if packer.size > INLINE_BYTES:
                request.unpacked[source] = packer
            else:
                request.inputs[source] = packer.pack()
        if request_id is not None:
            request.identity = _checked_id(request_id), _digest(checked, (wanted, session, streams))
        return request

    def empty_request(self, session: SessionUse, request_id: str | None = None) -> Request:
        """One that runs nothing, and only starts or ends its session."""
        self._check_session(session)
        request = Request(new_ticket(), self._graph, (), session=session, is_empty=True)
        if request_id is not None:
            request.identity = _checked_id(request_id), _digest({}, session)
        return request

    def _conform(self, inputs: Mapping[str, Any]) -> dict[str, Data]:
        """Numeric arrays of the kinds that have passed before need no second look."""
        if type(inputs) is not dict:
            return conform_request(inputs, self._graph.inputs)
        kinds = [(n, a.dtype, a.shape) for n, a in inputs.items() if type(a) is ndarray]
        if (key := (len(inputs), *kinds)) in self._passed:
            return inputs
        checked = conform_request(inputs, self._graph.inputs)
        same = [name for name, dtype, _ in kinds if dtype in DTYPE_NAMES and name in checked]
        if len(same) == len(inputs) and all(checked[name] is inputs[name] for name in same):
            if len(self._passed) >= _MOST_KINDS:
                self._passed.clear()
            self._passed.add(key)
        return checked

    def _check_session(self, session: SessionUse | None) -> None:
        if session is None and self._needs_session:
            text = "keeps state for each session, so a request needs one"
            text += ": use `session()`, the field `session`, or Open Inference's `sequence_id`"
            raise InputError(f"pipeline {self._graph.name!r} {text}")
        if session and not (
            isinstance(session.id, str)
            and 0 < len(session.id) <= _LONGEST_ID
            and session.id.isprintable()
        ):
            raise InputError(
                f"a session's id must be a string of 1 to {_LONGEST_ID} printable characters"
            )

    def check_again(self, request: Request) -> None:
        """For a request that was checked against another version. Raises InputError."""
        if request.graph is not self._graph and not request.is_empty:
            self._check_session(request.session)
            inputs = {source: unpack(value) for source, value in request.inputs.items()}
            inputs |= {source: packer.data for source, packer in request.unpacked.items()}
            conform_request({split_source(s)[1]: v for s, v in inputs.items()}, self._graph.inputs)
            request.outputs = (
                self.all_outputs if request.wants_all else self._selection(request.outputs)
            )
            request.graph = self._graph

    def update(self, group: str, params: Mapping[str, object], incremental: bool) -> ParamUpdate:
        """The checked arguments of `set_params`."""
        self.module_of(group)
        if not isinstance(params, Mapping) or not all(
            isinstance(n, str) and n.isprintable() for n in params
        ):
            raise InputError("params must be a mapping from printable names to arrays")
        tensor = TensorType(sequence=False)
        values = {n: pack(conform(v, tensor, f"parameter {n!r}")) for n, v in params.items()}
        return ParamUpdate(values, bool(incremental))

    def module_of(self, group: str) -> str:
        if not isinstance(group, str) or group not in self._graph.params:
            raise InputError(unknown_name("parameter group", group, self._graph.params))
        return self._graph.params[group]

    def _selection(self, outputs: Iterable[str]) -> tuple[str, ...]:
        if isinstance(outputs, str) or not isinstance(outputs, Iterable):
            raise InputError(f"outputs must be a list of names, not {type(outputs).__name__}")
        names, known = list(outputs), self._graph.outputs
        for name in names:
            if not isinstance(name, str) or name not in known:
                raise InputError(unknown_name("output", name, known))
        return tuple(name for name in known if name in names)


def seconds_of(value: object, what: str) -> float | None:
    """None for no limit."""
    if value is None:
        return None
    if not isinstance(value, Real) or value != value:
        raise InputError(f"{what} must be a number of seconds, not {value!r}")
    return None if not value < _FOREVER_S else 0.0 if value <= 0 else float(value)


def _checked_id(request_id: object) -> str:
    if not isinstance(request_id, str) or len(request_id) > _LONGEST_ID:
        raise InputError(f"request_id must be a string of at most {_LONGEST_ID} characters")
    return request_id


def _digest(inputs: dict[str, Data], asked: object) -> bytes:
    """Tells what one request asks from what any other does."""
    digest = hashlib.sha256(repr((sorted(inputs), asked)).encode())
    for name in sorted(inputs):
        Packer(inputs[name]).digest_into(digest.update)
    return digest.digest()
