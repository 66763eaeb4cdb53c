"""A file of whole lines: only ever appended to, and bounded in size by rotation."""

import itertools
import logging
import os
from pathlib import Path

from edge_adapt.errors import EdgeAdaptError

BACKUPS = 4

log = logging.getLogger(__name__)


class LogFile:
    def __init__(self, path: Path, header: bytes = b"", limit: int | None = None, tolerant: bool = False) -> None:
        """Past `limit` bytes the file becomes `path.1`. If `tolerant`, a full disk costs lines and a warning."""
        self._path, self._header, self._tolerant = path, header, tolerant
        self._failing = False
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        self._regular = path.is_file()
        self._limit = limit if self._regular else None
        self._size = os.fstat(self._file.fileno()).st_size
        self._ending = b""
        if self._size and self._regular:
            with path.open("rb") as existing:
                existing.seek(-1, os.SEEK_END)
                # A power cut can leave half a line. End it, so that it does not spoil the next.
                self._ending = b"" if existing.read() == b"\n" else b"\n"

    def write(self, line: bytes) -> None:
        """Append with one system call, so that a killed process leaves no half line."""
        try:
            if self._limit and self._size and self._size + len(line) > self._limit:
                self._rotate()
            data = (self._ending if self._size else self._header) + line
            written = 0
            try:
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                if written and self._regular:
                    self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
                raise
            self._size, self._ending, self._failing = self._size + written, b"", False
        except OSError as error:
            if not self._tolerant:
                raise EdgeAdaptError(f"cannot write to {self._path}: {error.strerror}") from error
            if not self._failing:
                log.warning("cannot write to %s, and answering on without it: %s", self._path, error.strerror)
            self._failing = True

    def _rotate(self) -> None:
        names = [self._path, *(self._path.with_name(f"{self._path.name}.{n}") for n in range(1, BACKUPS + 1))]
        for newer, older in reversed(list(itertools.pairwise(names))):
            if newer.exists():
                newer.replace(older)
        fresh = self._path.open("ab", buffering=0)
        self._file.close()
        self._file, self._size = fresh, 0

    def close(self) -> None:
        self._file.close()
