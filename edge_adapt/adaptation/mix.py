"""Measures of a mix of classes, given as counts or shares."""

import numpy as np


def lead(counts: np.ndarray) -> np.ndarray:
    """How far each class is along the way from an even share (0) to all of the frames (1)."""
    even = 1 / len(counts)
    return (counts / (counts.sum() or 1) - even) / (1 - even)


def effective_classes(counts: np.ndarray) -> float:
    """How many equally common classes would be as varied as this mix: the exponential of its entropy."""
    shares = counts[counts > 0] / counts.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))
