"""Converts a node's times to the dispatcher's."""

from ....scheduler.machine.messages import Report


class NodeClock:
    """Estimates the offset between a node's clock and the dispatcher's.

    A task ran after it was sent and before its report came, which bounds the offset. The estimate
    moves only when it falls outside those bounds. So it follows drift, is off by no more than the
    quickest message took, and stays exactly zero if both read the same clock.
    """

    def __init__(self) -> None:
        self._offset = 0.0

    def convert(self, report: Report, sent_at: float, received_at: float) -> None:
        least, most = sent_at - report.started_at, received_at - report.ended_at
        self._offset = min(max(self._offset, least), most)
        report.started_at += self._offset
        report.ended_at += self._offset
