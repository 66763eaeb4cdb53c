"""Site statistics: a scale and shift per channel that move the stem's activations toward the source's.

The site's moments are compared with those of source images *of the same classes*. A camera that sees
one class would otherwise have that class's own signal normalised away.
"""

import numpy as np

from edge_adapt.adaptation.mix import lead
from edge_adapt.adaptation.saved import Saved
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.archive import Arrays

FIRST_FRAMES = 32
"""A new scene has all of this many frames probed, then one in 32 until it has settled, then one in 256."""
SETTLED = 1024
REFRESH = 4096
WINDOW = 128
CHANCE_LEAD = 0.15
"""A class can have this `lead` among a few probes of an even stream."""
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

    def add(self, moments: np.ndarray, classes: np.ndarray) -> None:
        """Take in one frame's moments. `classes` is its probability of being of each."""
        if not np.isfinite(moments).all():
            return
        # Later probes weigh more: the earlier layers' corrections were still moving under the first ones.
        self.probes = min(self.probes + 1, WINDOW)
        rate = 2 / (self.probes + 1)
        self.moments = self.moments + rate * (moments - self.moments)
        self.shares = (self.shares + rate * (classes - self.shares)).astype(np.float32)

    def site(self) -> np.ndarray:
        """The (2, channels) scale and shift. Before any probe they are 1 and 0."""
        source, tuning = self._reference["moments"], self._tuning
        expected, variety = source, 1.0
        if tuning.class_correction and self.probes:
            code = np.einsum("c,cr->r", self.shares, self._reference["class_codes"])
            expected = source + np.einsum("r,rmn->mn", code, self._reference["class_basis"])
            variety = float(np.interp(lead(self.shares).max(), (CHANCE_LEAD, 1), (1, 0)))
        expected = expected + self._trained_shift(self.moments - expected)
        blend, offset = tuning.blend * self.probes / (self.probes + 4), self.moments[0] - expected[0]
        # Means carry the class more than variances do, so they are left alone where one class dominates.
        for_mean, for_variance = blend * variety**2, blend * (0.6 + 0.3 * variety)
        # The variance of the two pooled. It damps a channel that a fault excites, but barely lifts a silenced one.
        spread = _variance(self.moments) + variety**2 * (1 - for_mean) * offset**2
        ratio = spread / np.maximum(_variance(expected), 0.1 * _variance(source))
        scale = np.maximum((1 + for_variance * (ratio - 1)) ** -0.5, 0.25)
        return np.stack([scale, expected[0] - scale * (expected[0] + for_mean * offset)]).astype(np.float32)

    def _trained_shift(self, shift: np.ndarray) -> np.ndarray | float:
        """The part of the site's shift that training already fitted the model to, and that must not be undone.

        It is judged in the first layer, which no correction precedes.
        """
        trained = self._reference.get("trained_shift")
        if trained is None:
            return 0.0
        first = slice(int(self._reference["first_channels"]))
        seen, known = ((part / units(self._reference["moments"]))[:, first] for part in (shift, trained))
        return trained * np.clip((seen * known).sum() / ((known * known).sum() + EPSILON), 0, 1)


def units(moments: np.ndarray) -> np.ndarray:
    """The natural size of each channel's mean and mean square, in which channels can be compared."""
    return np.sqrt(moments[1] + 1e-8) ** np.array([[1], [2]])


def _variance(moments: np.ndarray) -> np.ndarray:
    return np.maximum(moments[1] - moments[0] ** 2, 0) + EPSILON
