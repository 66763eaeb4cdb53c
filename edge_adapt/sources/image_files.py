"""A fixed list of image files."""

import threading
from collections.abc import Iterator
from pathlib import Path

from edge_adapt.records import Failure, Frame
from edge_adapt.sources.base import Prepare, Source, SourceSpec


class ImageFiles(Source):
    def __init__(self, spec: SourceSpec, paths: list[Path], loose: bool = False) -> None:
        """`loose` images were named one by one, not by a folder or list."""
        super().__init__(spec, spec.location)
        self.paths, self.loose, self.total = paths, loose, len(paths)

    def read(self, prepare: Prepare, stop: threading.Event) -> Iterator[Frame | Failure]:
        for number, path in enumerate(self.paths):
            if stop.is_set():
                return
            yield prepare(path, number)
            self.rest(stop)
