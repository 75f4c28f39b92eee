"""What only HTTP asks of a request, before its token: the Host, TLS and the web origin."""

import ipaddress
import re
from functools import lru_cache

from starlette.types import Scope

from ...executor.rpc.status import Forbidden
from ..address import Address
from ..settings import Settings

_HOST = re.compile(r"(?:\[(?P<ip>[^]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")


class Misdirected(Forbidden):
    """The Host header names another server."""


def headers_of(scope: Scope) -> dict[str, str]:
    """By name, in lower case."""
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}


class Gate:
    """The checks of both HTTP ports. Each raises Forbidden."""

    def __init__(self, settings: Settings, address: Address) -> None:
        self._needs_tls = settings.tls_cert is not None
        self._is_loopback = address.is_loopback
        self._own_name = settings.host.lower()
        self._is_open = settings.token is None and not self._needs_tls
        self._origins = settings.cors_origins

    def check_host(self, host: str | None) -> None:
        # Against DNS rebinding: a web page can point its own name at 127.0.0.1.
        if self._is_loopback and host is not None and not _is_known(host, self._own_name):
            raise Misdirected("on loopback, the Host must be localhost or a loopback address")

    def check_tls(self, scope: Scope) -> None:
        if self._needs_tls and scope["scheme"] != "https":
            raise Forbidden("this server has TLS: use https")

    def check_origin(self, origin: str | None, host: str | None) -> None:
        if origin is None or self.is_named(origin):
            return
        # Not the scheme, which a proxy may have changed.
        is_own = origin.partition("://")[2] == host
        # A page can point its own name at this server, but it gets no token or certificate so.
        if is_own and (not self._is_open or _is_known(host, self._own_name, any_address=True)):
            return
        raise Forbidden(f"a web page from {origin[:200]!r} may not call: see --cors-origin")

    def is_named(self, origin: str) -> bool:
        return origin in self._origins or "*" in self._origins


@lru_cache(maxsize=16)
def _is_known(host: str, own_name: str, *, any_address: bool = False) -> bool:
    """Whether no stranger can own this Host. With any port, which a tunnel may have changed."""
    match = _HOST.fullmatch(host.strip().lower())
    name = (match["ip"] or match["name"]) if match else ""
    try:
        return (
            name in ("localhost", own_name) or ipaddress.ip_address(name).is_loopback or any_address
        )
    except ValueError:
        return False
