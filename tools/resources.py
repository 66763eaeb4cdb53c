"""Speed, memory and start-up time of bundles beside the baselines, each contender in its own process.

    python tools/resources.py model.eab --site site/ --weights model.safetensors --whole-bundle whole.eab
    python tools/resources.py int8.eab fp32.eab layer4.eab --site site/ --threads 1 2 4 --batches 1 8

Backbone, precision and split are swept by giving several bundles. The baselines belong to the first.
Ratios are only meaningful within one run. The settled figures need over 2,000 different images.
"""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import reporting
from cases import manifest_of
from matplotlib.figure import Figure

from edge_adapt import bundle as members
from edge_adapt import device, evaluation
from edge_adapt.datasets import read_dataset
from edge_adapt.head import ENGINES

Row = dict[str, Any]
BARE_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {"pixels": numpy.zeros([1, *session.get_inputs()[0].shape[1:]], numpy.uint8)})
print(flush=True)
"""


def output_of(*words: object, stdin: str | None = None) -> str:
    done = subprocess.run([sys.executable, *map(str, words)], input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def first_line_ms(*words: object) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout
            process.stdout.readline()
            times.append(1000 * (time.perf_counter() - started))
    return float(np.median(times))


def tasks(args: argparse.Namespace, scratch: Path) -> dict[str, Row]:
    samples = evaluation.shuffled(read_dataset(args.site))[: args.frames]
    first, manifest = args.bundles[0], manifest_of(args.bundles[0])
    if len({manifest_of(bundle).preprocessing for bundle in args.bundles}) > 1:
        raise SystemExit("bundles in one run must have the same preprocessing")
    with (scratch / "pixels").open("wb") as file:
        for sample in samples:
            file.write(manifest.preprocessing.pixels(sample.path).tobytes())
    (scratch / "list.txt").write_text("\n".join(str(sample.path.resolve()) for sample in samples), encoding="utf-8")
    with contextlib.closing(members.Bundle(first)) as opened:
        (scratch / "stem.onnx").write_bytes(opened.read(members.STEM))
    common = {
        **{"paths": [sample.path for sample in samples], "labels": [sample.label for sample in samples]},
        **{"pixels": scratch / "pixels", "from_files": args.from_files, "paced": False, "weights": args.weights},
        **{"bundle": first, "threads": args.threads[0], "frames": args.frames, "batch": 8},
    }
    found = {"bare stem": {"kind": "stem", "graph": scratch / "stem.onnx", "frames": max(64, args.frames // 2)}}
    for bundle, engine, threads, batch in itertools.product(args.bundles, args.engines, args.threads, args.batches):
        if engine == "torch" or not manifest_of(bundle).split:
            name = f"{bundle.stem}, {engine}, {threads} threads, batch {batch}"
            found[name] = {"kind": "runtime", "bundle": bundle, "engine": engine, "threads": threads, "batch": batch}
    if args.weights:
        from edge_adapt_export import backbones
        from edge_adapt_export.graphs.tracing import serialise, trace_stem

        model = backbones.load(manifest.backbone, args.weights, len(manifest.labels), manifest.preprocessing.size)
        (scratch / "fp32.onnx").write_bytes(serialise(trace_stem(model, manifest.preprocessing)))
        found["fp32"] = {"kind": "fp32", "graph": scratch / "fp32.onnx", "frames": args.baseline_frames}
        found["tent"] = {"kind": "tent", "batch": 64, "frames": args.baseline_frames}
    if args.whole_bundle:
        found["whole-encoder"] = {
            "kind": "runtime",
            "bundle": args.whole_bundle,
            "engine": "torch",
            "frames": args.baseline_frames,
        }
    return {name: common | task for name, task in found.items()}


def timed(task: Row) -> Row:
    return json.loads(output_of(Path(__file__).with_name("timed.py"), stdin=json.dumps(task, default=str)))


def whole_process(task: Row, scratch: Path) -> Row:
    """Latency at a camera's pace, start-up, and for a bundle the peak of a real `run` over the files."""
    row = timed(task | {"paced": True, "batch": 1, "frames": min(task["frames"], 600)})
    if task["kind"] != "runtime":
        return row | {"start-up ms": first_line_ms("-c", BARE_SCRIPT, task["graph"])}
    run = ("-m", "edge_adapt", "run", task["bundle"], "--engine", task["engine"], "--threads", task["threads"])
    last = output_of(*run, scratch / "list.txt", "--out", scratch / "out.jsonl", "--metrics", "-").splitlines()[-1]
    return row | {
        "start-up ms": first_line_ms(*run, task["paths"][0]),
        "run peak MiB": json.loads(last)["peak_rss_mib"],
    }


def ratios(results: dict[str, Row]) -> list[Row]:
    torch_mib = (
        float(output_of("-c", "import torch; from edge_adapt import device; print(device.peak_rss_mib())"))
        if any("torch" in name for name in results)
        else 0
    )
    bare, rows = results["bare stem"], list[Row]()
    for name, row in results.items():
        if "run peak MiB" not in row:
            continue
        rows.append({"ratios of": name})
        for other in ("tent", "whole-encoder", "fp32"):
            if other in results:
                speed = results[other]["settled frames/s"]
                rows[-1] |= {
                    f"x {other}": row["frames/s"] / speed,
                    f"settled x {other}": row["settled frames/s"] / speed,
                }
        rows[-1] |= {
            "settled time / bare": bare["settled frames/s"] / row["settled frames/s"],
            "p99 / bare p50": row["frame p99 ms"] / bare["frame p50 ms"],
            "start-up / bare": row["start-up ms"] / bare["start-up ms"],
            "RAM / tent": row["run peak MiB"] / results["tent"]["peak_rss_mib"] if "tent" in results else None,
            "MiB over import torch": row["run peak MiB"] - torch_mib if ", torch," in name else None,
        }
    return rows


def plot(results: dict[str, Row], path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for axes, column in zip(figure.subplots(1, 2), ("accuracy", "peak_rss_mib"), strict=True):
        for name, row in results.items():
            axes.scatter(row["frames/s"], np.nan if row[column] is None else row[column], label=name)
        axes.set(xscale="log", xlabel="frames a second", ylabel=column)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Path)
    parser.add_argument("--site", type=Path, required=True, metavar="DATA")
    parser.add_argument("--weights", type=Path, help="the first bundle's state dict, for fp32 and Tent")
    parser.add_argument("--whole-bundle", type=Path, help="the first bundle's model, exported with --split input")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--threads", nargs="+", type=int, default=[device.cores()])
    parser.add_argument("--batches", nargs="+", type=int, choices=(1, 8), default=[8], help="predict, or stream")
    parser.add_argument("--frames", type=int, default=3072)
    parser.add_argument("--baseline-frames", type=int, default=256, help="match --frames to compare accuracy")
    parser.add_argument("--from-files", action="store_true", help="include decoding")
    parser.add_argument("--rounds", type=int, default=1, help="take turns this many times, and report medians")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        planned = tasks(args, Path(scratch))
        rounds = [{name: timed(task) for name, task in planned.items()} for _ in range(args.rounds)]
        results = {}
        for name, task in planned.items():
            results[name] = {"frames": task["frames"]} | {
                column: None if value is None else float(np.median([one[name][column] for one in rounds]))
                for column, value in rounds[0][name].items()
            }
            if name not in ("fp32", "tent", "whole-encoder"):
                results[name] |= whole_process(task, Path(scratch))
    rows = [{"contender": name} | {k: v for k, v in row.items() if v is not None} for name, row in results.items()]
    reporting.publish(args.out, "resources", [rows, ratios(results)], rounds)
    plot(results, args.out / "resources.png")


if __name__ == "__main__":
    main()
