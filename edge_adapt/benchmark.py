"""Timing a bundle on this device, with every part of the adaptation at work."""

import itertools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge_adapt import device
from edge_adapt.adaptation.statistics import SETTLED
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.images import ImageLike
from edge_adapt.meter import STAGES
from edge_adapt.records import BatchReport
from edge_adapt.runtime import Runtime
from edge_adapt.synthetic import blobs

WORST_CASE = Tuning(skip_repeats=False, skip_unknown=False)
"""A benchmark's frames repeat and may show no class. Learn from them all the same, or nothing would be timed."""


def percentiles(milliseconds: Sequence[float]) -> dict[str, float]:
    return {f"p{rank}": round(float(np.percentile(milliseconds, rank)), 3) for rank in (50, 95, 99)}


def paced(call: Callable[[], object], count: int, fps: float) -> list[float]:
    """Milliseconds from when each frame of a camera was due to when `call` returned."""
    start, latencies = time.perf_counter(), []
    for number in range(count):
        due = start + number / fps
        if (early := due - time.perf_counter()) > 0:
            time.sleep(early)
            due = time.perf_counter()  # A late wake-up is the camera's, not the model's.
        call()
        latencies.append(1000 * (time.perf_counter() - due))
    return latencies


def readings() -> dict[str, float | None]:
    """Memory, temperature and power now. None where the device does not give one."""
    sensors = (device.rss_mib, device.peak_rss_mib, device.available_mib, device.cuda_peak_mib)
    values = {read.__name__: read() for read in (*sensors, device.temperature_c, device.power_w)}
    return {name: value and round(value, 1) for name, value in values.items()}


def bench(bundle: Path, images: Sequence[ImageLike] | None, frames: int, fps: float, **options: Any) -> dict[str, Any]:
    """Time a stream as fast as it will go, before and after the statistics settle, and then a camera at `fps`."""
    reports: list[BatchReport] = []
    started = time.perf_counter()
    with Runtime(bundle, tuning=WORST_CASE, on_batch=reports.append, **options) as runtime:
        opening = time.perf_counter() - started
        supply = itertools.cycle(images or list(blobs(runtime.bundle.manifest.preprocessing.size, 32)))
        first = runtime.predict(next(supply)).latency_ms
        rates = []
        for count in (min(SETTLED, frames) - 1, frames):
            reports.clear()
            started = time.perf_counter()
            answered = sum(1 for _ in runtime.stream(itertools.islice(supply, count)))
            rates.append(round(answered / (time.perf_counter() - started), 1))
        batches = [report.latency_ms for report in reports]
        results = {"processor": device.processor(), **runtime.describe(), **readings()}
    with Runtime(bundle, tuning=WORST_CASE, live=True, **options) as runtime:
        latencies = paced(lambda: runtime.predict(next(supply)), min(frames, round(10 * fps)), fps)
    return results | {
        "first_answer_ms": round(1000 * opening + first, 1),
        "frames_per_second": {"new_scene": rates[0], "settled": rates[1]},
        "frame_latency_ms": {"fps": fps, **percentiles(latencies)},
        "batch_latency_ms": percentiles([sum(batch.values()) for batch in batches]),
        "batch_stage_ms": {stage: round(float(np.mean([batch[stage] for batch in batches])), 2) for stage in STAGES},
    }
