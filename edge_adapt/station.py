"""A runtime wired to its sources and sinks, as `run` and `serve` both need it."""

import contextlib
import logging
import signal
import time
from collections import Counter
from pathlib import Path

from edge_adapt import device, heap
from edge_adapt.budget import parse_size
from edge_adapt.config import Config
from edge_adapt.errors import require
from edge_adapt.pipeline import Item, Listener, Pipeline, lanes
from edge_adapt.records import BatchReport, Failure, Prediction
from edge_adapt.runtime import Runtime
from edge_adapt.sinks import Outputs
from edge_adapt.sinks.base import Sink
from edge_adapt.sinks.filters import Filter
from edge_adapt.sinks.text import open_text
from edge_adapt.sources import open_sources

ENDLESS_LOG_SIZE = "100MB"

log = logging.getLogger(__name__)


class Station(contextlib.ExitStack):
    def __init__(self, bundle: Path, config: Config, extra_source: str | None = None, reserve: int = 0) -> None:
        """`extra_source` names a source that the caller feeds itself, in `reserve` bytes of memory."""
        super().__init__()
        self.listeners: list[Listener] = []
        self.totals: Counter[str] = Counter()
        self.sources = open_sources(config.sources, Path(config.state) if config.state else None)
        endless = bool(extra_source) or any(source.endless for source in self.sources)
        together = lanes(self.sources)
        with contextlib.ExitStack() as opened:
            sinks = opened.enter_context(contextlib.ExitStack())  # Closed last, after the final reports.
            self.runtime = opened.enter_context(
                Runtime(
                    bundle,
                    method=config.method,
                    engine=config.engine,
                    provider=config.provider,
                    head_device=config.head_device,
                    threads=config.threads,
                    max_memory=config.max_memory,
                    sources=len(together) + bool(extra_source),
                    reserve=reserve + sum(max(source.memory for source in lane) for lane in together),
                    state=config.state,
                    save_every=config.save_every,
                    live=bool(extra_source) or any(source.live for source in self.sources),
                    on_batch=self._report,
                )
            )
            if extra_source:
                self.runtime.add_source(extra_source)
            self.pipeline = Pipeline(self.runtime, self.sources, self.record)
            self._outputs = self._open_outputs(config, endless, sinks)
            self.push(opened.pop_all())
        if not self.runtime.bundle.manifest.split:  # A split head makes large blocks all the time.
            heap.keep_only(2 * device.MIB)
        chosen = self.runtime.describe()
        log.info("bundle %(bundle)s: %(precision)s stem on %(provider)s, %(engine)s engine, %(method)s", chosen)
        self._started = time.perf_counter()

    def _open_outputs(self, config: Config, endless: bool, sinks: contextlib.ExitStack) -> Outputs:
        wanted = Filter(self.runtime.labels, config.thresholds, config.confirm)
        # A run over files writes no more than its input calls for, and must lose none of it.
        size = config.log_size or (ENDLESS_LOG_SIZE if endless else None)
        answers: list[Sink] = []
        reports: list[Sink] = []
        for target, group in ((config.out, answers), (config.metrics, reports)):
            if target:
                group.append(open_text(target, parse_size(size) if size else None, tolerant=endless))
                sinks.callback(group[-1].close)
        if config.mqtt:
            require("paho.mqtt", "mqtt")
            from edge_adapt.sinks.mqtt import Mqtt

            broker = sinks.enter_context(contextlib.closing(Mqtt(config.mqtt, lossless=not endless)))
            answers.append(broker)
            reports.append(broker)
        return Outputs(answers, reports, wanted)

    def stop_on_signals(self) -> None:
        """Make SIGTERM and Ctrl-C finish the frames in hand and save. A second one ends the process."""

        def stop(number: int, frame: object) -> None:
            signal.signal(number, signal.SIG_DFL)
            self.pipeline.stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            self.callback(signal.signal, number, signal.signal(number, stop))

    def record(self, item: Item, answer: Prediction | Failure) -> None:
        self._outputs.write(answer)
        if isinstance(answer, Failure):
            self.totals["unreadable"] += 1
        else:
            self.totals["answered"] += 1
            self.totals["reliable"] += answer.reliable
            self.totals["differing"] += answer.adapted_label not in (None, answer.label)
        for listener in self.listeners:
            listener(item, answer)

    def _report(self, report: BatchReport) -> None:
        self.totals["rollbacks"] += "rollback" in report.events
        self._outputs.write(report)

    def summary(self) -> str:
        totals, seconds = self.totals, time.perf_counter() - self._started
        answered = max(totals["answered"], 1)
        parts = [
            f"{totals['answered']} answered, {totals['unreadable']} unreadable, {self.pipeline.dropped.total()} dropped"
            f" in {seconds:.1f} s ({totals['answered'] / seconds:.0f} frames/s)",
            f"{totals['reliable'] / answered:.0%} reliable",
            f"{totals['rollbacks']} rollbacks",
            f"peak RAM {device.peak_rss_mib():.0f} MiB",
        ]
        if self.runtime.method == "shadow":
            parts.append(f"the adapted label differs on {totals['differing'] / answered:.1%}")
        return "; ".join(parts)
