"""What the source looks like to the exposure, the site statistics and the drift signal."""

from collections.abc import Iterable, Sequence

import numpy as np

from edge_adapt.adaptation.scene import looks
from edge_adapt.adaptation.statistics import units
from edge_adapt.archive import Arrays
from edge_adapt.images import Pixels
from edge_adapt.sessions import open_session

RANK = 32
UNUSUAL_SHARE = 0.02
NEAR_FLATTEST = 1.4
"""A frame is stretched only to the levels of images whose range is at most this many times the flattest."""
ANCHOR_SPREAD = 8
"""A darkest or brightest level is an anchor if it varies by no more than this among the usual images."""

Frames = Iterable[tuple[Pixels, int]]


def measure_reference(
    source: Frames, site: Frames, classes: int, probe: bytes | None, widths: Sequence[int], threads: int
) -> tuple[Arrays, Arrays]:
    """Return what is known of the pixels and, with a probe, of the adapted channels.

    `site` holds any site images that the model was trained to fit, with its labels for them.
    """
    session = open_session(probe, threads) if probe else None
    identity = np.repeat(np.array([[1], [0]], np.float32), sum(widths), 1)
    seen, labels, fitted = [], [], []
    sums = np.zeros((2, classes, *identity.shape), np.float32)
    for is_site, frames in enumerate((source, site)):
        for pixels, label in frames:
            seen += looks([pixels])
            labels.append(label)
            fitted.append(is_site)
            if session:
                sums[is_site, label] += session.run(None, {"pixels": pixels[None], "site": identity})[0][:, 0]
    counts = np.zeros((2, classes))
    np.add.at(counts, (fitted, labels), 1)

    pixel_facts = usual_levels(np.array([look.levels for look in seen]), np.array(labels))
    pixel_facts["look_variance"] = np.var([look.measures for look in seen[: fitted.count(0)]], axis=0)
    channel_facts = _moments(sums, counts) | {"first_channels": np.array(widths[0])} if session else {}
    return _single(pixel_facts), _single(channel_facts)


def usual_levels(levels: np.ndarray, labels: np.ndarray) -> Arrays:
    """The narrowest usual range, levels to stretch to, and the anchors, which are 255 and 0 where there are none."""
    spans = levels[:, 1] - levels[:, 0]
    flattest = _usual(spans, labels)[0]
    near = levels[(spans >= flattest) & (spans <= NEAR_FLATTEST * spans[spans >= flattest].min())]
    lows, highs = (_usual(level, labels) for level in levels.T)
    anchors = [lows[1] if np.ptp(lows) <= ANCHOR_SPREAD else 255, highs[0] if np.ptp(highs) <= ANCHOR_SPREAD else 0]
    return {"flattest": np.array(flattest), "levels": near.mean(0), "anchors": np.array(anchors)}


def _usual(values: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The least and the most that is usual, for the images as a whole or for any class."""
    by_class = [np.median(values[labels == label]) for label in np.unique(labels)]
    return (
        min(np.quantile(values, UNUSUAL_SHARE, method="lower"), *by_class),
        max(np.quantile(values, 1 - UNUSUAL_SHARE, method="higher"), *by_class),
    )


def _moments(sums: np.ndarray, counts: np.ndarray) -> Arrays:
    """From each class's sums and counts, of source and then of site images.

    A class's moments are `moments + class_codes[class] @ class_basis`: low rank, to stay small with many classes.
    """
    (source, site), (source_counts, site_counts) = sums, counts[..., None, None]
    moments = source.sum(0) / source_counts.sum()
    # A class with few images is shrunk toward the average.
    offsets, scale = (source - source_counts * moments) / (source_counts + 1), units(moments)
    left, strengths, right = np.linalg.svd((offsets / scale).reshape(len(offsets), -1), full_matrices=False)
    facts = {
        "moments": moments,
        "class_codes": (left * strengths)[:, :RANK],
        "class_basis": right[:RANK].reshape(-1, *moments.shape) * scale,
    }
    if site_counts.any():
        facts["trained_shift"] = (site - site_counts * offsets).sum(0) / site_counts.sum() - moments
    return facts


def _single(arrays: Arrays) -> Arrays:
    return {name: value.astype(np.float32) for name, value in arrays.items()}
