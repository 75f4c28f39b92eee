"""What the APIs share: a request's fields become inputs, and outputs are read by their roles."""

import uuid
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from ....executor.engine.engine import Engine
from ....executor.engine.request import Request as EngineRequest
from ....executor.tensors.arrays import Array, Data, dtype_name
from ....executor.tensors.json_tensors import as_json
from ....scheduler.errors import InputError, ModuleError, NotFoundError, TooLargeError
from ....scheduler.linking.apis import REPLY_FIELDS, ROLES, fits
from ....scheduler.linking.report import listing
from ....scheduler.signature import TensorType
from ...catalog import Catalog
from ...submission import run_anywhere
from ..bodies import decode, parse_object, read_body
from ..calls import answer, encode_outputs
from ..values import from_json

T = TypeVar("T")
Json = dict[str, Any]
# Fields that change the form or meaning of an answer, each with the values that do not.
Neutral = Mapping[str, tuple[object, ...]]


def offering(catalog: Catalog, api: str | None = None) -> list[str]:
    """The running pipelines that offer the API, or any API."""
    running = ((name, engine.graph.apis) for name, engine in catalog.running.items())
    return sorted(name for name, apis in running if (api in apis if api else apis))


def read_fields(fields: Json, form: type[T], *, strict: bool = True) -> T:
    """The API's own fields. `null` counts as left out."""
    try:
        given = {name: value for name, value in fields.items() if value is not None}
        return msgspec.convert(given, form, strict=strict)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise InputError(str(error)[:300]) from None


def new_id(prefix: str = "") -> str:
    return prefix + uuid.uuid4().hex


class Call:
    """One request under an API. A subclass reads it, and makes its reply."""

    api: str
    request: EngineRequest

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # Outputs with no role, as fields of the reply.
        self.further: Json = {}
        self._held_bytes = 0

    def read(self, fields: Json) -> None:
        """Calls `choose` and `prepare`. On any thread."""
        raise NotImplementedError

    def reply(self, outputs: dict[str, Data]) -> Response:
        """The whole answer. On any thread."""
        raise NotImplementedError

    async def stream(self, request: Request) -> Response:
        raise NotImplementedError

    def parse(self, body: bytes, request: Request) -> Json:
        return parse_object(body)

    def convert(self, value: Any, port: TensorType, name: str) -> object:
        """A field, as `parse` gave it, as an input."""
        return from_json(value, port, name)

    async def serve(self, request: Request) -> Response:
        body = await read_body(request)
        await decode(request, len(body), lambda data: self.read(self.parse(data, request)), body)
        del body
        await run_anywhere(self.set_up)
        if self.request.streams:
            return await self.stream(request)
        outcome = await answer(request, self.engine, self.request)
        return await encode_outputs(self.reply, self.request, outcome)

    def set_up(self) -> None:
        """What must succeed before the pipeline runs."""

    def choose(self, model: str) -> None:
        self.model = model
        self.engine: Engine = self._catalog.accepting_engine(model)
        self._version = self.engine.version
        self.graph = self._version.graph
        if self.api not in self.graph.apis:
            raise NotFoundError(
                f"pipeline {model!r} is not offered as {self.api}; "
                f"those whose `api` has it are: {listing(offering(self._catalog, self.api))}"
            )
        self.ports = self.graph.apis[self.api]

    def prepare(
        self,
        roles: Json,
        fields: Json,
        own: Collection[str],
        neutral: Neutral,
        *,
        streams: bool = False,
        has_further: bool = True,
    ) -> None:
        """`roles` are the input roles' values. Those `fields` that are not `own` go to inputs."""
        types, inputs = self.graph.inputs, {}
        for name, value in fields.items():
            if name in own or value is None:
                continue
            if name in types:
                inputs[name] = self.convert(value, types[name], name)
            elif name in neutral and not any(_is_same(value, each) for each in neutral[name]):
                text = f"pipeline {self.model!r} has no input {name!r}"
                raise InputError(f"`{name}` would change the answer, but {text}")
        for role, value in roles.items():
            port = self.ports[role]
            inputs[port] = self.convert(value, TensorType(ROLES[self.api][role].dtypes[0]), port)
        filled = {port for role, port in self.ports.items() if role not in roles}
        further = self.graph.outputs.keys() - filled - set(REPLY_FIELDS.get(self.api, ()))
        self._further = further if has_further else set()
        self.request = self._version.checker.request(
            inputs, filled | self._further, streams=streams
        )

    def elements(self, outputs: Mapping[str, Data], name: str) -> list[Array]:
        """What the outputs hold of a role, checked, since a type need not be declared."""
        port, role = self.ports.get(name, ""), ROLES[self.api][name]
        data = outputs.get(port, [])
        if isinstance(data, list) and data and not role.may_stream:
            raise ModuleError(f"output {port!r} must be {role.needs}, but is a sequence")
        arrays = data if isinstance(data, list) else [data]
        for array in arrays:
            if not fits(found := TensorType(dtype_name(array), array.shape), role):
                raise ModuleError(f"output {port!r} must be {role.needs}, but is {found}")
        return arrays

    def require(self, given: Collection[str], role: str) -> None:
        """A stream may be empty, but any other output that is absent is no answer."""
        port = self.ports[role]
        if port not in given and not self.graph.output_types[port].stream:
            raise ModuleError(f"pipeline {self.model!r} gave no output {port!r}")

    def rows(self, outputs: Mapping[str, Data], role: str, count: int) -> Array:
        """Finite numbers, with a row for each of `count` texts."""
        self.require(outputs, role)
        port, (array, *_) = self.ports[role], self.elements(outputs, role) or [np.zeros(0)]
        if len(array) != count:
            raise ModuleError(f"output {port!r} has {len(array)} rows for {count} texts")
        if not np.isfinite(array).all():
            raise ModuleError(f"output {port!r} holds NaN or an infinity")
        return array

    def count(self, outputs: Mapping[str, Data], role: str) -> int:
        return sum(int(array.sum()) for array in self.elements(outputs, role))

    def keep_further(self, outputs: Mapping[str, Data]) -> None:
        for name, data in outputs.items():
            if name in self._further:
                value = msgspec.Raw(msgspec.json.encode(as_json(data)))
                if self.request.streams and self.graph.output_types[name].stream:
                    self.hold(len(value))
                    self.further.setdefault(name, []).append(value)
                else:
                    self.further[name] = value

    def hold(self, size: int) -> None:
        """Counts an element that is kept for later, and Python's own bytes around it."""
        self._held_bytes += size + 100
        if self._held_bytes > self._version.max_bytes:
            limit = f"limits.max_memory_mb of {self._version.max_bytes / 2**20:g}"
            raise TooLargeError(f"what the stream must hold back is larger than {limit}")


def _is_same(value: object, neutral: object) -> bool:
    """`logprobs: 0` asks for something, and `logprobs: false` does not."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
