"""Where answers and batch reports go."""

import threading
from collections.abc import Sequence

from edge_adapt.records import BatchReport
from edge_adapt.sinks.base import Record, Sink
from edge_adapt.sinks.filters import Filter


class Outputs:
    """Hands each record to its sinks, from any thread."""

    def __init__(self, answers: Sequence[Sink], reports: Sequence[Sink], wanted: Filter) -> None:
        self._answers, self._reports, self._wanted = answers, reports, wanted
        self._lock = threading.Lock()

    def write(self, record: Record) -> None:
        with self._lock:
            sinks = self._reports if isinstance(record, BatchReport) else self._answers if self._wanted(record) else []
            for sink in sinks:
                sink.write(record)
