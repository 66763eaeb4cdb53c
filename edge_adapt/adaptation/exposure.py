"""Exposure: a frame whose levels are unlike any that the model was trained on is stretched back.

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
        self._levels, self._anchors = reference["levels"].tolist(), reference["anchors"].tolist()

    def restored(self, pixels: Pixels, seen: Look) -> Pixels:
        """The frame stretched toward the source's levels, or the same array where nothing is amiss."""
        low, high = seen.levels
        span = high - low
        if seen.blank or span <= 0:
            return pixels
        below, above = self._widening(low, high)
        if below + above <= 0:
            return pixels
        way = min(1, (MOST_GAIN - 1) * span / (below + above))
        values = low - way * below + (np.arange(256) - low) * (1 + way * (below + above) / span)
        table = np.clip(values + 0.5, 0, 255).astype(np.uint8)
        # bytes.translate looks up faster than NumPy, which would first widen every index.
        return np.frombuffer(pixels.tobytes().translate(table.tobytes()), np.uint8).reshape(pixels.shape)

    def _widening(self, low: int, high: int) -> tuple[float, float]:
        """How far the darkest value should go down, and the brightest up.

        An anchor is a black or white that all source images reach, such as a backdrop's. A model leans on it.
        """
        whole, absent = (share * self._flattest for share in TOO_FLAT)
        way = 0 if high - low >= absent else min((absent - high + low) / (absent - whole), 1)
        return (
            max(way * (low - self._levels[0]), low - self._anchors[0]),
            max(way * (self._levels[1] - high), self._anchors[1] - high),
        )
