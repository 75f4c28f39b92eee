"""The REST port's application: its routes, and its answers to browsers."""

from functools import lru_cache

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...scheduler.errors import NotFoundError
from ..http import site
from ..http.gate import headers_of
from . import open_inference, openapi, plain
from .apis import routes as apis
from .calls import Endpoint, Front
from .errors import WrongMethod, error_response, plain_error


class App:
    """Starlette's routes with none of its middleware, which every request would pay for."""

    def __init__(self, front: Front, read_only: site.Site) -> None:
        self._front = front
        self._routes = [
            *plain.routes(front),
            *open_inference.routes(front),
            *openapi.routes(front),
            *apis.routes(front),
            *(Route(path, read_only, methods=["GET"]) for path in site.PATHS),
        ]
        self._find = lru_cache(maxsize=128)(self._match)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._front.settings.cors_origins:
            headers = headers_of(scope)
            if "origin" in headers and self._front.gate.is_named(headers["origin"]):
                send = _shared_with(headers["origin"], send)
                if scope["method"] == "OPTIONS":
                    return await _preflight(headers)(scope, receive, send)
        app, scope["path_params"] = self._find(scope["method"], scope["path"])
        await app(scope, receive, send)

    def _match(self, method: str, path: str) -> tuple[ASGIApp, dict[str, str]]:
        near: list[Route] = []
        for route in self._routes:
            match, found = route.matches({"type": "http", "method": method, "path": path})
            if match is Match.FULL:
                return route.app, found["path_params"]
            if match is Match.PARTIAL:
                near.append(route)
        return self._refusal(near), {}

    def _refusal(self, near: list[Route]) -> ASGIApp:
        """`near` are the routes that have the path, but not the method."""
        allowed = ", ".join(sorted({method for route in near for method in route.methods or ()}))
        body = near[0].app.error_body if near and isinstance(near[0].app, Endpoint) else plain_error

        async def refuse(_: Request) -> Response:
            if not near:
                raise NotFoundError("there is no such path; see /pipelines and /openapi.json")
            response = error_response(WrongMethod(f"this path takes {allowed}"), body)
            response.headers["Allow"] = allowed
            return response

        return self._front.route("/", refuse, None, error_body=body).app


def _preflight(headers: dict[str, str]) -> Response:
    """A browser asks this with no token. Stock clients add headers of their own, so any may go."""
    asked = headers.get("access-control-request-headers", "")
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked if asked.isprintable() else "",
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)


def _shared_with(origin: str, send: Send) -> Send:
    added = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"*"),
        (b"vary", b"Origin"),
    ]

    async def send_shared(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *added]
        await send(message)

    return send_shared
