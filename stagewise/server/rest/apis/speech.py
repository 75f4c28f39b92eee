"""OpenAI's speech."""

from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from ....executor.tensors.arrays import Array, Data
from ....scheduler.errors import InputError, ModuleError
from ...submission import leave_loop
from ..events import event_stream
from .audio import FORMATS, AudioEncoder
from .call import Call, Json, read_fields


class _Fields(Struct):
    model: str
    input: str
    response_format: str = "mp3"
    stream_format: Literal["audio"] = "audio"


class Speech(Call):
    """A text as a sound file, which is sent as it is made if the pipeline streams."""

    api = "speech"

    def read(self, fields: Json) -> None:
        own = read_fields(fields, _Fields)
        if own.response_format not in FORMATS:
            raise InputError(f"`response_format` must be one of {', '.join(FORMATS)}")
        self._format = FORMATS[own.response_format]
        self.choose(own.model)
        self.prepare(
            {"text": own.input},
            fields,
            own.__struct_fields__,
            {"speed": (1,)},
            streams=self.graph.output_types[self.ports["audio"]].stream,
            has_further=False,
        )
        self._rate: int | None = None
        # Samples that came before their rate.
        self._early: list[Array] = []

    def set_up(self) -> None:
        # The first one imports the library.
        leave_loop()
        self._encoder = AudioEncoder(self._format, streams=self.request.streams)

    def reply(self, outputs: dict[str, Data]) -> Response:
        self.require(outputs, "audio")
        return Response(self._chunk(outputs) + self._end(), media_type=self._format.media_type)

    async def stream(self, request: Request) -> Response:
        media_type = self._format.media_type
        return await event_stream(
            request, self.engine, self.request, self._chunk, self._end, None, media_type
        )

    def _chunk(self, outputs: dict[str, Data]) -> bytes:
        if self._early:
            leave_loop()
        pieces = self.elements(outputs, "audio")
        for rate in self.elements(outputs, "sample_rate"):
            if self._rate not in (None, int(rate)):
                raise ModuleError(f"the sample rate changes from {self._rate} to {int(rate)}")
            self._rate = int(rate)
        if self._rate is None:
            self.hold(sum(piece.nbytes for piece in pieces))
            self._early += (piece.copy() for piece in pieces)
            return b""
        pieces, self._early = self._early + pieces, []
        return b"".join(self._encoder.write(piece, self._rate) for piece in pieces)

    def _end(self) -> bytes:
        if self._early:
            raise ModuleError(f"pipeline {self.model!r} gave no {self.ports['sample_rate']!r}")
        return self._encoder.finish()
