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
PAIRS = 96
MOST_FRAMES = 256
"""An audit ends after this many frames even if, as in a still scene, too few of them count."""
LOST_FRAMES = 2
NO_CLASS = -1


def dominant(counts: np.ndarray) -> int:
    return int(counts.argmax()) if lead(counts).max() > DOMINANT else NO_CLASS


class Audit(Saved):
    """`recent` is always the counts of the classifier's latest labels."""

    SAVED = ("tally", "frames_left", "harmed")

    def __init__(self, classes: int) -> None:
        self.tally = np.zeros((2, classes), np.int64)
        """This audit's counts of adapted labels, then of frozen ones."""
        self.frames_left = 0
        self.harmed = NO_CLASS
        """The class for whose sake the frozen model answers."""

    def begin(self, recent: np.ndarray) -> None:
        """Start an audit if one class dominates. A suspension holds until its verdict."""
        if not self.frames_left and dominant(recent) != NO_CLASS:
            self.tally, self.frames_left = np.zeros_like(self.tally), MOST_FRAMES

    def count(self, adapted: int, frozen: int) -> None:
        self.tally[(0, 1), (adapted, frozen)] += 1

    def end_block(self, recent: np.ndarray) -> None:
        """Give the verdict when it is due. A suspension ends once its class no longer dominates."""
        adapted, frozen = self.tally
        if self.frames_left:
            self.frames_left = 0 if adapted.sum() >= PAIRS else self.frames_left - BLOCK
            if not self.frames_left:
                leader = dominant(adapted)
                self.harmed = leader if frozen[leader] - adapted[leader] >= LOST_FRAMES else NO_CLASS
        elif dominant(recent) != self.harmed:
            self.harmed = NO_CLASS

    @property
    def suspends(self) -> bool:
        return self.harmed != NO_CLASS
