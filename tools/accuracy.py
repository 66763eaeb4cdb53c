"""Online accuracy on realistic streams, frame by frame through the real runtime, beside the baselines.

python tools/accuracy.py --streams shuffled --seeds 1
python tools/accuracy.py --bundle model.eab --site site/ --validation held-back/
python tools/accuracy.py --methods adapac tent t3a batch-statistics whole-encoder --device cuda
"""

import argparse
import functools
import itertools
import json
import multiprocessing
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cases
import contenders
import numpy as np
import reporting
import streams
from matplotlib.figure import Figure
from tqdm import tqdm

from edge_adapt import archive, device, files
from edge_adapt.datasets import Sample, read_dataset
from edge_adapt_export.calibration import calibration_error

Row = dict[str, Any]
FINISHED = "accuracy-jobs"


@dataclass(frozen=True)
class Bench:
    """A case, with its images decoded once into a file that all workers map."""

    case: cases.Case
    pools: streams.Pools
    images: Path
    machine: contenders.Machine
    seeds: int
    finished: Path
    """The folder that keeps each finished job's rows, for this bundle and these settings."""


class Job(NamedTuple):
    bench: Bench
    kind: str
    seed: int
    method: str
    step: float | None = None


def prepare(case: cases.Case, args: argparse.Namespace, scratch: Path) -> Bench:
    manifest = cases.manifest_of(case.bundle)
    site = read_dataset(case.site)
    home = read_dataset(case.validation) if case.validation and set(args.streams) & set(streams.NEED_SOURCE) else []
    strangers = files.images_in(args.unknown) if args.unknown else []
    samples = site + home + [Sample(path, "") for path in strangers[:: max(1, len(strangers) // 300)]]
    size, path = manifest.preprocessing.size, scratch / f"{case.name}.npy"
    images = np.lib.format.open_memmap(path, "w+", np.uint8, (len(samples), size, size, 3))
    with ThreadPoolExecutor(args.jobs) as decoders:
        for index, pixels in enumerate(decoders.map(manifest.preprocessing.pixels, [s.path for s in samples])):
            images[index] = pixels
    labels = {label: index for index, label in enumerate(manifest.labels)}
    shots = [streams.Shot(index, labels.get(sample.label, streams.UNSCORED)) for index, sample in enumerate(samples)]
    domains = defaultdict(list)
    for shot, sample in zip(shots[len(site) :], home, strict=False):
        domains[sample.path.parent.parent].append(shot)
    pools = streams.Pools(shots[: len(site)], list(domains.values()), shots[len(site) + len(home) :])
    machine = contenders.Machine(args.engine, args.device, args.bfloat16)
    settings = repr((cases.bundle_id(case.bundle), case, machine, args.seeds, args.unknown))
    finished = args.out / FINISHED / f"{case.name}-{zlib.crc32(settings.encode()):08x}"
    finished.mkdir(parents=True, exist_ok=True)
    return Bench(case, pools, path, machine, args.seeds, finished)


@functools.cache
def _frozen_labels(images: Path) -> dict[int, int]:
    """The frozen model's answers for undamaged images, which do not depend on the stream."""
    return {}


def _answer(job: Job, stream: streams.Stream) -> contenders.Answers:
    bench, known = job.bench, _frozen_labels(job.bench.images)
    images = np.load(bench.images, mmap_mode="r")
    asked = stream
    if job.method == "frozen":
        asked = [shot for shot in stream if shot.fault] + list(
            {s for s in stream if not s.fault and s.image not in known}
        )
    frames = streams.frames(asked, images, job.seed)
    answers = contenders.answer(bench.case, job.method, job.step, frames, bench.machine)
    if job.method != "frozen":
        return answers
    known.update((shot.image, label) for shot, label in zip(asked, answers.labels, strict=True) if not shot.fault)
    damaged = iter(answers.labels)
    return contenders.Answers(np.array([next(damaged) if shot.fault else known[shot.image] for shot in stream]), [])


def run(job: Job) -> list[Row]:
    path = job.bench.finished / f"{job.kind} {job.seed} {job.method} {job.step}"
    if not path.exists():
        rows = json.dumps(measure(job), default=float)
        with archive.replacing(path) as file:
            file.write(rows.encode())
    return json.loads(path.read_bytes())


def measure(job: Job) -> list[Row]:
    rng = np.random.default_rng([job.seed, zlib.crc32(job.bench.case.name.encode())])
    variants = list(enumerate(streams.KINDS[job.kind](job.bench.pools, rng)))
    if len(variants) > 1:  # The seeds share out the dominant classes.
        variants = variants[job.seed :: job.bench.seeds]
    return [
        {"case": job.bench.case.name, "stream": job.kind, "seed": job.seed, "variant": variant, "method": job.method}
        | {"step": job.step, **score(stream, _answer(job, stream))}
        for variant, stream in variants
    ]


def score(stream: streams.Stream, answers: contenders.Answers) -> Row:
    truth = np.array([shot.label for shot in stream])
    scored = truth != streams.UNSCORED
    right = (answers.labels == truth)[scored]
    recall = {label: right[truth[scored] == label].mean() for label in np.unique(truth[scored])}
    row = {
        "accuracy": 100 * right.mean(),
        "per_class": 100 * np.mean(list(recall.values())),
        "rarest": 100 * recall[min(recall, key=lambda label: (truth == label).sum())],
        "tenths": [100 * part.mean() for part in np.array_split(right, 10)],
    }
    if answers.predictions:
        reliable, confidence, unknown = np.array(
            [(p.reliable, p.confidence, "unknown" in p.flags) for p in answers.predictions]
        ).T
        row |= {
            "reliable_share": 100 * reliable[scored].mean(),
            "reliable_error": 100 * (~right * reliable[scored]).sum() / max(reliable[scored].sum(), 1),
            "calibration_error": 100 * calibration_error(confidence[scored], right),
            "known_flagged": 100 * unknown[scored].mean(),
            "strangers_flagged": 100 * unknown[~scored].mean() if not scored.all() else None,
            "rollbacks": answers.rollbacks,
        }
    return row


def run_all(pool: Executor, jobs: Sequence[Job], title: str) -> list[Row]:
    return [row for rows in tqdm(pool.map(run, jobs), title, len(jobs), disable=None) for row in rows]


def tune(pool: Executor, benches: Sequence[Bench], methods: Sequence[str]) -> dict[str, float]:
    """Give each baseline the step size that does best on the shuffled streams, site labels and all."""
    grid = [(method, step) for method in methods for step in contenders.STEPS.get(method, ())]
    rows = run_all(pool, [Job(bench, "shuffled", 0, *choice) for choice in grid for bench in benches], "tuning")
    ranked = sorted(grid, key=lambda choice: mean(select(rows, method=choice[0], step=choice[1]), "accuracy"))
    return dict(ranked)


def select(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def mean(rows: Sequence[Row], name: str) -> float:
    return float(np.mean([row[name] for row in rows]))


def tables(rows: list[Row]) -> list[list[Row]]:
    """Accuracy by method, then for `adapac`: its change from frozen, its shuffled figures, and the long run."""
    kinds, methods, names = (list(dict.fromkeys(row[key] for row in rows)) for key in ("stream", "method", "case"))
    overall, per_class, changes, shuffled, long = [], [], [], [], []
    for kind in (kind for kind in kinds if kind != "long"):
        groups = {method: select(rows, stream=kind, method=method) for method in methods}
        overall.append({"accuracy": kind} | {method: mean(group, "accuracy") for method, group in groups.items()})
        per_class.append({"mean per class": kind} | {method: mean(g, "per_class") for method, g in groups.items()})
        if ours := groups.get("adapac"):
            gains = [a["accuracy"] - b["accuracy"] for a, b in zip(ours, groups["frozen"], strict=True)]
            changes.append(
                {"adapac less frozen": kind, "streams": len(gains), "mean": np.mean(gains), "worst": min(gains)}
                | {name: mean(ours, name) - mean(groups["frozen"], name) for name in ("per_class", "rarest")}
                | {"rollbacks": sum(row["rollbacks"] for row in ours)}
                | {name: mean(ours, name) for name in ("known_flagged", "strangers_flagged") if kind == "unknown"}
            )
    for name in names:
        if ours := select(rows, case=name, stream="shuffled", method="adapac"):
            frozen = select(rows, case=name, stream="shuffled", method="frozen")
            columns = ("accuracy", "reliable_share", "reliable_error", "calibration_error")
            shuffled.append(
                {"shuffled": name, "frozen": mean(frozen, "accuracy")} | {c: mean(ours, c) for c in columns}
            )
        for row in select(rows, case=name, stream="long", method="adapac"):
            long.append({"100,000 frames": name, "second tenth": row["tenths"][1], "last tenth": row["tenths"][-1]})
    return [overall, per_class, changes, shuffled, long]


def plot(overall: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(overall)), layout="constrained")
    axes = figure.subplots()
    for method, marker in zip(list(overall[0])[2:], itertools.cycle("osD^v<>P")):
        gains = [row[method] - row["frozen"] for row in overall]
        axes.plot(gains, [row["accuracy"] for row in overall], marker, label=method)
    axes.axvline(0, color="black", linewidth=1)
    axes.set(xlabel="Points of accuracy over the frozen model")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases.add_arguments(parser)
    parser.add_argument("--unknown", type=Path, metavar="FOLDER", help="images of no known class")
    parser.add_argument("--streams", nargs="+", choices=streams.KINDS, default=list(streams.KINDS))
    parser.add_argument("--methods", nargs="+", choices=[*contenders.METHODS, "ablations"], default=["adapac"])
    parser.add_argument("--seeds", type=int, default=3, help="the long stream has one, and runs only adapac")
    parser.add_argument("--engine", choices=("onnx", "torch"), default="onnx")
    parser.add_argument("--device", default="cpu", help="for the PyTorch baselines and split heads")
    parser.add_argument("--bfloat16", action="store_true", help="run the PyTorch baselines in mixed precision")
    parser.add_argument("--step", type=float, help="give the baselines this step size, and do not tune them")
    parser.add_argument("--tuning-cases", type=int, help="tune the baselines on only the first so many models")
    parser.add_argument(
        "--resume", action="store_true", help="keep the streams that an earlier run into --out finished"
    )
    parser.add_argument("--jobs", type=int, default=device.cores())
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    methods = [name for m in args.methods for name in (contenders.ABLATIONS if m == "ablations" else [m])]
    chosen = cases.from_arguments(args, whole="whole-encoder" in methods)
    lacking = [] if args.unknown else ["unknown"]
    lacking += [] if all(case.validation for case in chosen) else streams.NEED_SOURCE
    if skipped := [kind for kind in args.streams if kind in lacking]:
        print(f"Skipped for want of --validation or --unknown: {', '.join(skipped)}")
    kinds = [kind for kind in args.streams if kind not in lacking]

    if not args.resume:
        shutil.rmtree(args.out / FINISHED, ignore_errors=True)

    pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as scratch, pool:
        benches = [prepare(case, args, Path(scratch)) for case in chosen]
        fixed = {method: args.step for method in methods if method in contenders.STEPS}
        steps = fixed if args.step else tune(pool, benches[: args.tuning_cases], methods)
        jobs = [
            Job(bench, kind, seed, method, steps.get(method))
            for method in ("frozen", *methods)
            for kind in kinds
            for bench in benches
            if kind != "long" or method == "adapac"
            for seed in range(1 if kind == "long" else args.seeds)
        ]
        rows = run_all(pool, jobs, "streams")
    results = tables(rows)
    reporting.publish(
        args.out, "accuracy", [*results, [{"step size of": m, "is": str(s)} for m, s in steps.items()]], rows
    )
    if results[0]:
        plot(results[0], args.out / "accuracy.png")


if __name__ == "__main__":
    main()
