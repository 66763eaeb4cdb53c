"""Exposure: a frame whose range is far narrower than any that the model was trained on is stretched back.

Darkness and haze scale the whole picture. Undoing that on the pixels needs no learning, so it holds from a
fault's first frame, and for any backbone.
"""

import numpy as np

from edge_adapt.adaptation.scene import Look
from edge_adapt.archive import Arrays
from edge_adapt.images import Pixels

TOO_FLAT = (0.45, 0.6)
"""Shares of the source's `flattest` range. The stretch is whole below the first, and absent above the second.

Blur narrows the range too, by less, and stretching a blurred frame does harm.
"""
MOST_GAIN = 8


class Exposure:
    def __init__(self, reference: Arrays) -> None:
        self._flattest = float(reference["flattest"])
        self._low, self._high = reference["levels"].tolist()

    def restored(self, pixels: Pixels, seen: Look) -> Pixels:
        """The frame stretched toward the source's levels, or the same array where nothing is amiss."""
        low, high = seen.levels
        span = high - low
        if seen.blank or not 0 < span < TOO_FLAT[1] * self._flattest:
            return pixels
        lacking = self._high - self._low - span
        way = min(float(np.interp(span / self._flattest, TOO_FLAT, (1, 0))), (MOST_GAIN - 1) * span / lacking)
        values = low + way * (self._low - low) + (np.arange(256) - low) * (1 + way * lacking / span)
        table = np.clip(values + 0.5, 0, 255).astype(np.uint8)
        # bytes.translate looks up faster than NumPy, which would first widen every index.
        return np.frombuffer(pixels.tobytes().translate(table.tobytes()), np.uint8).reshape(pixels.shape)
