"""A fixed list of image files."""

import threading
from collections.abc import Generator
from pathlib import Path

from edge_adapt.runtime import Decoding, Runtime
from edge_adapt.sources.base import Source, SourceSpec


class ImageFiles(Source):
    def __init__(self, spec: SourceSpec, paths: list[Path], loose: bool = False) -> None:
        """`loose` images were named one by one, not by a folder or list."""
        super().__init__(spec, spec.location)
        self.paths, self.loose, self.total = paths, loose, len(paths)

    def read(self, runtime: Runtime, stop: threading.Event) -> Generator[Decoding, None, None]:
        for item in runtime.prepare_all(self.paths, self.name, self.spec.crop):
            if stop.is_set():
                return
            yield item
            self.rest(stop)
