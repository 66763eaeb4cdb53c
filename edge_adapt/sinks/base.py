"""What every destination of records is."""

from typing import Protocol

from edge_adapt.records import BatchReport, Failure, Prediction

Record = Prediction | Failure | BatchReport


class Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...
