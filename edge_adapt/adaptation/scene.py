"""The drift signal: has the picture's look moved away from the one that was adapted to?

It reads pixels, not features, so adapting cannot move it and it works for any backbone.
"""

import enum
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_adapt.adaptation.saved import Saved
from edge_adapt.images import Pixels

BLOCK = 16
"""Frames are compared with the scene this many at a time."""
REFERENCE_FRAMES = 128
NEW_SCENE = 2.25
"""One block this many deviations away is a new scene. A smoothed distance of 1 is a moved one."""
SOURCE_FLOOR = 0.1
"""A fixed camera barely varies, so this share of the source's variance is added to the scene's."""
BLANK_DEVIATION = 2.0
OVERLAY_SHARE = 14
"""One in this many rows is left out of a frame's levels, so that a caption or a lamp does not set them."""


class Look(NamedTuple):
    measures: np.ndarray
    """Brightness, contrast, saturation, warmth, fine texture and sharpness."""
    levels: tuple[int, int]
    """The darkest and the brightest value."""
    blank: bool
    checksum: int


def looks(frames: Sequence[Pixels]) -> list[Look]:
    """Measure frames of one size from about 28 of their rows. Sums are exact, so grouping cannot change them."""
    step = max(1, len(frames[0]) // 28)
    rows = np.stack([frame[::step] for frame in frames])
    lines = rows[..., 1].astype(np.int16)
    colours = np.ascontiguousarray(rows[:, :, ::step].transpose(3, 0, 1, 2), np.int32)
    green = colours[1]
    reach, count = 1 if step > 1 else 2, green[0].size
    means = colours.sum((2, 3)) / count
    deviations = np.sqrt(np.maximum((colours * colours).sum((2, 3)) / count - means**2, 0))
    saturation = np.abs(colours[::2] - green).sum((0, 2, 3)) / count
    fine = np.abs(lines[..., 1:] - lines[..., :-1]).sum((1, 2), np.int32) / (count * step)
    coarse = np.abs(green[..., reach:] - green[..., :-reach]).sum((1, 2)) / count
    contrast, saturation, fine, coarse = np.log1p([deviations[1], saturation, fine, coarse])
    measures = np.array([means.sum(0) / 192, contrast, saturation, (means[0] - means[2]) / 64, fine, fine - coarse]).T
    blank = (deviations.max(0) < BLANK_DEVIATION).tolist()
    skipped = rows.shape[1] // OVERLAY_SHARE
    low, high = np.sort(rows.min((2, 3)))[:, skipped].tolist(), np.sort(rows.max((2, 3)))[:, -1 - skipped].tolist()
    return [Look(measures[i], (low[i], high[i]), blank[i], zlib.crc32(rows[i].data)) for i in range(len(rows))]


class Change(enum.Enum):
    NONE = enum.auto()
    MOVED = enum.auto()
    NEW = enum.auto()


class Scene(Saved):
    SAVED = ("block", "block_size", "reference", "reference_size", "recent", "drift")

    def __init__(self, source_variance: np.ndarray) -> None:
        self._floor = SOURCE_FLOOR * source_variance + 0.05**2
        self.block = np.zeros((2, len(source_variance)))
        """Sums of the measures and of their squares, like `reference`."""
        self.block_size = 0
        self.reference = np.zeros_like(self.block)
        self.reference_size = 0
        self.recent = np.zeros(len(source_variance))
        self.drift = 0.0

    def add(self, measures: np.ndarray) -> None:
        self.block += (measures, measures**2)
        self.block_size += 1

    def check(self) -> Change:
        """Compare a full block with the scene. After a change, that block starts the new reference."""
        if self.block_size < BLOCK:
            return Change.NONE
        latest, change = self.block[0] / self.block_size, Change.NONE
        if self.reference_size:
            mean, square = self.reference / self.reference_size
            deviation = np.sqrt(np.maximum(square - mean**2, 0) + self._floor)
            self.recent += 0.35 * (latest - self.recent)
            self.drift = float(np.abs((self.recent - mean) / deviation).max())
            jump = float(np.abs((latest - mean) / deviation).max())
            if jump >= NEW_SCENE:
                change, self.drift = Change.NEW, jump
            elif self.drift >= 1:
                change = Change.MOVED
        if change is Change.NEW:
            # This block may straddle both scenes, so it describes neither.
            self.reference, self.reference_size = np.zeros_like(self.block), 0
        elif change is Change.MOVED or not self.reference_size:
            self.reference, self.reference_size, self.recent = self.block, self.block_size, latest
        elif self.reference_size < REFERENCE_FRAMES:
            self.reference = self.reference + self.block
            self.reference_size += self.block_size
        self.block, self.block_size = np.zeros_like(self.block), 0
        return change
