"""The paths of the APIs, and the list of models."""

import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....scheduler.errors import ModuleError, NotFoundError
from ..calls import Front, json_response
from ..errors import ErrorBody, details_of, error_response, openai_error
from .call import Call, Json, offering
from .embeddings import Embeddings
from .rerank import FirstRerank, Rerank
from .speech import Speech
from .text import Chat, Completions, Transcriptions


def routes(front: Front) -> list[Route]:
    catalog, created = front.catalog, int(time.time())

    def post(path: str, call: type[Call], error_body: ErrorBody = openai_error) -> Route:
        async def serve(request: Request) -> Response:
            try:
                return await call(catalog).serve(request)
            except ModuleError as error:
                response = error_response(error, error_body)
                # The client would run the pipeline twice more, side effects and all.
                if response.status_code == 500:
                    response.headers["x-should-retry"] = "false"
                return response

        return front.route(path, serve, ["POST"], error_body=error_body)

    def entry(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "stagewise"}

    async def models(_: Request) -> Response:
        return json_response({"object": "list", "data": list(map(entry, offering(catalog)))})

    async def model(request: Request) -> Response:
        if (name := request.path_params["name"]) not in offering(catalog):
            raise NotFoundError(f"no running pipeline {name[:200]!r} has an `api`; see /v1/models")
        return json_response(entry(name))

    return [
        post("/v1/embeddings", Embeddings),
        post("/v1/chat/completions", Chat),
        post("/v1/completions", Completions),
        post("/v1/rerank", FirstRerank, details_of),
        post("/v2/rerank", Rerank, details_of),
        post("/v1/audio/transcriptions", Transcriptions),
        post("/v1/audio/speech", Speech),
        front.route("/v1/models", models, ["GET"], error_body=openai_error),
        front.route("/v1/models/{name:path}", model, ["GET"], error_body=openai_error),
    ]
