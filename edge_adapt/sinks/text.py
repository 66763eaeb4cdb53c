"""Records as lines of text: JSON Lines, or CSV that a spreadsheet opens safely."""

import codecs
import csv
import io
import json
import re
import sys
from pathlib import Path

from edge_adapt.sinks.base import Record, Sink
from edge_adapt.sinks.logfile import LogFile

COLUMNS = (
    *("id", "source", "label", "confidence", "reliable", "flags"),
    *("adapted_label", "time", "latency_ms", "bundle", "error"),
)
# What a spreadsheet would run as a formula, or rewrite as a number or date. A plain integer survives as it is.
_NOT_TEXT = re.compile(r"\s*[=+\-@]|[\t\r']|(?!(?:0|[1-9]\d{0,10})$)[\d.][\d\s.,/:eE%+-]*$")


def open_text(target: str, limit: int | None = None, tolerant: bool = False) -> Sink:
    """Standard output for `-`, CSV for a `.csv` name, and otherwise JSON Lines."""
    if target == "-":
        return StandardOutput()
    kind = Csv if target.lower().endswith(".csv") else JsonLines
    return kind(LogFile(Path(target), kind.header, limit, tolerant))


def as_json(record: Record) -> str:
    return json.dumps(record.record())


class StandardOutput:
    def write(self, record: Record) -> None:
        sys.stdout.write(as_json(record) + "\n")
        sys.stdout.flush()

    def close(self) -> None:
        pass


class JsonLines:
    header = b""

    def __init__(self, file: LogFile) -> None:
        self._file = file

    def write(self, record: Record) -> None:
        self._file.write(as_json(record).encode() + b"\n")

    def close(self) -> None:
        self._file.close()


class Csv(JsonLines):
    header = codecs.BOM_UTF8 + ",".join(COLUMNS).encode() + b"\r\n"

    def write(self, record: Record) -> None:
        fields = record.record()
        fields["flags"] = " ".join(fields.get("flags", ()))
        line = io.StringIO()
        csv.writer(line).writerow(_as_text(fields.get(column, "")) for column in COLUMNS)
        self._file.write(line.getvalue().encode(errors="backslashreplace"))


def _as_text(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _NOT_TEXT.match(value) else value
