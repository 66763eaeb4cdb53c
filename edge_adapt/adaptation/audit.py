"""A check on the adaptation that needs no labels: answer some frames with the frozen model too, and compare.

Adapting moves the lines between classes, which helps on average but can cost one class dearly. Where that
class is much of what the camera sees, the frames that it loses are mostly errors.
"""

import numpy as np

from edge_adapt.adaptation.mix import lead
from edge_adapt.adaptation.saved import Saved
from edge_adapt.adaptation.scene import BLOCK

DOMINANT = 0.3
"""The `lead` past which a class dominates."""
COMMON = 0.15
"""The `lead` past which a class is protected while frames look familiar, so that their labels can be believed."""
RIVAL = 0.06
"""The frozen `lead` past which another class could be the true one, with the dominant label its usual mistake."""
LOST_FRAMES = {"dominant": 2, "other": 3}
PAIRS = 96
EARLY_PAIRS = 32
"""From this many on, harm suspends at once. Only a whole audit can clear it."""
MOST_FRAMES = 256
"""An audit ends after this many frames even if, as in a still scene, too few of them count."""
OTHER_MIX = 0.25
"""A verdict lapses when some class's share has moved this far from the audit's."""


def protected(counts: np.ndarray, familiar: bool) -> np.ndarray:
    """Which classes have enough of these labels for an audit to guard them."""
    return lead(counts) > (COMMON if familiar else DOMINANT)


def is_harm(adapted: np.ndarray, frozen: np.ndarray, familiar: bool) -> bool:
    """Whether, going by each model's counts of labels, adapting costs a class that may be what the camera sees."""
    leads = lead(adapted)
    dominant = leads > DOMINANT
    # A cure empties the label onto which a fault had collapsed the frozen model, and puts another in the lead.
    cured = (leads <= 0) & (adapted.argmax() != frozen.argmax())
    rival = dominant.any() & (lead(frozen) > RIVAL) & ~cured
    too_many = np.where(dominant, LOST_FRAMES["dominant"], LOST_FRAMES["other"])
    return bool(((protected(adapted, familiar) | rival) & (frozen - adapted >= too_many)).any())


class Audit(Saved):
    """`recent` counts the classifier's latest labels, and `familiar` says that few of those frames were unknown."""

    SAVED = ("tally", "frames_left", "suspends")

    def __init__(self, classes: int) -> None:
        self.tally = np.zeros((2, classes), np.int64)
        """This audit's counts of adapted labels, then of frozen ones."""
        self.frames_left = 0
        self.suspends = False

    def begin(self, recent: np.ndarray, familiar: bool) -> None:
        """Start an audit if a class is common, or to review a suspension, which holds until the verdict."""
        if not self.frames_left and (self.suspends or protected(recent, familiar).any()):
            self.tally, self.frames_left = np.zeros_like(self.tally), MOST_FRAMES

    def count(self, adapted: int, frozen: int) -> None:
        self.tally[(0, 1), (adapted, frozen)] += 1

    def end_block(self, recent: np.ndarray, familiar: bool) -> None:
        """Give the verdict when it is due. A suspension ends once the camera sees another mix of classes."""
        pairs = self.tally[0].sum()
        if self.frames_left:
            self.frames_left = 0 if pairs >= PAIRS else self.frames_left - BLOCK
            harm = is_harm(self.tally[0], self.tally[1], familiar)
            if not self.frames_left or (harm and pairs >= EARLY_PAIRS):
                self.suspends = harm
        elif self.suspends:
            self.suspends = bool(np.abs(self.tally / pairs - recent / recent.sum()).max(1).min() <= OTHER_MIX)
