"""A check on the adaptation that needs no labels: answer some frames with the frozen model too, and compare.

Adapting moves the lines between classes, which helps on average but can cost one class dearly. Where that
class is most of what the camera sees, the frames that it loses are almost all errors.
"""

import numpy as np

from edge_adapt.adaptation.mix import lead
from edge_adapt.adaptation.saved import Saved
from edge_adapt.adaptation.scene import BLOCK

DOMINANT = 0.25
"""The `lead` past which a class dominates."""
RIVAL = 0.06
"""The frozen `lead` past which another class could be the true one, with the dominant label its usual mistake."""
LOST_FRAMES = {"dominant": 2, "rival": 3}
PAIRS = 96
EARLY_PAIRS = 32
"""From this many on, harm suspends at once. Only a whole audit can clear it."""
MOST_FRAMES = 256
"""An audit ends after this many frames even if, as in a still scene, too few of them count."""
OTHER_MIX = 0.25
"""A verdict lapses when some class's share has moved this far from the audit's."""


def is_dominated(counts: np.ndarray) -> bool:
    return bool(lead(counts).max() > DOMINANT)


def is_harm(adapted: np.ndarray, frozen: np.ndarray) -> bool:
    """Whether, going by each model's counts of labels, adapting costs a class that may be what the camera sees."""
    lost, leads = frozen - adapted, lead(adapted)
    dominant = (leads > DOMINANT) & (lost >= LOST_FRAMES["dominant"])
    # A cure empties the label onto which a fault had collapsed the frozen model, and puts another in the lead.
    cured = (leads <= 0) & (adapted.argmax() != frozen.argmax())
    rival = (lead(frozen) > RIVAL) & ~cured & (lost >= LOST_FRAMES["rival"])
    return is_dominated(adapted) and bool((dominant | rival).any())


class Audit(Saved):
    """`recent` is always the counts of the classifier's latest labels."""

    SAVED = ("tally", "frames_left", "suspends")

    def __init__(self, classes: int) -> None:
        self.tally = np.zeros((2, classes), np.int64)
        """This audit's counts of adapted labels, then of frozen ones."""
        self.frames_left = 0
        self.suspends = False

    def begin(self, recent: np.ndarray) -> None:
        """Start an audit if one class dominates, or to review a suspension, which holds until the verdict."""
        if not self.frames_left and (self.suspends or is_dominated(recent)):
            self.tally, self.frames_left = np.zeros_like(self.tally), MOST_FRAMES

    def count(self, adapted: int, frozen: int) -> None:
        self.tally[(0, 1), (adapted, frozen)] += 1

    def end_block(self, recent: np.ndarray) -> None:
        """Give the verdict when it is due. A suspension ends once the camera sees another mix of classes."""
        pairs = self.tally[0].sum()
        if self.frames_left:
            self.frames_left = 0 if pairs >= PAIRS else self.frames_left - BLOCK
            if not self.frames_left:
                self.suspends = is_harm(*self.tally)
            elif pairs >= EARLY_PAIRS:
                self.suspends |= is_harm(*self.tally)
        elif self.suspends:
            self.suspends = bool(np.abs(self.tally / pairs - recent / recent.sum()).max(1).min() <= OTHER_MIX)
