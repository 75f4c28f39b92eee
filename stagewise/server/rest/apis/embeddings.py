"""OpenAI's embeddings."""

from base64 import b64encode
from typing import Annotated, Literal

from msgspec import Meta, Struct
from starlette.responses import Response

from ....executor.tensors.arrays import Data
from ....executor.tensors.json_tensors import as_json
from ..calls import json_response
from .call import Call, Json, read_fields


class _Fields(Struct):
    model: str
    input: str | Annotated[list[str], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"


class Embeddings(Call):
    """Texts to vectors."""

    api = "embeddings"

    def read(self, fields: Json) -> None:
        own = read_fields(fields, _Fields)
        self.choose(own.model)
        texts = [own.input] if isinstance(own.input, str) else own.input
        self._count, self._is_base64 = len(texts), own.encoding_format == "base64"
        shape = self.graph.output_types[self.ports["embedding"]].shape or ()
        self.prepare({"text": texts}, fields, own.__struct_fields__, {"dimensions": shape[1:]})

    def reply(self, outputs: dict[str, Data]) -> Response:
        rows = self.rows(outputs, "embedding", self._count)
        vectors = (
            b64encode(row.astype("<f4").tobytes()).decode() if self._is_base64 else as_json(row)
            for row in rows
        )
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)]
        tokens = self.count(outputs, "prompt_tokens")
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        self.keep_further(outputs)
        reply = {"object": "list", "data": data, "model": self.model, "usage": usage}
        return json_response(reply | self.further)
