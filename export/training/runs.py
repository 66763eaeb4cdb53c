"""A training run: its settings, its loop of epochs and checkpoints, and the folder that holds it."""

import dataclasses
import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

from edge_adapt import archive, files
from edge_adapt.bundle import Manifest
from edge_adapt.datasets import Sample, read_dataset
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Preprocessing
from edge_adapt_export import backbones, data
from edge_adapt_export.exporter import export
from edge_adapt_export.training import loading, ranks
from edge_adapt_export.training.recipe import RECIPES, RecipeTrainer
from edge_adapt_export.training.report import write_report

DESCRIPTION, WEIGHTS, CHECKPOINT, REPORT = "run.json", "model.safetensors", "checkpoint.pt", "report.html"
DEFAULT_STEPS = 1500
SCORED_IMAGES = 2000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    source: Sequence[str | Path]
    backbone: str
    site: str | Path | None = None
    validation: str | Path | None = None
    labels: Path | None = None
    preprocessing: Preprocessing | None = None
    """By default, the backbone's own."""
    recipe: str = "robust"
    epochs: int | None = None
    """By default, enough for `DEFAULT_STEPS`, within 10 to 100."""
    batch_size: int = 48
    lr: float | None = None
    patience: int | None = None
    """Stop after this many epochs without a better checkpoint. By default, half of `epochs`."""
    seed: int = 0
    weights: Path | None = None
    """A state dict to start from, in place of the backbone's pretrained one."""
    pretrained: bool = True


def train(settings: Settings, out: str | Path, resume: bool = False, device: str | None = None) -> dict[str, Any]:
    """Train into the folder `out`, and return what its `run.json` holds."""
    out = Path(out)
    if settings.recipe not in RECIPES:
        raise EdgeAdaptError(f"the recipe must be one of {', '.join(RECIPES)}, not {settings.recipe!r}")
    if settings.recipe == "sidda" and not settings.site:
        raise EdgeAdaptError("the sidda recipe aligns to site images: give --site")
    if not resume and any((out / name).exists() for name in (CHECKPOINT, DESCRIPTION)):
        raise EdgeAdaptError(f"{out} already holds a run: pass --resume to go on with it, or choose another folder")
    chosen = ranks.pick_device(device)
    with ranks.joined(chosen):
        run = _Run(settings, out, chosen)
        out.mkdir(parents=True, exist_ok=True)
        if resume and (out / CHECKPOINT).exists():
            run.restore()
        while not run.finished():
            run.epoch()
        return run.finish()


class _Run:
    def __init__(self, settings: Settings, out: Path, device: torch.device) -> None:
        self.settings, self.out = settings, out
        self.preprocessing = settings.preprocessing or backbones.trained_preprocessing(settings.backbone)
        splits = data.gather(settings.source, settings.validation, settings.labels, settings.seed)
        site = _site_samples(Path(settings.site)) if settings.site else None
        self.labels = splits.labels
        torch.manual_seed(settings.seed)
        pretrained = settings.backbone not in backbones.SMALL and (settings.pretrained or bool(settings.weights))
        model = backbones.create(
            settings.backbone, len(self.labels), self.preprocessing.size, pretrained and not settings.weights
        )
        if settings.weights:
            backbones.start_from(model, settings.weights)

        self.source = loading.ImageSet(splits.train, self.labels, self.preprocessing)
        self.validation = loading.ImageSet(splits.validation, self.labels, self.preprocessing)
        self.site = loading.ImageSet(site, self.labels, self.preprocessing) if site else None
        if unread := sorted(set(self.labels) - {sample.label for sample in self.source.samples}):
            raise EdgeAdaptError(f"no source image of {unread[0]} can be read")
        if not len(self.validation) or (self.site is not None and not len(self.site)):
            raise EdgeAdaptError(f"none of the {'site' if len(self.validation) else 'validation'} images can be read")

        self.batch_size = max(2, min(settings.batch_size, len(self.source)))
        self.steps = math.ceil(len(self.source) / (self.batch_size * ranks.count()))
        self.epochs = settings.epochs or min(max(math.ceil(DEFAULT_STEPS / self.steps), 10), 100)
        self.source_batches = loading.Batches(self.source, [])
        self.site_batches = loading.Batches(self.site, []) if self.site else None
        self.trainer = RecipeTrainer(
            model.to(memory_format=torch.channels_last) if pretrained else model,
            self.source_batches,
            self.site_batches,
            RECIPES[settings.recipe],
            self.preprocessing,
            len(self.labels),
            self.epochs * self.steps,
            lr=settings.lr or backbones.step_size(model, pretrained),
            eta_lr=0.3 / (self.epochs * self.steps),
            warmup_epochs=round(self.epochs * (0.15 if pretrained else 0.3)),
            device=str(device),
            mixed_precision=ranks.gains_from_mixed_precision(device),
        )
        self.first_features = self._features()
        self.best: dict[str, Any] = {"score": math.inf, "improved": 0, "epoch": 0, "weights": {}}
        identity = (settings, self.source.samples, self.site and self.site.samples, ranks.count())
        self.fingerprint = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()

    def _features(self) -> list[np.ndarray]:
        sets = [images for images in (self.validation, self.site) if images]
        return [self.trainer.outputs(images.in_order(most=600))[0].numpy() for images in sets]

    def finished(self) -> bool:
        done = len(self.trainer.history)
        patience = self.settings.patience or max(3, self.epochs // 2)
        return done >= self.epochs or done - max(self.best["improved"], self.trainer.warmup_epochs) >= patience

    def epoch(self) -> None:
        # Each epoch's randomness depends only on its number, which is what makes resuming exact.
        number = len(self.trainer.history) + 1
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, number, ranks.rank()]).generate_state(1)[0]))
        self.source_batches.batches = loading.draw(self.source, self.steps, self.batch_size, balanced=True)
        if self.site and self.site_batches is not None:
            self.site_batches.batches = loading.draw(self.site, self.steps, self.batch_size, balanced=False)
        row = self.trainer.fit(1)[-1]
        row |= self._scores()
        # Warm-up epochs have not met the site, so the first epoch after them always takes over.
        improved = row["score"] < self.best["score"] or number <= self.trainer.warmup_epochs + 1
        if improved:
            self.best |= {"score": row["score"], "improved": number}
        # Within one standard error of the best score, more training wins.
        noise = math.sqrt(row["val_acc"] * (1 - row["val_acc"]) / min(len(self.validation), SCORED_IMAGES))
        if row["score"] <= self.best["score"] + noise:
            weights = {name: value.cpu().clone() for name, value in self.trainer.scored_model().state_dict().items()}
            self.best |= {"epoch": number, "weights": weights}
        if ranks.rank() == 0:
            site = "" if row["tgt_acc"] is None else f", site {row['tgt_acc']:.1%} (only tracked)"
            log.info(
                "epoch %d/%d: loss %.3f, validation %.1f%%%s",
                number,
                self.epochs,
                row["ce_loss"],
                100 * row["val_acc"],
                site,
            )
            with archive.replacing(self.out / CHECKPOINT) as file:
                torch.save(
                    {"trainer": self.trainer.state_dict(), "best": self.best, "fingerprint": self.fingerprint}, file
                )

    def _scores(self) -> dict[str, Any]:
        """The checkpoint's score, lower being better. It uses no site label."""
        _, logits, labels = self.trainer.outputs(self.validation.in_order(most=SCORED_IMAGES))
        assert labels is not None
        scores: dict[str, Any] = {"val_loss": functional.cross_entropy(logits, labels).item()}
        scores["val_acc"] = (logits.argmax(1) == labels).float().mean().item()
        score = 1 - scores["val_acc"]
        if self.site:
            _, logits, labels = self.trainer.outputs(self.site.in_order(most=SCORED_IMAGES))
            assert labels is not None
            scores["site_doubt"] = 1 - logits.softmax(1).amax(1).mean().item()
            score += scores["site_doubt"] * RECIPES[self.settings.recipe].align
            if (labels >= 0).any():
                scores["tgt_acc"] = (logits.argmax(1) == labels)[labels >= 0].float().mean().item()
        return scores | {"score": ranks.average(torch.tensor(score, device=self.trainer.device)).item()}

    def restore(self) -> None:
        path = self.out / CHECKPOINT
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged file can fail almost anywhere in this reader.
            raise EdgeAdaptError(f"{path} is damaged: train again into another folder") from error
        if state["fingerprint"] != self.fingerprint:
            raise EdgeAdaptError(
                f"{self.out} was started with other settings, images or ranks: resume it with the same"
            )
        self.trainer.load_state_dict(state["trainer"])
        self.best = state["best"]
        log.info("resuming after epoch %d", len(self.trainer.history))

    def finish(self) -> dict[str, Any]:
        self.trainer.scored_model().load_state_dict(self.best["weights"])
        fits_site = RECIPES[self.settings.recipe].uses_site
        description = {
            "backbone": self.settings.backbone,
            "recipe": self.settings.recipe,
            "labels": self.labels,
            "preprocessing": dataclasses.asdict(self.preprocessing),
            "device": str(self.trainer.device),
            "chosen_epoch": self.best["epoch"],
            "history": self.trainer.history,
            "train": [[str(path), label] for path, label in self.source.samples],
            "validation": [[str(path), label] for path, label in self.validation.samples],
            "site": [str(path.resolve()) for path, _ in self.site.samples] if self.site and fits_site else [],
        }
        if ranks.rank() == 0:
            weights = backbones.unwrapped(self.trainer.scored_model()).state_dict()
            with archive.replacing(self.out / WEIGHTS) as file:
                file.write(safetensors.torch.save({name: value.contiguous().cpu() for name, value in weights.items()}))
            with archive.replacing(self.out / DESCRIPTION) as file:
                file.write(json.dumps(description, indent=1).encode())
            write_report(
                self.out / REPORT,
                description,
                self.trainer,
                self.source,
                self.validation,
                self.first_features,
                self._features(),
            )
            log.info("chose epoch %d; see %s", self.best["epoch"], self.out / REPORT)
        return description


def _site_samples(site: Path) -> list[Sample]:
    """A site's images, from a folder, list or CSV. Parent folders named like classes count as tracked labels."""
    if not site.is_dir():
        return read_dataset(site)
    paths = files.images_in(site)
    if not paths:
        raise EdgeAdaptError(f"the site folder {site} holds no images")
    return [Sample(path, files.tidy_name(path.parent.name)) for path in paths]


def export_run(run: str | Path, out: str | Path, precision: str = "auto", split: str | None = None) -> Manifest:
    """Export the model that `train` chose, with the images and preprocessing that it used."""
    run = Path(run)
    if not (run / DESCRIPTION).is_file():
        unfinished = ": finish it with train --resume" if (run / CHECKPOINT).exists() else ""
        raise EdgeAdaptError(f"{run} is not a finished training run{unfinished}")
    try:
        description = json.loads(files.read_text(run / DESCRIPTION))
        preprocessing, labels = Preprocessing(**description["preprocessing"]), description["labels"]
        train, held = (
            [Sample(Path(path), label) for path, label in description[name]] for name in ("train", "validation")
        )
        backbone, site = description["backbone"], [Path(path) for path in description["site"]]
    except (ValueError, KeyError, TypeError) as error:
        raise EdgeAdaptError(f"{run / DESCRIPTION} is damaged: {error}") from error
    return export(
        backbones.load(backbone, run / WEIGHTS, len(labels), preprocessing.size),
        train,
        out,
        validation=held,
        site=site,
        labels=labels,
        preprocessing=preprocessing,
        precision=precision,
        split=split,
        backbone=backbone,
        check=False,
    )
