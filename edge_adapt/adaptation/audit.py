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
CHANCE = 0.45
"""Among n labels, a class's `lead` strays by about this over √n. An audit costs time, so chance starts none."""
RIVAL = 0.06
"""The frozen `lead` past which another class could be the true one, with the dominant label its usual mistake."""
LOST_FRAMES = {"dominant": 2, "other": 3}
AT_HOME = -1.5
"""The mean nearness to the prototypes, in deviations from that of source images, above which labels are believed."""
STRAYING = 0.7
"""Adapting may lower that nearness by this much."""
PAIRS = 96
EARLY_PAIRS = 32
"""From this many on, harm suspends at once. Only a whole audit can clear it."""
MOST_FRAMES = 256
"""An audit ends after this many frames even if, as in a still scene, too few of them count."""
OTHER_MIX = 0.25
"""A verdict lapses when some class's share has moved this far from the audit's."""


def harmed_classes(tally: np.ndarray, watched: np.ndarray, familiar: bool, at_home: bool) -> np.ndarray:
    """Going by each model's counts of labels, the classes that lose by adapting and may be what the camera sees.

    `at_home` says that the frozen model had the frames near the prototypes.
    """
    adapted, frozen = tally
    leads, frozen_leads = lead(adapted), lead(frozen)
    dominant = leads > DOMINANT
    # A cure empties the label onto which a fault had collapsed the frozen model, and puts another in the lead.
    collapsed = (frozen_leads > DOMINANT) | (not at_home)
    cured = collapsed & (leads <= 0) & (adapted.argmax() != frozen.argmax())
    rival = dominant.any() & (frozen_leads > RIVAL)
    protected = dominant | (familiar & (leads > COMMON)) | ((rival | watched) & ~cured)
    return protected & (frozen - adapted >= np.where(dominant, LOST_FRAMES["dominant"], LOST_FRAMES["other"]))


class Audit(Saved):
    """`recent` counts the classifier's latest labels, and `familiar` says that few of those frames were unknown."""

    SAVED = ("tally", "nearness", "frames_left", "suspends", "watched")

    def __init__(self, classes: int) -> None:
        self.tally = np.zeros((2, classes), np.int64)
        """This audit's counts of adapted labels, then of frozen ones."""
        self.nearness = np.zeros(2)
        """Sums over the same frames, in the same order."""
        self.frames_left = 0
        self.suspends = False
        self.watched = np.zeros(classes, bool)
        """The classes behind a suspension. They stay protected in its review, even if their share has fallen."""

    def begin(self, recent: np.ndarray, familiar: bool) -> None:
        """Start an audit if a class is common, or to review a suspension, which holds until the verdict."""
        common = COMMON + CHANCE / np.sqrt(recent.sum() + 1)
        uneven = lead(recent).max() > (min(common, DOMINANT) if familiar else DOMINANT)
        if not self.frames_left and (self.suspends or uneven):
            self.tally, self.nearness, self.frames_left = np.zeros_like(self.tally), np.zeros(2), MOST_FRAMES

    def count(self, labels: tuple[int, int], nearness: tuple[float, float]) -> None:
        """Take in one frame. Each pair is the adapted model's, then the frozen model's."""
        self.tally[(0, 1), labels] += 1
        self.nearness += nearness

    def end_block(self, recent: np.ndarray, familiar: bool) -> None:
        """Give the verdict when it is due. A suspension ends once the camera sees another mix of classes."""
        pairs = self.tally[0].sum()
        if self.frames_left:
            self.frames_left = 0 if pairs >= PAIRS else self.frames_left - BLOCK
            adapted, frozen = self.nearness / max(pairs, 1)
            at_home = frozen > AT_HOME
            harmed = harmed_classes(self.tally, self.watched, familiar, at_home)
            # Bad statistics can pass for a cure by their labels, but they take frames away from the prototypes.
            harm = bool(harmed.any() or (at_home and adapted < frozen - STRAYING))
            if not self.frames_left:
                self.suspends, self.watched = harm, harmed
            elif harm and pairs >= EARLY_PAIRS:
                self.suspends, self.watched = True, self.watched | harmed
        elif self.suspends and np.abs(self.tally / pairs - recent / recent.sum()).max(1).min() > OTHER_MIX:
            self.suspends, self.watched = False, np.zeros_like(self.watched)
