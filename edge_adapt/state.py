"""A state folder: what each source has learned, kept across restarts and power cuts."""

import hashlib
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from edge_adapt import archive
from edge_adapt.archive import Arrays
from edge_adapt.errors import DamagedFileError, EdgeAdaptError

FORMAT = 1
ARRAYS = "state.safetensors"
SAVE_SECONDS = 600.0
BYTES_PER_SECOND = 16_000
"""Saves are spaced to keep one source's writes under this rate, about 1.4 GB a day."""

log = logging.getLogger(__name__)
T = TypeVar("T")


def file_stem(source: str) -> str:
    """A file name that is safe on any system, readable, and different for each source."""
    digest = hashlib.sha256(source.encode(errors="surrogateescape")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', source).strip('-')[-40:]}-{digest}".lstrip("-")


class StateFolder:
    def __init__(self, path: str | Path, bundle_id: str, interval: float | None = None) -> None:
        """Lock the folder. `interval` is the seconds between saves; by default it follows their size."""
        self.path, self._bundle_id, self._interval = Path(path), bundle_id, interval
        self._next_save: dict[str, float] = {}
        self.path.mkdir(parents=True, exist_ok=True)
        import filelock  # It takes a tenth of the start-up of a run that keeps no state.

        self._lock = filelock.FileLock(self.path / "lock", thread_local=False)
        try:
            self._lock.acquire(timeout=0)
        except filelock.Timeout:
            raise EdgeAdaptError(f"the state folder {path} is in use by another process") from None
        try:
            for file in sorted([*self.path.glob("*.state"), *self.path.glob("*.previous")]):
                self._refuse_foreign(file)
        except BaseException:
            self.close()
            raise

    def _refuse_foreign(self, file: Path) -> None:
        try:
            saved = archive.Archive(file, "state", FORMAT)
        except DamagedFileError:
            return  # `load` sets it aside.
        saved.close()
        if saved.meta.get("bundle") != self._bundle_id:
            raise EdgeAdaptError(
                f"{file} was learned with bundle {saved.meta.get('bundle')}, not {self._bundle_id}:"
                " give this bundle a state folder of its own"
            )

    def _files(self, source: str) -> tuple[Path, Path]:
        return self.path / f"{file_stem(source)}.state", self.path / f"{file_stem(source)}.previous"

    def load(self, source: str, build: Callable[[Arrays], T]) -> T | None:
        """Return what `build` makes of the newest good copy. Damaged copies are set aside."""
        self._schedule(source, 0)
        for file in self._files(source):
            if not file.exists():
                continue
            try:
                saved = archive.Archive(file, "state", FORMAT)
                try:
                    with saved.checked():
                        return build(saved.arrays(ARRAYS))
                finally:
                    saved.close()
            except DamagedFileError as error:
                aside = file.replace(file.with_name(f"{file.name}.damaged-{time.time_ns()}"))
                log.warning("%s; kept as %s", error, aside.name)
        return None

    def due(self, source: str) -> bool:
        """Whether it is time for a periodic save. Says so once for each."""
        if time.monotonic() < self._next_save[source]:
            return False
        self._schedule(source, 0)
        return True

    def _schedule(self, source: str, size: int) -> None:
        wait = max(SAVE_SECONDS, size / BYTES_PER_SECOND) if self._interval is None else self._interval
        self._next_save[source] = time.monotonic() + wait

    def save(self, source: str, arrays: Arrays) -> None:
        """Write a new copy and keep the last. A disk that refuses costs a warning, never the old copies."""
        data = archive.pack(arrays)
        arrays.clear()
        self._schedule(source, len(data))
        try:
            with archive.replacing(*self._files(source)) as file:
                archive.write(file, "state", FORMAT, {"bundle": self._bundle_id, "source": source}, {ARRAYS: data})
        except OSError as error:
            log.warning("could not save the state of %s in %s: %s", source, self.path, error.strerror)

    def close(self) -> None:
        self._lock.release()
