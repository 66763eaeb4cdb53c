"""The per-frame path: decode, stem, head, answer, buffer, update."""

import dataclasses
import operator
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from edge_adapt import bundle as members
from edge_adapt import device
from edge_adapt.adaptation.adapter import Adapter, Shared
from edge_adapt.adaptation.exposure import Exposure
from edge_adapt.adaptation.learner import BATCH, Learner
from edge_adapt.adaptation.scene import BLOCK, looks
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.adaptation.worker import Worker
from edge_adapt.archive import Arrays
from edge_adapt.budget import make_plan
from edge_adapt.bundle import Bundle
from edge_adapt.errors import EdgeAdaptError, ImageError
from edge_adapt.head import ANSWER_ROWS, NEIGHBOURS, open_engine
from edge_adapt.images import WHOLE, ImageLike, Region
from edge_adapt.meter import Meter, timestamp
from edge_adapt.prefetch import prefetch
from edge_adapt.records import DEFAULT_SOURCE, BatchReport, Failure, Frame, Prediction, Score, SourceStatus
from edge_adapt.state import StateFolder
from edge_adapt.stem import Stem

METHODS = ("adapac", "shadow", "none")
MAX_SOURCES = 64
RELIABLE_SUPPORT = 0.97
TOP = 3

Decoding = Frame | Failure | Future[Frame | Failure]


def decoded(item: Decoding) -> Frame | Failure:
    return item.result() if isinstance(item, Future) else item


@dataclasses.dataclass
class _Source:
    adapter: Adapter
    meter: Meter
    saved_as: str
    unsaved: bool = False


class Runtime:
    """A bundle, open for answering and adapting. Any thread may call any method.

    Args:
        bundle: Path of a bundle.
        method: `adapac` adapts; `shadow` learns but answers with the frozen model; `none` stays frozen.
        engine: `torch`, `onnx`, or `auto` for PyTorch where it is installed and fits the memory limit.
        provider: The stem's ONNX Runtime provider, from `sessions.PROVIDERS`, or `auto`.
        head_device: `cpu` or `cuda`, for the torch engine.
        threads: The stem's threads. By default, one for each core.
        max_memory: A limit on the whole process, in bytes or as text such as `256MB`.
        sources: How many sources the memory limit must cover.
        reserve: Bytes of that limit to leave for the caller's own use.
        state: A folder in which what is learned survives restarts.
        save_every: Seconds between saves of the state.
        live: Learn on a background thread, so that no answer waits. Runs then do not repeat exactly.
        on_batch: Called with each `BatchReport`, on the background thread if `live`. It must not call back in.
    """

    def __init__(
        self,
        bundle: str | Path,
        *,
        method: str = "adapac",
        engine: str = "auto",
        provider: str = "auto",
        head_device: str = "cpu",
        threads: int | None = None,
        max_memory: int | str | None = None,
        sources: int = 1,
        reserve: int = 0,
        state: str | Path | None = None,
        save_every: float | None = None,
        live: bool = False,
        on_batch: Callable[[BatchReport], None] | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        if method not in METHODS:
            raise EdgeAdaptError(f"the method must be one of {', '.join(METHODS)}, not {method!r}")
        if threads is not None and threads < 1:
            raise EdgeAdaptError(f"threads must be 1 or more, not {threads}")
        if head_device != "cpu" and (engine == "onnx" or head_device != "cuda"):
            raise EdgeAdaptError("the head's device must be cpu, or cuda with the torch engine")
        self.method, self.threads, self.on_batch, self._live = (method, threads or device.cores(), on_batch, live)
        self._lock = threading.RLock()
        self._sources: dict[str, _Source] = {}
        self._closed = self._backlogged = False
        with ExitStack() as resources:
            self.bundle = Bundle(bundle)
            resources.callback(self.bundle.close)
            self.labels = self.bundle.manifest.labels
            head, reference = self.bundle.arrays(members.HEAD), self.bundle.arrays(members.REFERENCE)
            tuning = tuning or Tuning()
            with self.bundle.checked():
                self._exposure = Exposure(reference) if tuning.exposure else None
                engine = "torch" if head_device == "cuda" else engine
                self.plan = make_plan(self.bundle, head, engine, max_memory, sources, reserve)
            self._most_sources = sources if max_memory else MAX_SOURCES
            self._expected_sources = sources
            self._decoders = threading.Semaphore(self.plan.decoders)
            self._decoding = ThreadPoolExecutor(self.plan.decoders, "edge-adapt-decoder")
            resources.callback(self._decoding.shutdown, cancel_futures=True)
            self._state = None
            if state is not None and method != "none":
                self._state = StateFolder(state, self.bundle.id, save_every)
                resources.callback(self._state.close)
            self._worker = Worker(background=live)
            resources.callback(self._worker.close)
            self._stem = Stem(self.bundle, provider, self.threads, self.plan.stem_batch, 1 if live else self.threads)
            if method != "none" and members.PROBE in self.bundle.sizes:
                self._stem.load_probe()  # Now, so that it stalls no answer and meets no other peak of memory.
            self._stem.check(frames=1, pin=self._pins(None))
            runner = open_engine(self.plan.engine, self.bundle, self.threads, head_device)
            slots = NEIGHBOURS if method == "none" else self.plan.slots
            self._shared = Shared(head, reference, self._stem, runner, self._worker, tuning, slots)
            self._frozen = Learner(head, runner, tuning, NEIGHBOURS)
            self._resources = resources.pop_all()

    def predict(self, image: ImageLike, source: str = DEFAULT_SOURCE) -> Prediction:
        """Answer one image at once, then learn from it. An unusable one raises `ImageError`."""
        return self.answer([self.prepare(image, source)])[0]

    def stream(self, frames: Iterable[ImageLike], source: str = DEFAULT_SOURCE) -> Iterator[Prediction | Failure]:
        """Answer each image in order, decoding ahead on another thread. An unusable one gives a `Failure`."""
        if isinstance(frames, str | bytes | os.PathLike):
            raise EdgeAdaptError("stream takes an iterable of images; for one image, call predict")
        self.add_source(source)
        prepared = self.prepare_all(frames, source)
        for group in prefetch(prepared, self.plan.queue, lambda: self.room(source)):
            yield from self.answer_all([decoded(item) for item in group])

    def prepare_all(self, images: Iterable[ImageLike], source: str, region: Region = WHOLE) -> Iterator[Decoding]:
        """Start decoding each image as it is asked for. Files are decoded side by side.

        An array or PIL image is read at once, because its owner may go on to reuse it.
        """
        for number, image in enumerate(images):
            if isinstance(image, str | bytes | os.PathLike):
                yield self._decoding.submit(self.try_prepare, image, source, number, region)
            else:
                yield self.try_prepare(image, source, number, region)

    def room(self, source: str) -> int:
        """How many frames make an open source's next full micro-batch."""
        return self._sources[source].adapter.room()

    def prepare(
        self, image: ImageLike, source: str = DEFAULT_SOURCE, number: int | None = None, region: Region = WHOLE
    ) -> Frame:
        """Decode an image for `answer`. Its id is its path if it has one, and otherwise `number`."""
        started = time.perf_counter()
        with self._decoders:
            pixels = self.bundle.manifest.preprocessing.pixels(image, region, self.plan.max_pixels)
        return Frame(pixels, _identity(image, number), source, started, _since(started))

    def try_prepare(self, image: ImageLike, source: str, number: int, region: Region = WHOLE) -> Frame | Failure:
        try:
            return self.prepare(image, source, number, region)
        except ImageError as error:
            return Failure(_identity(image, number), source, str(error))

    def answer_all(self, items: Sequence[Frame | Failure]) -> list[Prediction | Failure]:
        """Answer the frames among `items`, keeping the failures in their places."""
        answers = iter(self.answer([item for item in items if isinstance(item, Frame)]))
        return [next(answers) if isinstance(item, Frame) else item for item in items]

    def answer(self, frames: Sequence[Frame]) -> list[Prediction]:
        """Answer decoded frames of any sources, in order."""
        predictions: list[Prediction] = []
        with self._lock:
            while len(predictions) < len(frames):
                waiting = frames[len(predictions) : len(predictions) + ANSWER_ROWS]
                source = self._source(waiting[0].source)
                same = next((i for i, frame in enumerate(waiting) if frame.source != waiting[0].source), len(waiting))
                predictions += self._micro_batch(source, waiting[: min(same, source.adapter.room())])
        return predictions

    def _micro_batch(self, source: _Source, frames: Sequence[Frame]) -> list[Prediction]:
        adapter, meter = source.adapter, source.meter
        shadow = self.method == "shadow"
        learn = self.method != "none" and not meter.status.paused
        compared = shadow or adapter.suspended or (learn and adapter.auditing)

        self._backlogged |= len(frames) >= ANSWER_ROWS // 2
        started = time.perf_counter()
        raw = [frame.pixels for frame in frames]
        seen = looks(raw)
        exposure = self._exposure if learn or adapter.has_learned else None
        pixels = list(map(exposure.restored, raw, seen)) if exposure else raw
        two_sites = compared and adapter.site is not None
        pin = self._pins(adapter) and not two_sites
        frozen_x = x = self._stem.run(pixels, adapter.site, pin)
        if two_sites or (compared and any(map(operator.is_not, pixels, raw))):
            frozen_x = self._stem.run(raw, None, pin)
        meter.spend(decode=sum(frame.decode_ms for frame in frames), stem=_since(started))

        started = time.perf_counter()
        frozen = adapted = adapter.learner.answer(x)
        if compared:
            frozen = self._frozen.answer(frozen_x)
            adapted["frozen_label"] = frozen["probabilities"].argmax(1)
            adapted["frozen_nearest"] = frozen["nearest_prototype"]
        chosen = frozen if adapter.suspended else adapted
        predictions = self._predictions(frames, frozen if shadow else chosen, adapter.frames)
        meter.spend(head=_since(started))

        started = time.perf_counter()
        for row, (prediction, look) in enumerate(zip(predictions, seen, strict=True)):
            answer = {name: values[row] for name, values in adapted.items()}
            if shadow:
                prediction.adapted_label = self.labels[chosen["probabilities"][row].argmax()]
            prediction.flags = adapter.observe(pixels[row], look, x[row], answer, learn)
            prediction.reliable &= prediction.flags in ([], ["repeat"])
            meter.count(prediction)
        if learn and adapter.frames % BLOCK == 0:
            meter.events += adapter.follow_scene()
            meter.status.drift = adapter.scene.drift
        meter.spend(update=_since(started))

        source.unsaved = True
        if adapter.frames % BATCH == 0:
            self._update(source)
        if self._state and self._state.due(source.saved_as):
            self._save(source)
        for frame, prediction in zip(frames, predictions, strict=True):
            prediction.latency_ms = round(_since(frame.started), 3)
        return predictions

    def _pins(self, adapter: Adapter | None) -> bool:
        """Whether the stem serves one set of statistics, and the pause for each new session is worth it.

        On a live source it is once they have settled, or if frames queue up and speed matters more.
        """
        if self.method == "none":
            return True
        alone = max(len(self._sources), self._expected_sources) == 1 and self.method == "adapac"
        return alone and (
            not self._live or self._backlogged or bool(adapter and adapter.statistics and adapter.statistics.settled)
        )

    def _predictions(self, frames: Sequence[Frame], answers: Arrays, first: int) -> list[Prediction]:
        probabilities = np.fmax(answers["probabilities"], 0)  # JSON has no NaN.
        ranked = np.argsort(-probabilities, kind="stable")[:, :TOP].tolist()
        reliable, now = (answers["support"] >= RELIABLE_SUPPORT).tolist(), timestamp()
        predictions = []
        for row, frame in enumerate(frames):
            top = [Score(self.labels[index], round(probabilities.item(row, index), 4)) for index in ranked[row]]
            identity = first + row if frame.id is None else frame.id
            predictions.append(
                Prediction(identity, frame.source, *top[0], top, reliable[row], [], now, 0, self.bundle.id)
            )
        return predictions

    def _update(self, source: _Source) -> None:
        learn, report = source.adapter.take_batch(), source.meter.report()
        assert report is not None
        in_time = self._worker.has_room() and not source.meter.status.paused

        def job() -> None:
            started = time.perf_counter()
            if in_time:
                report.prototype_loss, report.instance_loss, rolled_back = learn()
                report.events += ["rollback"] * rolled_back
                source.meter.status.rollbacks += rolled_back
            report.latency_ms["update"] = round(report.latency_ms["update"] + _since(started), 3)
            if self.on_batch:
                self.on_batch(report)

        self._worker.submit(job) if in_time else job()

    def _save(self, source: _Source) -> None:
        folder = self._state
        if folder and source.unsaved:
            self._worker.wait()
            state, source.unsaved = source.adapter.state(), False
            self._worker.submit(lambda: folder.save(source.saved_as, state))

    def add_source(self, name: str, saved_as: str | None = None) -> None:
        """Open a source now, not on its first frame. Its state is kept under `saved_as`, or its name."""
        with self._lock:
            self._source(name, saved_as)

    def remove_source(self, name: str) -> None:
        """Report and save a source as `close` would, and free its memory."""
        with self._lock:
            self._finish([self._sources.pop(name)])

    def _source(self, name: str, saved_as: str | None = None) -> _Source:
        if self._closed:
            raise EdgeAdaptError("this runtime is closed")
        if name not in self._sources:
            if len(self._sources) >= self._most_sources:
                raise EdgeAdaptError(f"source {name!r} is over this runtime's limit of {self._most_sources} sources")
            saved_as = saved_as or name
            adapter = self._state.load(saved_as, self._restored) if self._state else None
            meter = Meter(name, shadow=self.method == "shadow")
            self._sources[name] = _Source(adapter or Adapter(self._shared), meter, saved_as)
        return self._sources[name]

    def _restored(self, state: Arrays) -> Adapter:
        adapter = Adapter(self._shared)
        adapter.restore(state)
        return adapter

    def _chosen(self, name: str | None) -> list[_Source]:
        return list(self._sources.values()) if name is None else [self._source(name)]

    def pause(self, source: str | None = None) -> None:
        """Stop learning, for one source or all that are open. Answers still use what was learned, if anything."""
        with self._lock:
            for chosen in self._chosen(source):
                chosen.meter.status.paused = True

    def resume(self, source: str | None = None) -> None:
        with self._lock:
            for chosen in self._chosen(source):
                chosen.meter.status.paused = False

    def reset(self, source: str | None = None) -> None:
        """Forget what was learned, in the state folder too."""
        with self._lock:
            for chosen in self._chosen(source):
                frames, chosen.adapter = chosen.adapter.frames, Adapter(self._shared)
                chosen.adapter.frames, chosen.unsaved = frames, True
                chosen.meter.events.append("reset")
                self._save(chosen)

    def count_dropped(self, source: str, frames: int = 1) -> None:
        """Record frames of an open source that were dropped before they reached the runtime."""
        self._sources[source].meter.status.dropped += frames

    def status(self) -> dict[str, SourceStatus]:
        return {name: source.meter.status.copy() for name, source in list(self._sources.items())}

    def self_check(self) -> float:
        """Replay all of the bundle's stored inputs, and return the stem's worst relative error."""
        with self._lock:
            return max(self._stem.check(pin=pin) for pin in (False, True))

    def describe(self) -> dict[str, Any]:
        """What was chosen for this device."""
        return {
            "bundle": self.bundle.id,
            "method": self.method,
            "precision": self.bundle.manifest.precision,
            "provider": self._stem.provider,
            "threads": self.threads,
            **dataclasses.asdict(self.plan),
        }

    def close(self) -> None:
        """Report each partial batch and save the state, in which its frames stay pending."""
        with self._lock, self._resources:
            if self._closed:
                return
            self._closed = True
            self._finish(list(self._sources.values()))

    def _finish(self, sources: list[_Source]) -> None:
        for source in sources:
            self._save(source)
        self._worker.wait()
        for source in sources:
            report = source.meter.report()
            if report and self.on_batch:
                self.on_batch(report)

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _identity(image: object, number: Any) -> Any:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else number


def _since(started: float) -> float:
    return (time.perf_counter() - started) * 1000
