"""The server's log: its two formats, and a line for a request's outcome."""

import json
import logging
import re
from datetime import UTC, datetime

from ..executor.engine.observer import Observer, RequestRecord
from ..scheduler.errors import ModuleError

log = logging.getLogger("stagewise.requests")

_LEVELS = {"ok": logging.DEBUG, "cancelled": logging.INFO}
_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


def configure_logging(log_format: str, level: str) -> None:
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(_JsonFormatter())
        logging.captureWarnings(True)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    logging.getLogger("stagewise").setLevel(level.upper())


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "stagewise_fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class RequestLog(Observer):
    def request_finished(self, record: RequestRecord) -> None:
        level = _LEVELS.get(record.outcome, logging.WARNING)
        if not log.isEnabledFor(level):
            return
        milliseconds = round((record.finished_at - record.accepted_at) * 1000, 3)
        fields = {
            "pipeline": record.pipeline,
            "ticket": record.ticket,
            "outcome": record.outcome,
            "duration_ms": milliseconds,
        }
        if match := _TRACEPARENT.match(record.traceparent or ""):
            fields["trace_id"] = match[1]
        if isinstance(record.error, ModuleError):
            fields["module"] = record.error.module
        cause = ""
        if record.error is not None:
            fields["error"] = text = str(record.error)
            # Quoted, so that a client's text inside an exception cannot pass for a log line.
            cause = ": " + repr(text.partition("\n")[0][:300])
        log.log(
            level,
            "request %s of pipeline %r ended after %g ms, %s%s",
            *(record.ticket, record.pipeline, milliseconds, record.outcome, cause),
            extra={"stagewise_fields": fields},
        )
