"""Online accuracy on labelled images. The labels only score: the runtime never sees them."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from edge_adapt import device
from edge_adapt.datasets import Sample
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.records import Failure
from edge_adapt.runtime import Runtime

log = logging.getLogger(__name__)


def shuffled(samples: Sequence[Sample], seed: int = 0) -> list[Sample]:
    return [samples[index] for index in np.random.default_rng(seed).permutation(len(samples))]


def evaluate(bundle: str | Path, samples: Sequence[Sample], **options: Any) -> dict[str, Any]:
    """Stream `samples` in order, frozen and then adapting. `options` go to `Runtime`."""
    results: dict[str, Any] = {}
    for name, method in (("frozen", "none"), ("adapted", "adapac")):
        with Runtime(bundle, method=method, **options) as runtime:
            strangers = sorted({sample.label for sample in samples} - set(runtime.labels))
            if all(sample.label in strangers for sample in samples):
                raise EdgeAdaptError(f"the bundle has none of these images' classes, such as {strangers[0]!r}")
            if strangers and method == "none":
                log.warning("streamed but not scored, as the bundle has no such class: %s", ", ".join(strangers))
            results[name] = _score(runtime, samples, name)
            results["runtime"] = runtime.describe()
    return results | {"images": len(samples), "peak_rss_mib": round(device.peak_rss_mib(), 1)}


def _score(runtime: Runtime, samples: Sequence[Sample], title: str) -> dict[str, Any]:
    marks, known = defaultdict(list), set(runtime.labels)
    reliable = unreadable = 0
    started = time.perf_counter()
    answers = runtime.stream(sample.path for sample in samples)
    for sample, answer in zip(tqdm(samples, title, leave=False, disable=None), answers, strict=True):
        if isinstance(answer, Failure):
            unreadable += 1
            if runtime.method == "none":
                log.warning("skipped %s: %s", answer.id, answer.error)
        elif sample.label in known:
            marks[sample.label].append(answer.label == sample.label)
            reliable += answer.reliable
    seconds, scored = time.perf_counter() - started, sum(map(len, marks.values()))
    if not scored:
        raise EdgeAdaptError("none of the images can be read")
    per_class = {label: sum(marks[label]) / len(marks[label]) for label in runtime.labels if label in marks}
    return {
        "accuracy": sum(map(sum, marks.values())) / scored,
        "mean_per_class": sum(per_class.values()) / len(per_class),
        "per_class": per_class,
        "reliable_share": reliable / scored,
        "scored": scored,
        "unreadable": unreadable,
        "ms_per_frame": round(1000 * seconds / len(samples), 3),
    }


def as_table(results: dict[str, Any]) -> str:
    frozen, adapted = results["frozen"], results["adapted"]
    rows = [(name.replace("_", " "), frozen[name], adapted[name]) for name in ("accuracy", "mean_per_class")]
    rows += [(f"  {label}", value, adapted["per_class"][label]) for label, value in frozen["per_class"].items()]
    rows += [("reliable", frozen["reliable_share"], adapted["reliable_share"])]
    width = max(len(row[0]) for row in rows)
    return "\n".join(
        [
            f"{'':{width}}   frozen  adapted",
            *(f"{name:{width}} {before:8.1%} {after:8.1%}" for name, before, after in rows),
            f"{'ms per frame':{width}} {frozen['ms_per_frame']:8.2f} {adapted['ms_per_frame']:8.2f}",
            f"{adapted['scored']} images scored; {results['runtime']['precision']} stem,"
            f" {results['runtime']['engine']} engine; peak RAM {results['peak_rss_mib']:.0f} MiB",
        ]
    )
