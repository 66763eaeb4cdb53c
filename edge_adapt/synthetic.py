"""Frames that show nothing, for self-checks and for timing without a camera."""

import numpy as np
from PIL import Image

from edge_adapt.images import Pixels


def blobs(size: int, count: int) -> Pixels:
    """(count, size, size, 3) pictures with colour and contrast at every scale. They are the same every time."""
    rng = np.random.default_rng(0)
    frames = np.empty((count, size, size, 3), np.uint8)
    for frame in frames:
        coarse = (Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)) for side in (3, 9, 27, 81))
        mixed = np.mean([np.asarray(layer.resize((size, size))) for layer in coarse], axis=0)
        frame[:] = np.clip(2.5 * (mixed - 128) + 128, 0, 255)
    return frames
