"""One contender of tools/resources.py, in a process of its own. It takes a JSON task and prints a JSON result.

Only what the contender needs is imported, so that its memory is its own.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from cases import manifest_of

from edge_adapt import Runtime, benchmark
from edge_adapt.adaptation.learner import BATCH
from edge_adapt.adaptation.statistics import SETTLED

Task = dict[str, Any]
Contender = Callable[[Iterator[Any]], Iterator[str | None]]
"""Takes frames, and yields a label (None from a bare stem) for each."""


def supply(task: Task) -> Iterator[Any]:
    """Paths, or decoded frames read one at a time so that they add nothing to RSS."""
    size = manifest_of(task["bundle"]).preprocessing.size
    if task["from_files"]:
        yield from itertools.cycle(task["paths"])
    with Path(task["pixels"]).open("rb") as file:
        for number in itertools.cycle(range(len(task["paths"]))):
            file.seek(number * size * size * 3)
            yield np.fromfile(file, np.uint8, size * size * 3).reshape(size, size, 3)


def in_batches(task: Task, call: Callable[[np.ndarray], Any]) -> Contender:
    manifest = manifest_of(task["bundle"])

    def contender(frames: Iterator[Any]) -> Iterator[str | None]:
        frames = map(manifest.preprocessing.pixels, frames) if task["from_files"] else frames
        while batch := list(itertools.islice(frames, task["batch"])):
            yield from (None if index is None else manifest.labels[index] for index in call(np.stack(batch)))

    return contender


def build(task: Task, live: bool = False) -> Contender:
    if task["kind"] == "runtime":
        runtime = Runtime(task["bundle"], engine=task["engine"], threads=task["threads"], live=live)
        answer: Any = runtime.stream if task["batch"] > 1 else lambda frames: map(runtime.predict, frames)
        return lambda frames: (prediction.label for prediction in answer(frames))
    if task["kind"] == "tent":
        import baselines
        import torch

        from edge_adapt_export import backbones

        torch.set_num_threads(task["threads"])
        manifest = manifest_of(task["bundle"])
        model = backbones.load(
            manifest.backbone, Path(task["weights"]), len(manifest.labels), manifest.preprocessing.size
        )
        return in_batches(task, baselines.Tent(model, manifest.preprocessing))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = task["threads"]
    session = onnxruntime.InferenceSession(task["graph"], options, providers=["CPUExecutionProvider"])

    def call(pixels: np.ndarray) -> Any:
        output = session.run(None, {"pixels": pixels})[0]
        return output.argmax(1) if task["kind"] == "fp32" else [None] * len(output)

    return in_batches(task, call)


def main(task: Task) -> dict[str, Any]:
    if task["paced"]:
        contender, frames = build(task, live=True), supply(task)
        waiting = [next(frames) for _ in range(task["frames"])]
        latencies = benchmark.paced(lambda: list(contender(iter([waiting.pop()]))), len(waiting), 30)
        return {f"frame {name} ms": value for name, value in benchmark.percentiles(latencies).items()}
    contender, labels, times = build(task), [], [time.perf_counter()]
    for label in contender(itertools.islice(supply(task), task["frames"])):
        labels.append(label)
        if len(labels) % BATCH == 0:
            times.append(time.perf_counter())
    batches = 1000 * np.diff(times)
    # The runtime is settled after its first frames. The others only need a batch to warm up.
    warm = batches[min(SETTLED // BATCH + 1 if task["kind"] == "runtime" else 1, len(batches) // 2) :]
    right = [found == truth for found, truth in zip(labels, itertools.cycle(task["labels"]), strict=False)]
    return {
        "accuracy": None if labels[0] is None else 100 * float(np.mean(right)),
        "frames/s": 1000 * BATCH / batches.mean(),
        "settled frames/s": 1000 * BATCH / warm.mean(),
        **{f"batch {name} ms": value for name, value in benchmark.percentiles(batches.tolist()).items()},
        **benchmark.readings(),
    }


if __name__ == "__main__":
    print(json.dumps(main(json.load(sys.stdin))))
