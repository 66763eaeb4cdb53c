"""What the source looks like to the site statistics and to the drift signal."""

from collections.abc import Iterable, Sequence

import numpy as np

from edge_adapt.adaptation.scene import looks
from edge_adapt.adaptation.statistics import units
from edge_adapt.archive import Arrays
from edge_adapt.images import Pixels
from edge_adapt.sessions import open_session

RANK = 32

Frames = Iterable[tuple[Pixels, int]]


def measure_reference(
    source: Frames, site: Frames, classes: int, probe: bytes | None, widths: Sequence[int], threads: int
) -> Arrays:
    """Return the looks' variance and, with a probe, the adapted channels' moments.

    A class's moments are `moments + class_codes[class] @ class_basis`: low rank, to stay small with many classes.
    `site` holds any site images that the model was trained to fit, with its labels for them.
    """
    channels = sum(widths)
    session = open_session(probe, threads) if probe else None
    identity = np.stack([np.ones(channels), np.zeros(channels)]).astype(np.float32)

    def measure(pixels: Pixels) -> np.ndarray:
        return session.run(None, {"pixels": pixels[None], "site": identity})[0][:, 0] if session else identity

    sums, counts, seen = np.zeros((classes, 2, channels), np.float32), np.zeros((classes, 1, 1)), []
    for pixels, label in source:
        seen.append(looks([pixels])[0].measures)
        counts[label] += 1
        sums[label] += measure(pixels)
    reference = {"look_variance": np.var(seen, axis=0)}
    if session:
        moments = sums.sum(0) / counts.sum()
        # A class with few images is shrunk toward the average.
        offsets, scale = (sums - counts * moments) / (counts + 1), units(moments)
        left, strengths, right = np.linalg.svd((offsets / scale).reshape(classes, -1), full_matrices=False)
        reference |= {
            "moments": moments,
            "first_channels": np.array(widths[0]),
            "class_codes": (left * strengths)[:, :RANK],
            "class_basis": right[:RANK].reshape(-1, 2, channels) * scale,
        }
        if shifts := [measure(pixels) - moments - offsets[label] for pixels, label in site]:
            reference["trained_shift"] = np.mean(shifts, axis=0)
    return {name: value.astype(np.float32) for name, value in reference.items()}
