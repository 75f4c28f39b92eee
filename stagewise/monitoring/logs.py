"""A line in the log for a request's outcome."""

import logging
import re

from ..executor.engine.observer import Observer, RequestRecord
from ..scheduler.errors import ModuleError, RejectedError

log = logging.getLogger("stagewise.requests")

_LEVELS = {"ok": logging.DEBUG, "cancelled": logging.INFO}
_TRACEPARENT = re.compile("[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


class RequestLog(Observer):
    """An observer that logs the outcomes of requests."""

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
        if record.session is not None:
            fields["session"] = record.session
        if record.first_chunk_at is not None:
            fields["first_chunk_ms"] = round((record.first_chunk_at - record.accepted_at) * 1000, 3)
        if match := _TRACEPARENT.match(record.traceparent or ""):
            fields["trace_id"] = match[1]
        if isinstance(record.error, ModuleError | RejectedError):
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
