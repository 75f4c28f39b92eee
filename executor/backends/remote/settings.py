"""Reads the value of a module's `remote` key. No error here shows a token."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ....scheduler.errors import ConfigError
from ....scheduler.signature import closest
from ...rpc.channels import MAX_MESSAGE_MB, checked_token
from ...system.files import resolve_file

FILE_KEYS = ("token_file", "tls_ca", "tls_cert", "tls_key")
_TARGET = re.compile(r"(dns:///)?(\[[0-9A-Fa-f:.]+\]|[\w.-]+):(?P<port>[0-9]{1,5})|unix:.+")
_URL = re.compile(
    r"https?://(\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(\.[\w-]{1,63})*\.?)(:(?P<port>[0-9]{1,5}))?"
    r"(/[\w.~%/-]*)?",
    re.ASCII,
)


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a remote model is, and how to call it."""

    target: str
    model: Annotated[str, Meta(min_length=1)]
    version: str = ""
    # For when the server cannot be asked at load.
    decoupled: bool = False
    # Over REST. False suits a server that lacks the binary tensor extension.
    binary: bool = True
    token: str | None = None
    token_file: str | None = None
    tls: bool = False
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    # For how long a call is retried, while the server is unavailable or full.
    retry_s: Annotated[float, Meta(ge=0, le=86400)] = 10.0
    max_message_mb: Annotated[int, Meta(ge=1, le=2046)] = MAX_MESSAGE_MB

    def __repr__(self) -> str:
        return f"model {self.model!r} at {self.target}"

    @property
    def is_rest(self) -> bool:
        return self.target.startswith(("http://", "https://"))

    def read_token(self) -> str | None:
        if self.token_file is None:
            return None if self.token is None else checked_token(self.token.strip())
        try:
            text = Path(self.token_file).read_text("utf-8-sig", errors="replace")
        except OSError as error:
            raise ConfigError(f"cannot read `token_file`: {error.strerror}") from None
        return checked_token(text.strip())


def read_settings(value: Any) -> Settings:
    if not isinstance(value, dict):
        raise ConfigError("`remote` must be a mapping: {target: HOST:PORT, model: NAME}")
    known = Settings.__struct_fields__
    for key in value:
        if key not in known:
            # `{token:secret}`, with no space, is one key.
            shown = re.split(r"[\s:=]", str(key))[0]
            guess = closest(shown, known)
            advice = f"; did you mean '{guess}: ...'?" if guess else ""
            raise ConfigError(f"`remote` has no key {shown!r}; it has: {', '.join(known)}{advice}")
    try:
        settings = msgspec.convert(value, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"`remote`: {str(error).replace('`$.', '`')}") from None
    match = (_URL if settings.is_rest else _TARGET).fullmatch(settings.target)
    if not match or not 0 < int(match["port"] or 1) < 65536:
        shown = settings.target.rpartition("@")[2].partition("?")[0]
        raise ConfigError(f"`target` must be HOST:PORT, or a URL for REST, not {shown!r}")
    has_tls = settings.tls or settings.tls_ca or settings.tls_cert or settings.tls_key
    if has_tls and settings.target.startswith("http://"):
        raise ConfigError("TLS is asked for, so `target` must start with https://")
    if settings.token is not None and settings.token_file is not None:
        raise ConfigError("`token` and `token_file` are both set; keep one")
    return settings


def with_local_files(settings: Settings, folder: str) -> Settings:
    paths = {}
    for key in FILE_KEYS:
        if (text := getattr(settings, key)) is not None:
            try:
                paths[key] = resolve_file(text, folder)
            except ConfigError:
                # Its text may be the secret itself, put here by mistake.
                raise ConfigError(f"`{key}` must be the path of a file, and names none") from None
    return msgspec.structs.replace(settings, **paths)
