"""`stagewise serve`: serves pipelines over gRPC and HTTP until it is told to stop."""

import argparse
import logging
import os
import re

from ..scheduler.errors import ConfigError
from .options import Subparsers, VariableFlags, add_engine_flags, hide_tokens, number, read_token


def add_parser(subparsers: Subparsers) -> None:
    summary = "serve pipelines over gRPC and HTTP"
    parser = subparsers.add_parser("serve", help=summary, description=summary)
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="*",
        help="a pipeline file, started at once, or a folder whose pipelines Init can start "
        "[STAGEWISE_PATHS, separated by colons]",
    )
    add = VariableFlags(parser).add
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=number(int, 0, 65535), default=50051, help="0 picks a free one")
    add(
        "--rest-port",
        metavar="PORT",
        type=number(int, 0, 65535),
        help="also take requests over HTTP, beside the status page and metrics",
    )
    add(
        "--cors-origin",
        metavar="ORIGIN",
        type=_origins,
        action="extend",
        help="web origins, with commas between, whose pages may call the REST port",
    )
    add_engine_flags(add)
    add(
        "--grace",
        metavar="SECONDS",
        type=number(float, 0, 86400),
        default=20,
        help="how long SIGTERM and Ctrl-C wait for requests to finish and be fetched",
    )
    add(
        "--max-message-mb",
        metavar="MB",
        type=number(int, 1, 2046),
        default=256,
        help="the largest request",
    )
    add("--token", help="the bearer token that every call needs")
    add("--token-file", metavar="FILE", help="a file that holds the token")
    add("--admin-token", metavar="TOKEN", help="the token that Init, Stop and SetParams need")
    add("--admin-token-file", metavar="FILE", help="a file that holds the admin token")
    add("--allow-control", action="store_true", help="control calls need no admin token")
    add(
        "--allow-shared-memory",
        action="store_true",
        help="let Open Inference clients pass tensors in this machine's shared memory",
    )
    add("--tls-cert", metavar="FILE", help="the server's certificate chain, as PEM")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--tls-client-ca", metavar="FILE", help="admit only clients that this authority certified")
    add(
        "--log-level",
        type=str.lower,
        choices=("debug", "info", "warning", "error"),
        default="info",
        help="the least that is logged",
    )
    add(
        "--log-format",
        type=str.lower,
        choices=("text", "json"),
        default="text",
        help="json also logs each failed request, with its ticket",
    )
    add(
        "--http-port",
        metavar="PORT",
        type=number(int, 0, 65535),
        help="serve /metrics, /healthz, /readyz and a status page",
    )
    add("--trace", metavar="FILE", help="write a timeline that Perfetto opens")
    add("--otel", action="store_true", help="send OpenTelemetry spans, as OTEL_* variables say")
    parser.set_defaults(run=run)


def _origins(text: str) -> list[str]:
    """As a browser writes them: in lower case, and without the scheme's own port."""
    origins = []
    for given in text.split(","):
        origin = given.strip().lower().removesuffix("/")
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
            raise argparse.ArgumentTypeError(f"{given!r} is not * or SCHEME://HOST[:PORT]")
        origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins


def run(args: argparse.Namespace) -> None:
    from ..executor.system.logs import LogSettings, configure_logging
    from ..server.process import run_server
    from ..server.settings import Settings

    args.variables.fill(args)
    hide_tokens()
    paths = args.paths or list(filter(None, os.getenv("STAGEWISE_PATHS", "").split(os.pathsep)))
    if not paths:
        raise ConfigError("serve needs a pipeline file or a folder, as PATH or in STAGEWISE_PATHS")
    if args.cors_origin and args.rest_port is None:
        raise ConfigError("--cors-origin needs --rest-port")
    level = logging.getLevelNamesMapping()[args.log_level.upper()]
    configure_logging(LogSettings(args.log_format, level))
    settings = Settings(
        paths=tuple(paths),
        host=args.host,
        port=args.port,
        mode=args.mode,
        optimize=not args.no_optimize,
        grace_s=args.grace,
        max_message_mb=args.max_message_mb,
        token=read_token("--token", args.token, args.token_file),
        admin_token=read_token("--admin-token", args.admin_token, args.admin_token_file),
        allow_control=args.allow_control,
        allow_shared_memory=args.allow_shared_memory,
        tls_cert=args.tls_cert,
        tls_key=args.tls_key,
        tls_client_ca=args.tls_client_ca,
        http_port=args.http_port,
        rest_port=args.rest_port,
        cors_origins=tuple(args.cors_origin or ()),
        trace=args.trace,
        otel=args.otel,
        log_requests=args.log_format == "json" or args.log_level == "debug",
    )
    run_server(settings)
