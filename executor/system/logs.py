"""The log: its two formats, and a way to write it that never blocks an event loop."""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from msgspec import Struct

# The pipeline module whose code is running.
current_module: ContextVar[str] = ContextVar("module", default="")

_MOST_WAITING = 10_000
_FLUSH_S = 1.0
# Their debug lines would hide ours.
_QUIET_LIBRARIES = ("asyncio", "grpc")


class LogSettings(Struct, frozen=True):
    """How a process writes its log, which its workers copy."""

    format: str = "text"
    level: int = logging.WARNING


_format = "text"


def log_settings() -> LogSettings:
    return LogSettings(_format, logging.getLogger().getEffectiveLevel())


class _Writer:
    """A thread that does the writing. If it falls behind, lines are dropped and counted."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._run, name="stagewise-log", daemon=True).start()

    def put(self, job: Callable[[], object]) -> None:
        if self._jobs.qsize() < _MOST_WAITING:
            self._jobs.put(job)
        else:
            self._dropped += 1

    def flush(self) -> None:
        written = threading.Event()
        self._jobs.put(written.set)
        written.wait(_FLUSH_S)

    def _run(self) -> None:
        while True:
            with suppress(Exception):
                self._jobs.get()()
            if self._dropped and self._jobs.empty():
                dropped, self._dropped = self._dropped, 0
                log.warning("%d lines of the log were dropped, since nobody read it", dropped)


writer = cache(_Writer)
os.register_at_fork(after_in_child=writer.cache_clear)


class _EngineLog(logging.Logger):
    """Passes its records to the logger `stagewise`, whose handlers are the host's and may block."""

    def isEnabledFor(self, level: int) -> bool:
        return logging.getLogger(self.name).isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        writer().put(partial(logging.getLogger(self.name).handle, record))


log = _EngineLog("stagewise")


class _StandardError(logging.Handler):
    def __init__(self, log_format: str, *, blocks: bool) -> None:
        super().__init__()
        self._describe = _as_json if log_format == "json" else _as_text
        self._blocks = blocks

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._describe(record, current_module.get()) + "\n"
            # Not through `sys.stderr`, whose lock a blocked write would hold at exit.
            write = partial(
                os.write, 2, line.encode(sys.getfilesystemencoding(), "backslashreplace")
            )
            write() if self._blocks else writer().put(write)
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        if not self._blocks:
            writer().flush()


def configure_logging(settings: LogSettings, *, in_worker: bool = False) -> None:
    """Sends every logger's lines to standard error."""
    global _format
    _format = settings.format
    root, handler = logging.getLogger(), _StandardError(settings.format, blocks=in_worker)
    root.addHandler(handler)
    root.setLevel(settings.level)
    logging.captureWarnings(settings.format == "json")
    for name in _QUIET_LIBRARIES:
        logging.getLogger(name).setLevel(max(settings.level, logging.WARNING))
    if not in_worker:
        writer()
        return
    basic_config = logging.basicConfig

    def replace_our_handler(**options: Any) -> None:
        """Removes our handler, or a module's own `basicConfig` would do nothing."""
        root.removeHandler(handler)
        basic_config(**options)

    logging.basicConfig = replace_our_handler


_plain = logging.Formatter()


def _as_text(record: logging.LogRecord, module: str) -> str:
    source = f"module {module!r}: " if module else ""
    return f"{_plain.formatTime(record)} {record.levelname} {source}{_plain.format(record)}"


def _as_json(record: logging.LogRecord, module: str) -> str:
    entry = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": record.getMessage(),
        **({"module": module} if module else {}),
        **getattr(record, "stagewise_fields", {}),
    }
    if record.exc_info:
        entry["exception"] = _plain.formatException(record.exc_info)
    return json.dumps(entry)
