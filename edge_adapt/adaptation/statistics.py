"""Site statistics: a scale and shift per channel that move the stem's activations toward the source's.

The site's moments are compared with those of source images *of the same classes*. A camera that sees
one class would otherwise have that class's own signal normalised away.
"""

import numpy as np

from edge_adapt.adaptation.saved import Saved
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.archive import Arrays

FIRST_FRAMES = 32
"""A new scene has all of this many frames probed, then one in 32 until it has settled, then one in 256."""
SETTLED = 1024
REFRESH = 4096
WINDOW = 128
EPSILON = 1e-5


class SiteStatistics(Saved):
    SAVED = ("moments", "shares", "probes", "age", "due")

    def __init__(self, reference: Arrays, tuning: Tuning) -> None:
        self._reference, self._tuning = reference, tuning
        self.moments = np.zeros_like(reference["moments"])
        self.shares = np.zeros(len(reference["class_codes"]), np.float32)
        self.probes = 0
        self.age = 0
        """Frames offered since the scene last changed."""
        self.due = 16
        """The age at which new values next go to the stem."""

    @property
    def settled(self) -> bool:
        return self.due > SETTLED

    def wants_probe(self) -> bool:
        """Count one frame, and say whether it is in the sample."""
        self.age += 1
        return self.age <= FIRST_FRAMES or self.age % (32 if self.age <= SETTLED else 256) == 0

    def wants_publishing(self) -> bool:
        if self.age < self.due:
            return False
        self.due += min(self.due * (1 if self.due < 64 else 3), REFRESH)
        return True

    def hurry(self) -> None:
        """Sample as halfway through a new scene's first frames, with all that is known counting as that half."""
        self.age, self.due, self.probes = FIRST_FRAMES // 2, FIRST_FRAMES, min(self.probes, FIRST_FRAMES // 2)

    def add(self, moments: np.ndarray, posterior: np.ndarray) -> None:
        if not np.isfinite(moments).all():
            return
        # Later probes weigh more: the earlier layers' corrections were still moving under the first ones.
        self.probes = min(self.probes + 1, WINDOW)
        rate = 2 / (self.probes + 1)
        self.moments = self.moments + rate * (moments - self.moments)
        shares = (1 - rate) * self.shares
        shares[posterior.argmax()] += rate
        self.shares = shares

    def site(self) -> np.ndarray:
        """The (2, channels) scale and shift. Before any probe they are 1 and 0."""
        source, blend = self._reference["moments"], self._tuning.blend * self.probes / (self.probes + 4)
        expected = source
        if self._tuning.class_correction and self.probes:
            code = np.einsum("c,cr->r", self.shares, self._reference["class_codes"])
            expected = source + np.einsum("r,rmn->mn", code, self._reference["class_basis"])
            chance = 1 / len(self.shares)
            blend *= 1 - 0.55 * (self.shares.max() - chance) / (1 - chance)
        variance = np.maximum(_variance(expected), 0.1 * _variance(source))
        scale = np.clip((variance / _variance(self.moments)) ** (blend / 2), 0.25, 4)
        shift = expected[0] - scale * (expected[0] + blend * (self.moments[0] - expected[0]))
        return np.stack([scale, shift]).astype(np.float32)


def _variance(moments: np.ndarray) -> np.ndarray:
    return np.maximum(moments[1] - moments[0] ** 2, 0) + EPSILON
