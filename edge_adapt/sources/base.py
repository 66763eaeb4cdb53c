"""What every source of frames is."""

import abc
import threading
from collections.abc import Generator
from dataclasses import dataclass

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import WHOLE, Region
from edge_adapt.runtime import Decoding, Runtime


@dataclass(frozen=True)
class SourceSpec:
    location: str
    name: str | None = None
    fps: float | None = None
    """The most frames to take each second."""
    crop: Region = WHOLE
    watch: bool = False
    """Keep reading a folder as images arrive in it."""
    live: bool = False
    """Drop a pipe's or video's frames when the model falls behind, as for a camera."""

    def __post_init__(self) -> None:
        if self.fps is not None and not self.fps > 0:
            raise EdgeAdaptError(f"fps must be above 0, not {self.fps}")
        edges = self.crop
        numbers = len(edges) == 4 and all(isinstance(edge, int | float) for edge in edges)
        if not (numbers and 0 <= edges[0] < edges[2] <= 1 and 0 <= edges[1] < edges[3] <= 1):
            raise EdgeAdaptError(f"crop must be left, top, right, bottom as fractions from 0 to 1, not {list(edges)}")
        object.__setattr__(self, "crop", tuple(edges))


class Source(abc.ABC):
    endless = False
    """It may never finish, so it gets a thread of its own."""
    live = False
    """It cannot wait: when the model falls behind, its oldest frames are dropped."""
    connected = True
    total: int | None = None
    memory = 0
    """Bytes that reading it takes, for the memory budget."""

    def __init__(self, spec: SourceSpec, name: str) -> None:
        self.spec, self.name = spec, spec.name or name

    @abc.abstractmethod
    def read(self, runtime: Runtime, stop: threading.Event) -> Generator[Decoding, None, None]:
        """Yield each input in order, until there are no more or `stop` is set."""

    def recorded(self, identity: str | int) -> None:  # noqa: B027
        """Note that an input's record has been written."""

    def rest(self, stop: threading.Event) -> None:
        """Wait out the frame-rate cap between two image files."""
        if self.spec.fps:
            stop.wait(1 / self.spec.fps)
