"""gRPC channels and credentials, set up alike for the client, the server and remote modules."""

import ipaddress
import os
import re
import ssl
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import grpc

from ...scheduler.errors import ConfigError

MAX_MESSAGE_MB = 256

File = str | os.PathLike[str]
Option = tuple[str, int | str]
Metadata = tuple[tuple[str, str], ...]

_CHANNEL_OPTIONS: tuple[Option, ...] = (
    # A server that comes back is found again in moments, not after gRPC's two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # A new channel does not inherit the back-off of an older one.
    ("grpc.use_local_subchannel_pool", 1),
)


def message_limit(megabytes: int) -> int:
    """In bytes, with room for the fields around a tensor of that size."""
    return min((megabytes << 20) + (64 << 10), 2**31 - 1)


def open_channel(
    target: str,
    credentials: grpc.ChannelCredentials | None = None,
    *,
    max_message_mb: int = MAX_MESSAGE_MB,
    options: Iterable[Option] = (),
) -> grpc.Channel:
    if re.match("(https?|grpcs?)://", target) or not target:
        raise ConfigError(f"a target is HOST:PORT, not {target!r}")
    limit = ("grpc.max_receive_message_length", message_limit(max_message_mb))
    settings = [*_CHANNEL_OPTIONS, limit, *proxy_options(target), *options]
    if credentials is None:
        return grpc.insecure_channel(target, settings)
    return grpc.secure_channel(target, credentials, settings)


def proxy_options(target: str) -> tuple[Option, ...]:
    """Bypasses `http_proxy` for a loopback target, which the proxy would take to mean itself."""
    addresses = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*)?/?", "", target)
    is_local = target.startswith(("unix:", "unix-abstract:")) or all(
        map(_is_this_machine, addresses.split(","))
    )
    return (("grpc.enable_http_proxy", 0),) if is_local else ()


def _is_this_machine(address: str) -> bool:
    try:
        host = urlsplit(f"//{address}").hostname or address
        if f".{host}".removesuffix(".").endswith(".localhost"):
            return True
        ip = ipaddress.ip_address(host)
    except ValueError:
        return False
    ip = getattr(ip, "ipv4_mapped", None) or ip
    return ip.is_loopback or ip.is_unspecified


def channel_credentials(
    *, tls: bool = False, ca: File | None = None, cert: File | None = None, key: File | None = None
) -> grpc.ChannelCredentials | None:
    """None, for plain text, unless something is given. Without `ca`, public ones are trusted."""
    if not (tls or ca or cert or key):
        return None
    private_key, chain = _read_identity(cert, key) if cert or key else (None, None)
    return grpc.ssl_channel_credentials(_read_authority(ca) if ca else None, private_key, chain)


def server_credentials(
    *, cert: File | None, key: File | None, client_ca: File | None = None
) -> grpc.ServerCredentials | None:
    """None, for plain text, unless something is given. `client_ca` makes TLS mutual."""
    if not (cert or key or client_ca):
        return None
    authority = _read_authority(client_ca) if client_ca else None
    return grpc.ssl_server_credentials([_read_identity(cert, key)], authority, bool(authority))


def bearer_metadata(token: str | None) -> Metadata:
    return () if token is None else (("authorization", f"Bearer {checked_token(token)}"),)


def checked_token(token: str) -> str:
    """Checked here because gRPC's own complaint about a header would print the secret."""
    if not isinstance(token, str) or not re.fullmatch("[!-~]{1,4096}", token):
        raise ConfigError("a token must be 1 to 4096 printable ASCII characters, with no spaces")
    return token


# Given bad PEM, gRPC only fails to bind or to connect. The ssl module can say what is wrong.


def _read_identity(cert: File | None, key: File | None) -> tuple[bytes, bytes]:
    if not (cert and key):
        missing = "key" if cert else "certificate"
        raise ConfigError(f"TLS needs a certificate and its key; the {missing} is missing")
    private_key, chain = _read(key), _read(cert)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, key, password="")
    except OSError:
        raise ConfigError(
            f"{cert} and {key} are not a PEM certificate and its unencrypted private key"
        ) from None
    return private_key, chain


def _read_authority(ca: File) -> bytes:
    certificates = _read(ca)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(ca)
    except OSError:
        raise ConfigError(f"{ca} holds no PEM certificate") from None
    return certificates


def _read(file: File) -> bytes:
    try:
        return Path(file).read_bytes()
    except OSError as error:
        # A key's text, passed by mistake instead of its path, must not reach a log.
        shown = "PEM text given in place of a path" if "-----" in str(file) else file
        raise ConfigError(f"cannot read {shown}: {error.strerror}") from None
