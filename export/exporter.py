"""From a trained model and its source images to one bundle."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from edge_adapt import archive, device
from edge_adapt import bundle as members
from edge_adapt.archive import Arrays
from edge_adapt.bundle import Manifest, write_bundle
from edge_adapt.datasets import Sample
from edge_adapt.errors import EdgeAdaptError
from edge_adapt.head import stages as staging
from edge_adapt.images import Pixels, Preprocessing
from edge_adapt.synthetic import blobs
from edge_adapt_export import backbones, data, head, mismatch, rehearsal, stems
from edge_adapt_export.graphs import surgery
from edge_adapt_export.graphs.tracing import Normalise, serialise, trace_stem
from edge_adapt_export.reference import measure_reference

BANK_IMAGES_PER_CLASS = 300
MOST_BANK_IMAGES = 20_000
MOST_VALIDATION_IMAGES = 1_000
CALIBRATION_IMAGES = 96
REFERENCE_IMAGES = 400
CHECK_FRAMES = 3
GUARD_FRAMES = {"pooled": 224, "split": 32}

log = logging.getLogger(__name__)


def export(
    model: nn.Module,
    source: data.Data | Sequence[data.Data],
    out: str | Path,
    *,
    validation: data.Data | None = None,
    site: Sequence[Path] = (),
    labels: Sequence[str] | str | Path | None = None,
    preprocessing: Preprocessing | None = None,
    precision: str = "auto",
    split: str | None = None,
    backbone: str | None = None,
    check: bool = True,
) -> Manifest:
    """Write a bundle and return its manifest.

    Args:
        model: Any module that takes normalised RGB images and ends in a linear classifier. It is not changed.
        source: The labelled images that it was trained on: one DATA argument, or one for each domain.
        validation: Labelled images that it was not trained on. By default, part of `source` is held back.
        site: Any site images that it was trained to fit. The device then does not undo their shift.
        labels: The classes in the model's order, or a file of them. By default they are sorted.
        precision: One of `stems.PRECISIONS`.
        split: The stage of a timm model at which the head begins, or `input`. By default it is the pooling.
        check: Refuse when validation shows that the labels or preprocessing do not fit the model.
    """
    out, preprocessing = Path(out), preprocessing or Preprocessing()
    if precision not in stems.PRECISIONS:
        raise EdgeAdaptError(f"the precision must be one of {', '.join(stems.PRECISIONS)}, not {precision!r}")
    if out.is_dir():
        raise EdgeAdaptError(f"{out} is a folder: name the bundle's file")
    out.parent.mkdir(parents=True, exist_ok=True)
    splits = data.gather(source, validation, labels)
    job = _Job(backbones.for_export(model), splits, preprocessing, split)

    traced = trace_stem(job.front, preprocessing)
    layout = surgery.analyse(traced, whole=split is None)
    graph = surgery.prepare(traced, layout)
    exact = job.attempt(stems.Candidate("fp32", graph, layout))
    log.info("validation accuracy: %.1f%% on %d images", 100 * exact.accuracy, len(exact.labels))
    if check:
        mismatch.check_preprocessing(preprocessing, job.correct_with)
        mismatch.check_labels(splits.labels, exact.labels, exact.predicted)
    calibration = (pixels for pixels, _ in job.frames(job.source[:CALIBRATION_IMAGES], "calibrating"))
    chosen = stems.choose(precision, graph, layout, calibration, exact, job.attempt)
    stem = chosen.stem
    log.info("chose %s", stem.precision)

    tensors = job.head_tensors(chosen)
    probe = serialise(surgery.with_site(graph, layout, probe=True)) if layout.adapted else None
    sample = job.frames(job.source[: max(REFERENCE_IMAGES, 2 * len(splits.labels))], "statistics")
    fitted = job.answered(stem, site[:: len(site) // REFERENCE_IMAGES + 1])
    widths = list(layout.adapted.values())
    of_pixels, of_channels = measure_reference(sample, fitted, len(splits.labels), probe, widths, device.cores())
    pixels = blobs(preprocessing.size, CHECK_FRAMES)  # Synthetic, so that no source image ships.
    contents = stem.members | {
        members.HEAD: archive.pack(tensors),
        members.REFERENCE: archive.pack(of_pixels | of_channels),
        members.CHECK: archive.pack({"pixels": pixels, "features": np.stack([stem(frame) for frame in pixels])}),
    }
    contents |= ({members.PROBE: probe} if probe else {}) | ({} if split else head.trace_graphs(tensors))
    report = {
        "validation_images": len(exact.labels),
        "validation_accuracy": round(chosen.accuracy, 4),
        "fp32_accuracy": round(exact.accuracy, 4),
        "fp32_agreement": round(chosen.agreement(exact), 4),
        "fp32_cosine": round(chosen.cosine(exact), 4),
        "adapted_layers": len(layout.adapted),
        "prototypes": int((tensors["cluster_size"] > 0).sum()),
    }
    name = job.architecture or backbone or type(model).__name__
    manifest = Manifest(
        splits.labels, preprocessing, name, stem.precision, split, stem.site_offset, layout.activation_bytes, report
    )
    if probe and not split and rehearsal.statistics_harm(manifest, contents, job.validation):
        del contents[members.PROBE], contents[members.STEM_INPUT]
        contents[members.REFERENCE] = archive.pack(of_pixels)
        manifest = dataclasses.replace(manifest, site_offset=None, report=report | {"adapted_layers": 0})
    write_bundle(out, manifest, contents)
    log.info("wrote %s (%.1f MB)", out, out.stat().st_size / 1e6)
    return manifest


class _Job:
    """One model and its images. Only features are ever kept."""

    def __init__(self, model: nn.Module, splits: data.Splits, preprocessing: Preprocessing, split: str | None) -> None:
        self._names, self._reader = splits.labels, data.Reader(preprocessing)
        self._indices = {label: index for index, label in enumerate(splits.labels)}
        most = min(MOST_BANK_IMAGES, BANK_IMAGES_PER_CLASS * len(splits.labels))
        self.source = data.interleaved(splits.train)[:most]
        self.validation = data.interleaved(splits.validation)[:MOST_VALIDATION_IMAGES]

        example = Normalise(preprocessing)(torch.from_numpy(blobs(preprocessing.size, 2)))
        self._encoder, self._classifier = backbones.separate(model, example)
        if self._classifier.out_features != len(splits.labels):
            raise EdgeAdaptError(
                f"the model has {self._classifier.out_features} classes and the labels name {len(splits.labels)}"
            )
        self.architecture: str | None = getattr(model, "pretrained_cfg", {}).get("architecture")
        self.front, self._stages = self._encoder, None
        if split:
            if not self.architecture:
                raise EdgeAdaptError("--split needs a timm model, which the device can rebuild by name")
            self.front, self._stages = staging.split(model, split)

    def frames(self, samples: Sequence[Sample], title: str) -> Iterator[tuple[Pixels, int]]:
        return ((pixels, self._indices[sample.label]) for sample, pixels in self._reader.read(samples, title))

    def answered(self, stem: stems.Candidate, paths: Sequence[Path]) -> Iterator[tuple[Pixels, int]]:
        """Unlabelled images, each with the model's label."""
        for _, pixels in self._reader.read([Sample(path, "") for path in paths], "site"):
            yield pixels, int(head.logits_of(self._classifier, self._pooled(stem(pixels))[None]).argmax())
        if paths and self._reader.broken.issuperset(paths):
            raise EdgeAdaptError("none of the site images can be read")

    @torch.no_grad()
    def _pooled(self, x: np.ndarray) -> np.ndarray:
        return x if self._stages is None else self._stages(torch.from_numpy(x[None]))[0].numpy()

    def _features(self, stem: Callable[[Pixels], np.ndarray], samples: Sequence[Sample], title: str) -> head.Features:
        rows = [(self._pooled(stem(pixels)), label) for pixels, label in self.frames(samples, title)]
        if not rows:
            raise EdgeAdaptError(f"none of the {title} images can be read")
        return head.Features(*map(np.array, zip(*rows, strict=True)))

    def attempt(self, stem: stems.Candidate) -> stems.Trial:
        x, labels = self._features(stem, self.validation, "validation")
        return stems.Trial(stem, x, labels, head.logits_of(self._classifier, x).argmax(1))

    @torch.no_grad()
    def correct_with(self, preprocessing: Preprocessing) -> np.ndarray:
        """Which of a few validation images the PyTorch model gets right under other preprocessing."""
        model = nn.Sequential(Normalise(preprocessing), self._encoder, self._classifier)
        samples = [sample for sample in self.validation if sample.path not in self._reader.broken][:100]
        try:
            answers = [model(torch.tensor(preprocessing.pixels(s.path)[None])).argmax().item() for s in samples]
        except (RuntimeError, AssertionError):  # A model with a fixed input size.
            return np.zeros(len(samples), bool)
        return np.array(answers) == [self._indices[sample.label] for sample in samples]

    def head_tensors(self, chosen: stems.Trial) -> Arrays:
        source = self._features(chosen.stem, self.source, "source")
        if unread := sorted(set(range(len(self._names))) - set(source.labels)):
            raise EdgeAdaptError(f"no source image of {self._names[unread[0]]} can be read")
        if not np.isfinite(source.x).all():
            raise EdgeAdaptError(f"the {chosen.stem.precision} stem gives NaN or infinity on source images")
        tensors = head.build_head(self._classifier, source, head.Features(chosen.x, chosen.labels))

        # The guard holds the head to the frozen answers, on source frames that it got right where possible.
        answers = head.logits_of(self._classifier, source.x).argmax(1)
        rows = np.argsort(answers != source.labels, kind="stable")[
            : GUARD_FRAMES["split" if self._stages else "pooled"]
        ]
        tensors |= {
            "guard": source.x[rows],
            "guard_features": source.x[rows, : self._classifier.in_features],
            "guard_labels": answers[rows],
        }
        if self._stages:
            readable = [sample for sample in self.source if sample.path not in self._reader.broken]
            guard = [chosen.stem(pixels) for pixels, _ in self.frames([readable[row] for row in rows], "guard")]
            tensors |= {"guard": np.stack(guard)} | head.stage_arrays(self._stages)
        return tensors
