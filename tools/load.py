"""Load on loopback: four 720p cameras, a camera far faster than the model, and HTTP clients beside `run`.

    python tools/load.py model.eab jpegs/

It needs ffmpeg and mediamtx on the PATH. They share the cores with the model.
"""

import argparse
import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import reporting

from edge_adapt import evaluation, files
from edge_adapt.datasets import Sample

COMMAND = (sys.executable, "-m", "edge_adapt")
FFMPEG = ("ffmpeg", "-v", "quiet", "-nostdin")
CLIENTS = 8
Row = dict[str, Any]


@contextlib.contextmanager
def running(*words: object, **options: Any) -> Iterator[Any]:
    with subprocess.Popen(list(map(str, words)), stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(port: int) -> None:
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise SystemExit(f"nothing started on port {port}")


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def recording(images: list[Path], path: Path, size: str, fps: int) -> Path:
    """A video in which every frame is another image, so that none is skipped as a repeat."""
    options = ("-f", "mjpeg", "-framerate", fps, "-i", "-", "-s", size, "-preset", "veryfast", "-g", 20, "-bf", 0)
    words = map(str, (*FFMPEG, *options, "-b:v", "2M", "-pix_fmt", "yuv420p", path))
    subprocess.run(list(words), input=b"".join(image.read_bytes() for image in images[:600]), check=True)
    return path


def watch(name: str, bundle: Path, sources: list[str], seconds: int, scratch: Path, **options: Any) -> Row:
    out, metrics = scratch / f"{name}.jsonl", scratch / f"{name}-metrics.jsonl"
    with running(
        *COMMAND, "run", bundle, *sources, "--live", "--engine", "onnx", "--out", out, "--metrics", metrics, **options
    ):
        time.sleep(seconds)
    answers, batches = [row for row in read(out) if "label" in row], read(metrics)
    row = {"load": name, "answered": len(answers), "dropped": sum(batch["dropped"] for batch in batches)}
    for half, cut in (("first", lambda rows: rows[: len(rows) // 2]), ("second", lambda rows: rows[len(rows) // 2 :])):
        row[f"{half} half p50 ms"], row[f"{half} half p99 ms"] = np.percentile(
            [a["latency_ms"] for a in cut(answers)], (50, 99)
        )
        row[f"{half} half RSS MiB"] = np.median([batch["rss_mib"] for batch in cut(batches)])
    return row


def cameras(bundle: Path, images: list[Path], seconds: int, scratch: Path) -> Row:
    port, clip = free_port(), recording(images, scratch / "720p.mp4", "1280x720", 10)
    settings: Row = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"all_others": {}}}
    (scratch / "m.yml").write_text(
        json.dumps(settings | {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"]})
    )
    urls = [f"rtsp://127.0.0.1:{port}/{number}" for number in range(4)]
    with contextlib.ExitStack() as stack:
        stack.enter_context(running("mediamtx", scratch / "m.yml", stdout=subprocess.DEVNULL, cwd=scratch))
        wait_for(port)
        for url in urls:
            stack.enter_context(
                running(
                    *FFMPEG,
                    "-re",
                    "-stream_loop",
                    -1,
                    "-i",
                    clip,
                    "-c",
                    "copy",
                    "-rtsp_transport",
                    "tcp",
                    "-f",
                    "rtsp",
                    url,
                )
            )
        time.sleep(1)
        return watch("4 x 720p at 10 fps", bundle, urls, seconds, scratch)


def flood(bundle: Path, images: list[Path], seconds: int, scratch: Path) -> Row:
    clip = recording(images, scratch / "small.mp4", "64x64", 100)
    with running(
        *FFMPEG, "-stream_loop", -1, "-i", clip, "-c", "copy", "-f", "h264", "-", stdout=subprocess.PIPE
    ) as camera:
        return watch("unpaced pipe", bundle, ["-"], seconds, scratch, stdin=camera.stdout)


def rate(answers: list[Row]) -> float:
    times = sorted(datetime.fromisoformat(answer["time"]) for answer in answers)
    return (len(times) - 1) / (times[-1] - times[0]).total_seconds()


def uploads(bundle: Path, images: list[Path], scratch: Path) -> Row:
    (scratch / "list.txt").write_text("\n".join(str(image.resolve()) for image in images), encoding="utf-8")
    subprocess.run(
        [*COMMAND, "run", bundle, scratch / "list.txt", "--engine", "onnx", "--out", scratch / "run.jsonl"], check=True
    )
    port = free_port()

    def client(share: list[Path]) -> list[Row]:
        answers = []
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for image in share:
                connection.request("POST", "/predict", image.read_bytes())
                answers.append(json.load(connection.getresponse()))
        return answers

    with running(*COMMAND, "serve", bundle, "--port", port, "--engine", "onnx"), ThreadPoolExecutor(CLIENTS) as pool:
        wait_for(port)
        served = rate(
            [a for answers in pool.map(client, [images[i::CLIENTS] for i in range(CLIENTS)]) for a in answers]
        )
    direct = rate(read(scratch / "run.jsonl"))
    return {"images": len(images), "run frames/s": direct, "HTTP frames/s": served, "HTTP / run": served / direct}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("images", type=Path, help="a folder of JPEGs of one size")
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    images = [
        sample.path for sample in evaluation.shuffled([Sample(path, "") for path in files.images_in(args.images)])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        live = [test(args.bundle, images, args.seconds, Path(scratch)) for test in (cameras, flood)]
        reporting.publish(args.out, "load", [live, [uploads(args.bundle, images, Path(scratch))]], None)


if __name__ == "__main__":
    main()
