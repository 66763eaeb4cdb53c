"""A folder into which a camera or an upload keeps writing images."""

import heapq
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path

from edge_adapt import files
from edge_adapt.records import Frame
from edge_adapt.runtime import Decoding, Runtime
from edge_adapt.sources.base import Source, SourceSpec
from edge_adapt.state import file_stem

POLL_SECONDS = 0.5
"""A file is read once it has not changed between two looks this far apart."""
GIVE_UP_SECONDS = 30.0
"""One that does not decode may only be half written, so it is an error only after this long unchanged."""
MOST_WAITING = 2000
PRUNE_SECONDS = 3600.0

log = logging.getLogger(__name__)


class Journal:
    """The files already answered, each with the size and time that it had. It is kept on disk, not in RAM."""

    def __init__(self, path: Path | None) -> None:
        self._lock = threading.Lock()
        self._unwritable = False
        try:
            self._open(str(path or ""))
        except sqlite3.OperationalError as error:
            log.warning("cannot use %s, so a restart will read the folder again: %s", path, error)
            self._open("")
        except sqlite3.DatabaseError as error:
            assert path is not None
            aside = path.replace(path.with_name(f"{path.name}.damaged-{time.time_ns()}"))
            log.warning("%s is damaged (%s); kept as %s, and reading the folder again", path, error, aside.name)
            self._open(str(path))

    def _open(self, name: str) -> None:
        self._database = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS answered (name BLOB PRIMARY KEY, version TEXT) WITHOUT ROWID;"
            "CREATE TEMP TABLE unsaved (name BLOB PRIMARY KEY, version TEXT) WITHOUT ROWID;"
        )

    def has(self, name: str, version: str) -> bool:
        query = "SELECT 1 FROM (SELECT * FROM answered UNION ALL SELECT * FROM unsaved) WHERE name = ? AND version = ?"
        with self._lock:
            return bool(self._database.execute(query, (os.fsencode(name), version)).fetchone())

    def add(self, name: str, version: str) -> None:
        with self._lock:
            try:
                self._database.execute("REPLACE INTO answered VALUES (?, ?)", (os.fsencode(name), version))
                self._unwritable = False
            except sqlite3.OperationalError as error:
                if not self._unwritable:
                    log.warning("cannot save which files were answered: %s", error)
                self._unwritable = True
                self._database.execute("REPLACE INTO unsaved VALUES (?, ?)", (os.fsencode(name), version))

    def prune(self, folder: Path) -> None:
        with self._lock:
            if not self._unwritable:
                self._database.create_function("present", 1, lambda name: (folder / os.fsdecode(name)).exists())
                self._database.execute("DELETE FROM answered WHERE NOT present(name)")


class WatchedFolder(Source):
    endless = True

    def __init__(self, spec: SourceSpec, state: Path | None) -> None:
        super().__init__(spec, spec.location)
        self._folder, self._state = Path(spec.location), state
        self._in_flight: dict[str, str] = {}
        self._pruned = time.monotonic()

    def read(self, runtime: Runtime, stop: threading.Event) -> Generator[Decoding, None, None]:
        self._journal = Journal(self._state and self._state / f"{file_stem(self.name)}.watched")
        first_seen: dict[tuple[str, str], float] = {}
        while not stop.is_set():
            started = time.monotonic()
            waiting = heapq.nsmallest(MOST_WAITING, self._new_files(), key=lambda file: files.natural_key(file[0]))
            now = time.monotonic()
            first_seen = {file: first_seen.get(file, now) for file in waiting}
            for (name, version), since in first_seen.items():
                if stop.is_set():
                    return
                if since == now:
                    continue
                item = runtime.try_prepare(self._folder / name, self.name, 0, self.spec.crop)
                settled = isinstance(item, Frame) or now - since >= GIVE_UP_SECONDS
                if settled and self._version(name) == version:
                    self._in_flight[name] = version
                    yield item
                    self.rest(stop)
            # A huge folder is slow to list: spend at most a fifth of the time on that.
            stop.wait(max(POLL_SECONDS, 4 * (now - started)))

    def _version(self, name: str) -> str | None:
        try:
            status = (self._folder / name).stat()
        except OSError:
            return None
        return f"{status.st_size} {status.st_mtime_ns}"

    def _new_files(self) -> Iterator[tuple[str, str]]:
        self.connected, any_image = self._folder.is_dir(), False
        for parent, folders, names in os.walk(self._folder):
            folders[:] = [folder for folder in folders if not files.is_hidden(folder)]
            inside = Path(parent).relative_to(self._folder)
            for name in (str(inside / n) for n in names if files.is_image_name(n) and not files.is_hidden(n)):
                any_image = True
                if name not in self._in_flight and (version := self._version(name)):  # noqa: SIM102
                    if not self._journal.has(name, version):
                        yield name, version
        # An empty folder may be an unmounted share, whose files will be back.
        if any_image and time.monotonic() - self._pruned > PRUNE_SECONDS:
            self._journal.prune(self._folder)
            self._pruned = time.monotonic()

    def recorded(self, identity: str | int) -> None:
        name = str(Path(str(identity)).relative_to(self._folder))
        self._journal.add(name, self._in_flight[name])
        del self._in_flight[name]
