"""The loop between sources and sinks: a thread decodes for each source, and one answers for all."""

import contextlib
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence

from edge_adapt import urls
from edge_adapt.head import ANSWER_ROWS
from edge_adapt.records import DEFAULT_SOURCE, Failure, Frame, Prediction
from edge_adapt.runtime import Decoding, Runtime, decoded
from edge_adapt.sources import Source

Item = Frame | Failure
Listener = Callable[[Item, Prediction | Failure], None]

log = logging.getLogger(__name__)


def lanes(sources: Sequence[Source]) -> list[list[Source]]:
    """Sources that finish are read one after another, in order. Each of the others is read alongside."""
    finite = [source for source in sources if not source.endless]
    return [[source] for source in sources if source.endless] + [finite] * bool(finite)


class Pipeline:
    def __init__(self, runtime: Runtime, sources: Sequence[Source], listener: Listener) -> None:
        self._runtime, self._listener = runtime, listener
        self._lanes = lanes(sources)
        # A None marks the end of a source.
        self._queues: list[deque[tuple[Source, Decoding | None]]] = [deque() for _ in self._lanes]
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self._opened: set[str] = set()
        # So that the next run over other files carries on from this one.
        self._saved_as = (
            DEFAULT_SOURCE if len(sources) == 1 and not sources[0].endless and not sources[0].spec.name else None
        )
        self.stop = threading.Event()
        self.received: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        for lane in self._lanes:
            self._open(lane[0])

    def _open(self, source: Source) -> None:
        if source.name not in self._opened:
            self._opened.add(source.name)
            self._runtime.add_source(source.name, self._saved_as)

    def run(self) -> None:
        """Answer until the sources end or `stop` is set. Frames already received are still answered."""
        feeders = [
            threading.Thread(target=self._feed, args=pair, name="edge-adapt-source", daemon=True)
            for pair in zip(self._lanes, self._queues, strict=True)
        ]
        unfinished = sum(map(len, self._lanes))
        for feeder in feeders:
            feeder.start()
        try:
            while unfinished and (turns := self._take()):
                for source, items, ended in turns:
                    self._answer(source, items)
                    if ended:
                        self._runtime.remove_source(source.name)
                        unfinished -= 1
        except BaseException:
            self.stop.set()
            raise
        finally:
            for feeder in feeders:
                feeder.join(1)  # One that is stuck in a read has nothing to lose.
        if self._failure:
            raise self._failure

    def _take(self) -> list[tuple[Source, list[Decoding], bool]]:
        """Wait for frames, then take one micro-batch from each lane that has any. Empty once stopped."""
        with self._changed:
            while not any(self._queues) and not self.stop.is_set():
                self._changed.wait(0.2)
            turns = []
            for queue in filter(None, self._queues):
                items: list[Decoding] = []
                name = queue[0][0].name
                room = self._runtime.room(name) if name in self._opened else 1
                while queue and len(items) < room:
                    source, item = queue.popleft()
                    if item is None:
                        break
                    items.append(item)
                turns.append((source, items, item is None))
            self._changed.notify_all()
            return turns

    def _answer(self, source: Source, arrivals: list[Decoding]) -> None:
        self._open(source)
        items = [decoded(arrival) for arrival in arrivals]
        for item, answer in zip(items, self._runtime.answer_all(items), strict=True):
            self._listener(item, answer)
            source.recorded(answer.id)

    def _feed(self, lane: list[Source], queue: deque[tuple[Source, Decoding | None]]) -> None:
        for source in lane:
            try:
                with contextlib.closing(source.read(self._runtime, self.stop)) as items:
                    for item in items:
                        self._put(queue, source, item)
            except BaseException as error:  # The other sources go on, and `run` raises it at the end.
                self._failure = self._failure or error
                source.connected = False
                if len(self._lanes) > 1:
                    log.error("%s has stopped: %s", source.name, urls.redacted(str(error)))
            self._put(queue, source, None)

    def _put(self, queue: deque[tuple[Source, Decoding | None]], source: Source, item: Decoding | None) -> None:
        length = min(self._runtime.plan.queue, ANSWER_ROWS) if source.live else self._runtime.plan.queue
        with self._changed:
            while item is not None and len(queue) >= length and not self.stop.is_set():
                if source.live:
                    queue.popleft()
                    self.dropped[source.name] += 1
                    self._runtime.count_dropped(source.name)
                else:
                    self._changed.wait(0.2)
            if not self.stop.is_set():
                queue.append((source, item))
                self.received[source.name] += item is not None
                self._changed.notify_all()
