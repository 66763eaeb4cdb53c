"""What the page shows. A fixed number of small frames is kept, in memory only."""

import base64
import dataclasses
import io
import threading
import time
from collections import defaultdict, deque
from typing import Any, NamedTuple

from PIL import Image

from edge_adapt import device
from edge_adapt.images import Pixels
from edge_adapt.pipeline import Item
from edge_adapt.records import Failure, Frame, Prediction
from edge_adapt.station import Station

SAMPLE_SECONDS = 2.0
HISTORY = 150
UNSURE = 8
RECENT_FRAMES = 1000


class _Seen(NamedTuple):
    answer: Prediction
    pixels: Pixels
    number: int

    def shown(self) -> dict[str, Any]:
        buffer = io.BytesIO()
        Image.fromarray(self.pixels).save(buffer, "jpeg")
        return self.answer.record() | {
            "image": "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
        }


class _View:
    def __init__(self) -> None:
        self.latest: _Seen | None = None
        self.unsure: list[_Seen] = []
        self.history: deque[dict[str, float | None]] = deque(maxlen=HISTORY)
        self.frames = self.reliable = 0
        self.latency_ms = 0.0


class Monitor:
    def __init__(self, station: Station) -> None:
        self._station = station
        self._views: defaultdict[str, _View] = defaultdict(_View)
        self._lock = threading.Lock()
        station.listeners.append(self._see)

    def _see(self, item: Item, answer: Prediction | Failure) -> None:
        if not isinstance(item, Frame) or not isinstance(answer, Prediction):
            return
        with self._lock:
            view = self._views[answer.source]
            view.latest = seen = _Seen(answer, item.pixels, view.latest.number + 1 if view.latest else 0)
            view.frames += 1
            view.reliable += answer.reliable
            view.latency_ms += answer.latency_ms
            recent = [old for old in view.unsure if old.number > seen.number - RECENT_FRAMES]
            recent += [seen] * (answer.flags in ([], ["unknown"]))
            view.unsure = sorted(recent, key=lambda frame: frame.answer.confidence)[:UNSURE]

    def sample(self) -> None:
        """Add one point to every chart."""
        rss = round(device.rss_mib(), 1)
        with self._lock:
            for name, status in self._station.runtime.status().items():
                view = self._views[name]
                means = {"latency_ms": view.latency_ms, "reliable_share": view.reliable}
                point = {key: round(total / view.frames, 3) if view.frames else None for key, total in means.items()}
                view.history.append(point | {"time": time.time(), "rss_mib": rss, "drift": round(status.drift, 3)})
                view.frames, view.reliable, view.latency_ms = 0, 0, 0.0

    def snapshot(self) -> dict[str, Any]:
        runtime = self._station.runtime
        down = {source.name for source in self._station.sources if not source.connected}
        with self._lock:
            views = {name: (view.latest, view.unsure, list(view.history)) for name, view in self._views.items()}
        sources = [
            {"name": name, "connected": name not in down, **dataclasses.asdict(status)}
            | {"latest": latest and latest.shown(), "unsure": [seen.shown() for seen in unsure], "history": history}
            for name, status in runtime.status().items()
            for latest, unsure, history in [views.get(name, (None, [], []))]
        ]
        return {"runtime": runtime.describe(), "sources": sources}
