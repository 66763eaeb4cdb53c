"""What goes into the runtime and what comes out of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from edge_adapt.images import Pixels

DEFAULT_SOURCE = "default"


@dataclass(slots=True)
class Frame:
    """A decoded input, from `Runtime.prepare`."""

    pixels: Pixels
    id: str | int | None
    """The path or frame number. None asks the runtime to number the frame."""
    source: str
    started: float
    """`time.perf_counter()` when the input arrived. Latency counts from here."""
    decode_ms: float


class Score(NamedTuple):
    label: str
    score: float


@dataclass(slots=True)
class Prediction:
    """The answer for one frame."""

    id: str | int
    source: str
    label: str
    confidence: float
    top: list[Score]
    reliable: bool
    flags: list[str]
    """Why the frame was not learned from: `blank`, `frozen`, `repeat` or `unknown`. Usually empty."""
    time: str
    """ISO 8601, in UTC."""
    latency_ms: float
    bundle: str
    adapted_label: str | None = None
    """In shadow mode, what the adapted model would have answered."""

    def record(self) -> dict[str, Any]:
        record = {name: getattr(self, name) for name in self.__slots__}
        record["top"] = [score._asdict() for score in self.top]
        if self.adapted_label is None:
            del record["adapted_label"]
        return record


@dataclass(slots=True)
class Failure:
    """An input that could not be read."""

    id: str | int
    source: str
    error: str

    def record(self) -> dict[str, Any]:
        return {"id": self.id, "source": self.source, "error": self.error}


@dataclass(slots=True)
class BatchReport:
    """Cost and health over one batch of one source."""

    batch: int
    source: str
    time: str
    frames: int
    latency_ms: dict[str, float]
    """Time spent on the whole batch, by stage: `decode`, `stem`, `head` and `update`."""
    rss_mib: float
    peak_rss_mib: float
    reliable_share: float
    dropped: int
    prototype_loss: float | None
    """None, like `instance_loss`, when the batch held nothing new to learn from."""
    instance_loss: float | None
    drift: float
    """How far the scene has moved from the one last adapted to. 1 is the threshold for following it."""
    events: list[str]
    """Any of `drift`, `statistics`, `suspension`, `rollback` and `reset`."""
    disagreement: float | None = None
    """In shadow mode, the share of frames on which the frozen and adapted labels differ."""

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__slots__}


@dataclass(slots=True)
class SourceStatus:
    """Totals for one source since the runtime opened, and its latest health."""

    frames: int = 0
    reliable: int = 0
    dropped: int = 0
    batches: int = 0
    rollbacks: int = 0
    disagreements: int = 0
    reliable_share: float = 0.0
    drift: float = 0.0
    paused: bool = False

    def copy(self) -> "SourceStatus":
        return replace(self)
