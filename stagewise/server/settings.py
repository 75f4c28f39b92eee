"""All that the operator tells a server."""

from dataclasses import dataclass, field

from ..executor.rpc.channels import MAX_MESSAGE_MB
from ..scheduler.graph import Mode


@dataclass(frozen=True, kw_only=True)
class Settings:
    # Pipeline files, and folders of them.
    paths: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 50051
    mode: Mode | None = None
    optimize: bool = True
    grace_s: float = 20.0
    max_message_mb: int = MAX_MESSAGE_MB
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    allow_control: bool = False
    allow_shared_memory: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    http_port: int | None = None
    rest_port: int | None = None
    cors_origins: tuple[str, ...] = ()
    trace: str | None = None
    otel: bool = False
    log_requests: bool = False
