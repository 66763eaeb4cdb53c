"""Statistics of validation answers: a temperature for the confidence, its error, and the reach of chance."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax


def fit_sharpness(logits: np.ndarray, labels: np.ndarray) -> float:
    """The factor on `logits` with the least cross-entropy: the inverse of a calibration temperature.

    Labels are smoothed by one pseudo-error, so that a flawless validation set does not drive it to infinity.
    """
    doubt = 1 / (len(labels) + 2)

    def loss(log_factor: float) -> float:
        log_p = log_softmax(logits * np.exp(log_factor), axis=1)
        return -((1 - doubt) * log_p[np.arange(len(labels)), labels].mean() + doubt * log_p.mean())

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded").x))


def reliability(confidence: np.ndarray, correct: np.ndarray, bins: int = 15) -> np.ndarray:
    """Rows of mean confidence, accuracy and share of the frames, for each non-empty confidence bin."""
    index = np.minimum((confidence * bins).astype(int), bins - 1)
    return np.array(
        [(confidence[m].mean(), correct[m].mean(), m.mean()) for m in (index == i for i in np.unique(index))]
    )


def calibration_error(confidence: np.ndarray, correct: np.ndarray) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy."""
    mean, accuracy, share = reliability(confidence, correct).T
    return float((share * np.abs(mean - accuracy)).sum())


def paired_noise(first: np.ndarray, second: np.ndarray) -> float:
    """By how many images two models' scores differ by chance: the root of the number that they answer differently."""
    return float((first != second).sum() ** 0.5)
