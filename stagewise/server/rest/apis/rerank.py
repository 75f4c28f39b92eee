"""Cohere's rerank, in both its versions."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from starlette.responses import Response

from ....executor.tensors.arrays import Data
from ....executor.tensors.json_values import from_python
from ....scheduler.errors import InputError
from ..calls import json_response
from .call import Call, Json, new_id, offering, read_fields


class _Fields(Struct):
    model: str
    query: str
    documents: Annotated[list[str], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=1)] | None = None


class _FirstFields(Struct):
    documents: list[str | dict[str, Any]]
    rank_fields: Annotated[list[str], Meta(min_length=1, max_length=64)] = []
    return_documents: bool = False


class Rerank(Call):
    """Documents in the order of their scores against a query."""

    api = "rerank"

    def read(self, fields: Json) -> None:
        self._own = own = read_fields(fields, _Fields)
        self.choose(own.model)
        roles = {"query": own.query, "documents": own.documents}
        neutral = {"relevant_spans": (), "rank_fields": (), "return_documents": (False,)}
        self.prepare(roles, fields, own.__struct_fields__, neutral)

    def reply(self, outputs: dict[str, Data]) -> Response:
        scores = self.rows(outputs, "score", len(self._own.documents)).astype(np.float64).ravel()
        best = np.argsort(-scores, kind="stable").tolist()[: self._own.top_n]
        results = [self._result(index, float(scores[index])) for index in best]
        self.keep_further(outputs)
        return json_response({"id": new_id(), "results": results, **self.further})

    def _result(self, index: int, score: float) -> Json:
        return {"index": index, "relevance_score": score}


class FirstRerank(Rerank):
    """Version 1, which also takes objects as documents, and can give them back."""

    def read(self, fields: Json) -> None:
        first = read_fields(fields, _FirstFields)
        self._returned = first.documents if first.return_documents else None
        try:
            from_python(self._returned)
        except InputError as error:
            raise InputError(f"`documents` {error}") from None
        names = list(dict.fromkeys(first.rank_fields or ["text"]))
        fields = {name: v for name, v in fields.items() if name not in first.__struct_fields__}
        fields["documents"] = [_text_of(d, names, i) for i, d in enumerate(first.documents)]
        if fields.get("model") is None and len(models := offering(self._catalog, self.api)) == 1:
            fields["model"] = models[0]
        super().read(fields)

    def _result(self, index: int, score: float) -> Json:
        result = super()._result(index, score)
        if self._returned:
            document = self._returned[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        return result


def _text_of(document: str | Json, names: list[str], index: int) -> str:
    if isinstance(document, str):
        return document
    for name in names:
        if not isinstance(document.get(name), str):
            raise InputError(f"document {index} has no text {name[:100]!r}; see `rank_fields`")
    return "\n".join(document[name] for name in names)
