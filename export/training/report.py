"""One self-contained HTML page that describes a training run."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import softmax
from sklearn.decomposition import PCA
from sklearn.metrics import confusion_matrix

from edge_adapt_export import bank, calibration
from edge_adapt_export.training.loading import Batches, ImageSet
from edge_adapt_export.training.sidda import SIDDATrainer

SHOWN_CLASSES = 30
SAMPLES = 5
CURVES = {
    "Losses": ("ce_loss", "da_loss", "val_loss"),
    "Accuracy": ("src_acc", "val_acc", "tgt_acc"),
    "Loss weights η and blur σ": ("eta1", "eta2", "sigma"),
}


def write_report(
    path: Path,
    run: dict[str, Any],
    trainer: SIDDATrainer,
    source: ImageSet,
    validation: ImageSet,
    before: list[np.ndarray],
    after: list[np.ndarray],
) -> None:
    """`before` and `after` are the validation images' features, then the site's if there is one."""
    _, logits, labels = (np.asarray(part) for part in trainer.outputs(validation.in_order(most=5000)))
    sharpness = calibration.fit_sharpness(logits, labels)
    correct = logits.argmax(1) == labels
    confidences = {"as trained": softmax(logits, 1).max(1), "calibrated": softmax(logits * sharpness, 1).max(1)}
    shown = min(SHOWN_CLASSES, len(run["labels"]))
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        run=run,
        accuracy=correct.mean(),
        temperature=1 / sharpness,
        errors={name: calibration.calibration_error(values, correct) for name, values in confidences.items()},
        curves=_curves(run),
        features=_features(before, after),
        calibration=_calibration(confidences, correct),
        confusion=confusion_matrix(labels, logits.argmax(1), labels=range(len(run["labels"])))[:shown, :shown].tolist(),
        prototypes=_prototypes(trainer, source, run["labels"][:shown]),
    )
    path.write_text(page, encoding="utf-8", errors="replace")


def _embedded(picture: Figure | Image.Image) -> str:
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(buffer, format="webp", dpi=100)
    else:
        picture.save(buffer, "webp")
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def _curves(run: dict[str, Any]) -> str:
    figure, history = Figure(figsize=(11, 3.2), layout="constrained"), run["history"]
    for axes, (title, names) in zip(figure.subplots(1, 3), CURVES.items(), strict=True):
        for name in names:
            if history[0][name] is not None:
                axes.plot([row["epoch"] for row in history], [row[name] for row in history], ".-", label=name)
        axes.axvline(run["chosen_epoch"], color="grey", linestyle=":")
        axes.set(title=title, xlabel="epoch")
        axes.legend()
    return _embedded(figure)


def _features(before: list[np.ndarray], after: list[np.ndarray]) -> str:
    figure = Figure(figsize=(9, 4), layout="constrained")
    for axes, title, sets in zip(figure.subplots(1, 2), ("Before", "After"), (before, after), strict=True):
        points = bank.unit(np.concatenate(sets))
        plane = PCA(2, random_state=0).fit(np.concatenate([points, points]))
        for name, features in zip(("source", "site"), sets, strict=False):
            axes.scatter(*plane.transform(bank.unit(features)).T, s=6, alpha=0.5, label=name)
        axes.set(title=title, xticks=[], yticks=[])
        axes.legend()
    return _embedded(figure)


def _calibration(confidences: dict[str, np.ndarray], correct: np.ndarray) -> str:
    figure = Figure(figsize=(4.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for name, values in confidences.items():
        axes.plot(*calibration.reliability(values, correct, bins=10).T[:2], "o-", label=name)
    axes.set(xlabel="confidence", ylabel="accuracy")
    axes.legend()
    return _embedded(figure)


def _prototypes(trainer: SIDDATrainer, source: ImageSet, names: list[str]) -> list[tuple[str, int, list[str]]]:
    """Each cluster's class, size, and the source images nearest its centre."""
    rows = []
    for label, name in enumerate(names):
        members = (source.labels == label).nonzero().flatten()
        members = members[:: -(-len(members) // 400)]
        z = bank.unit(trainer.outputs(Batches(source, members.split(128)))[0].numpy())
        assignment = bank.cluster(z, bank.MOST_CLUSTERS)
        for slot in np.unique(assignment):
            inside = np.flatnonzero(assignment == slot)
            nearest = inside[np.argsort(-z[inside] @ z[inside].mean(0))[:SAMPLES]]
            pictures = [
                Image.fromarray(pixels).resize((72, 72)) for pixels in source.batch(members[nearest])[0].numpy()
            ]
            rows.append((name, len(inside), [_embedded(picture) for picture in pictures]))
    return rows
