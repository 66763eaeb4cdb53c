"""Run for a long time under a memory cap, with 1% bad frames and changing light, and watch for growth.

python tools/soak.py model.eab images/ --frames 1000000
"""

import argparse
import sys
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import reporting

from edge_adapt import Runtime, device, files
from edge_adapt.pipeline import Pipeline
from edge_adapt.runtime import Decoding
from edge_adapt.sinks.text import open_text
from edge_adapt.sources import Source, SourceSpec

SCENE_FRAMES = 5000
TOLERANCE = 0.02


class Camera(Source):
    def __init__(self, images: list[Path], frames: int) -> None:
        super().__init__(SourceSpec("camera"), "camera")
        self._images, self._frames = images, frames

    def read(self, runtime: Runtime, stop: threading.Event) -> Generator[Decoding, None, None]:
        rng = np.random.default_rng(0)
        for number in range(self._frames):
            data = self._images[rng.integers(len(self._images))].read_bytes()
            frame = runtime.try_prepare(data[: len(data) // 2] if number % 100 == 99 else data, self.name, number)
            if hasattr(frame, "pixels"):
                frame.pixels = np.roll(frame.pixels, rng.integers(-1, 2), 1) >> (number // SCENE_FRAMES % 2)
            yield frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--frames", type=int, default=1_000_000)
    parser.add_argument("--max-memory", default="256MB")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    process, rows, samples = psutil.Process(), [], []
    with (
        tempfile.TemporaryDirectory() as scratch,
        Runtime(args.bundle, engine="onnx", max_memory=args.max_memory, state=scratch, save_every=5) as runtime,
    ):
        sink = open_text(f"{scratch}/out.jsonl", limit=10**6)

        def record(_: object, answer: Any) -> None:
            sink.write(answer)
            if answer.id % 50 == 0:
                samples.append((device.rss_mib(), process.num_threads(), process.num_fds()))
            if (answer.id + 1) % (args.frames // 10) == 0:
                medians = dict(zip(("median RSS MiB", "threads", "files"), np.median(samples, 0), strict=True))
                rows.append({"frames": answer.id + 1, **medians, "peak RSS MiB": device.peak_rss_mib()})
                samples.clear()

        Pipeline(runtime, [Camera(files.images_in(args.images), args.frames)], record).run()
    reporting.publish(args.out, "soak", [rows], None)
    growth = {name: rows[-1][name] / rows[0][name] - 1 for name in ("median RSS MiB", "threads", "files")}
    print("From the first tenth to the last:", ", ".join(f"{name} {value:+.1%}" for name, value in growth.items()))
    sys.exit(bool(max(growth.values()) > TOLERANCE))


if __name__ == "__main__":
    main()
