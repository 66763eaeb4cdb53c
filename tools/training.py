"""What each training recipe is worth, through the exported bundle and the real runtime.

    python tools/training.py pacs ../shared/pacs --runs plain augmented robust robust+site
    python tools/training.py fashion FOLDER       # a folder written by tools/fashion.py

A run that ends in `+site` trains with half of the site's images, unlabelled. `half` columns score
the other half; `all` columns score the whole site, for runs that saw none of it. Runs are kept under
--out, so a stopped benchmark goes on where it was.
"""

import argparse
import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import reporting
import torch
from cases import DOMAINS

from edge_adapt import Runtime, evaluation
from edge_adapt.datasets import Sample, read_dataset
from edge_adapt_export import Settings, backbones, export_run, train
from edge_adapt_export.calibration import calibration_error

Row = dict[str, Any]


class Job(NamedTuple):
    run: str
    settings: Settings
    sites: list[Path]
    """Each is scored. A `+site` run has only one."""
    out: Path

    @property
    def folder(self) -> Path:
        return self.out / "runs" / "-".join([Path(self.settings.backbone).name, self.run, self.sites[0].name])


def score(bundle: Path, samples: list[Sample], name: str) -> Row:
    row = {}
    for method, column in (("none", "frozen"), ("adapac", "adapted")):
        with Runtime(bundle, method=method, engine="onnx") as runtime:
            answers: list[Any] = list(runtime.stream(sample.path for sample in samples))
        right = np.array([answer.label == sample.label for answer, sample in zip(answers, samples, strict=True)])
        row[f"{name} {column}"] = 100 * right.mean()
        row[f"{name} {column} ECE"] = 100 * calibration_error(
            np.array([answer.confidence for answer in answers]), right
        )
    return row


def shuffled(site: Path) -> list[Sample]:
    return evaluation.shuffled(read_dataset(site))


def run(job: Job) -> list[Row]:
    recipe, with_site, _ = job.run.partition("+site")
    settings, bundle = dataclasses.replace(job.settings, recipe=recipe), job.folder / "model.eab"
    job.folder.mkdir(parents=True, exist_ok=True)
    if with_site:
        listing = job.folder / "site.txt"
        listing.write_text("\n".join(str(sample.path.resolve()) for sample in shuffled(job.sites[0])[::2]))
        settings = dataclasses.replace(settings, site=listing)
    trained = train(settings, job.folder, resume=True)
    torch.cuda.empty_cache()
    precision = export_run(job.folder, bundle).precision
    rows = [
        {"backbone": settings.backbone, "run": job.run, "site": site.name, "precision": precision}
        | score(bundle, shuffled(site)[1::2], "half")
        | ({} if with_site else score(bundle, shuffled(site), "all"))
        for site in job.sites
    ]
    print(reporting.table(rows), flush=True)
    return [row | {name: trained[name] for name in ("device", "chosen_epoch", "history")} for row in rows]


def plan(args: argparse.Namespace) -> list[Job]:
    def job(name: str, backbone: str, source: list[Path], sites: list[Path], validation: Path | None = None) -> Job:
        preprocessing = backbones.trained_preprocessing(backbone)
        preprocessing = dataclasses.replace(preprocessing, size=args.size or preprocessing.size)
        options = {"epochs": args.epochs, "weights": args.weights, "seed": args.seed, "validation": validation}
        return Job(name, Settings(source, backbone, preprocessing=preprocessing, **options), sites, args.out)

    if args.data_set == "pacs":
        return [
            job(name, backbone, [args.data / other for other in DOMAINS if other != site], [args.data / site])
            for backbone in args.backbones or ["timm/resnet18.tv_in1k"]
            for name in args.runs or ["robust+site", "robust", "augmented", "plain"]
            for site in args.domains
        ]
    sites = [args.data / "poisson", args.data / "blur"]
    return [
        job(name, backbone, [args.data / "train"], scored, args.data / "validation")
        for backbone in args.backbones or ["small", "small-d4"]
        for name in args.runs or ["plain", "sidda+site", "robust+site"]
        for scored in ([[site] for site in sites] if name.endswith("+site") else [[args.data / "clean", *sites]])
    ]


def take_cores(shares: "multiprocessing.Queue[list[int]]") -> None:
    cores = shares.get()
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_set", choices=("pacs", "fashion"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", help="recipes of `edge-adapt train`, each with or without +site")
    parser.add_argument("--backbones", nargs="+")
    parser.add_argument("--domains", nargs="+", choices=DOMAINS, default=DOMAINS)
    parser.add_argument("--weights", type=Path, help="the pretrained state dict, where it cannot be downloaded")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--size", type=int, help="the images' side in pixels, where the backbone's own is too slow")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on its own cores")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()

    context = multiprocessing.get_context("spawn")
    shares = context.Queue()
    for cores in np.array_split(sorted(os.sched_getaffinity(0)), args.jobs):
        shares.put(cores.tolist())
    with ProcessPoolExecutor(args.jobs, context, take_cores, (shares,)) as pool:
        rows = [row for rows in pool.map(run, plan(args)) for row in rows]
    each = [{name: value for name, value in row.items() if name != "history"} for row in rows]
    means = [
        {"mean of": backbone, "run": name}
        | {column: np.mean([row[column] for row in group]) for column, v in group[0].items() if isinstance(v, float)}
        for backbone, name in dict.fromkeys((row["backbone"], row["run"]) for row in each)
        for group in [[row for row in each if (row["backbone"], row["run"]) == (backbone, name)]]
    ]
    reporting.publish(args.out, f"training-{args.data_set}", [each, means if args.data_set == "pacs" else []], rows)


if __name__ == "__main__":
    main()
