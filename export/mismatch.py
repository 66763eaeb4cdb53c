"""Catching labels or preprocessing that do not belong to the weights, before a bundle is made."""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import confusion_matrix

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.images import Preprocessing
from edge_adapt_export.calibration import paired_noise

USUAL_NORMALISATIONS = (
    (Preprocessing.mean, Preprocessing.std),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
)


def check_labels(names: list[str], truth: np.ndarray, predicted: np.ndarray) -> None:
    """Refuse when classes are swapped with each other, or the model is little better than chance."""
    counts = confusion_matrix(truth, predicted, labels=range(len(names)))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    swapped = [
        (names[row], names[column])
        for row, column in zip(*linear_sum_assignment(-counts), strict=True)
        if counts[row].sum() >= 4 and shares[row, column] >= 0.7 and shares[row, row] <= 0.1
    ]
    accuracy = f"validation accuracy is {(truth == predicted).mean():.1%}"
    if len(swapped) >= 2:
        raise EdgeAdaptError(
            f"{accuracy}, and images of {swapped[0][0]} are answered as {swapped[0][1]}:"
            " the class order is not the model's, so give it with --labels"
        )
    chance = 1 / len(names)
    if shares.diagonal()[counts.any(1)].mean() < chance + 0.2 * (1 - chance):
        raise EdgeAdaptError(
            f"{accuracy}, little better than chance: check --labels, --size, --crop, --mean and --std against training"
        )


def check_preprocessing(given: Preprocessing, correct: Callable[[Preprocessing], np.ndarray]) -> None:
    """Refuse when a usual normalisation or size is clearly better. `correct` marks each of some images."""
    ours = correct(given)
    if ours.mean() >= 0.9:
        return
    others = [dataclasses.replace(given, mean=mean, std=std) for mean, std in USUAL_NORMALISATIONS]
    others.append(dataclasses.replace(given, size=Preprocessing.size))
    best, theirs = max(((other, correct(other)) for other in others if other != given), key=lambda pair: pair[1].sum())
    if int(theirs.sum()) - int(ours.sum()) > max(0.08 * len(ours), 2.5 * paired_noise(theirs, ours)):
        mean, std = (",".join(map(str, values)) for values in (best.mean, best.std))
        raise EdgeAdaptError(
            f"validation accuracy is {ours.mean():.0%} with this preprocessing and {theirs.mean():.0%} with"
            f" --size {best.size} --mean {mean} --std {std}: give the settings used in training"
        )
