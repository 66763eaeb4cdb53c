"""A fixed number of remembered frames. The fullest class gives up its oldest first."""

import numpy as np

from edge_adapt.adaptation.mix import effective_classes
from edge_adapt.adaptation.saved import like
from edge_adapt.archive import Arrays

KNOWN_FRAMES = 8
"""A class with this many remembered frames has half of its full trust."""
CHANCE_FRAMES = 5
"""Added to both sides of a ratio of counts, so that small counts say little."""
UNCROWDED = 0.8
UNSWOLLEN = 1.1


class Memory:
    """Columns of one row per slot. The first `count` slots are filled."""

    def __init__(self, slots: int, x_shape: tuple[int, ...], key_width: int, width: int, classes: int) -> None:
        self.slots, self.count = slots, 0
        self.columns: Arrays = {
            "x": np.zeros((slots, *x_shape), np.float32),
            "keys": np.zeros((slots, key_width), np.float32),
            "posteriors": np.zeros((slots, classes), np.float32),
            "embeddings": np.zeros((slots, width), np.float32),
            "reliable": np.zeros(slots, np.float32),
            "nearest_prototype": np.zeros(slots, np.float32),
            "classifier_label": np.zeros(slots, np.int64),
            "frame": np.zeros(slots, np.int64),
        }

    def detach(self) -> None:
        """Copy the columns that answers read, so that answers in flight do not see them change."""
        for name in ("keys", "posteriors"):
            self.columns[name] = self.columns[name].copy()

    def add(self, rows: Arrays) -> np.ndarray:
        """Remember `rows`, with zeros for the columns that they lack. Return the slots that they took."""
        count = self.count
        labels = np.concatenate([self.columns["posteriors"][:count].argmax(1), rows["posteriors"].argmax(1)])
        frames = np.concatenate([self.columns["frame"][:count], rows["frame"]])
        order = np.lexsort((-frames, labels))
        newer_in_class = np.empty_like(order)
        newer_in_class[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        kept = np.zeros(len(order), bool)
        kept[np.lexsort((-frames, newer_in_class))[: self.slots]] = True
        self.count = int(kept.sum())
        slots = np.concatenate([np.flatnonzero(~kept[:count]), np.arange(count, self.count)])
        for name, column in self.columns.items():
            column[slots] = rows[name][kept[count:]] if name in rows else 0
        return slots

    def forget_before(self, frame: int) -> None:
        kept = np.flatnonzero(self.columns["frame"][: self.count] >= frame)
        if len(kept) < self.count:
            for column in self.columns.values():
                column[: len(kept)] = column[kept]
                column[len(kept) :] = 0
            self.count = len(kept)

    def frames(self) -> np.ndarray:
        """How many frames of each class are remembered, going by their posteriors."""
        return self.columns["posteriors"][: self.count].sum(0)

    def evenness(self) -> float:
        """1 if the classes are evenly remembered, falling to 0 when one class has everything."""
        frames = self.frames()
        return (effective_classes(frames) - 1) / (len(frames) - 1)

    def crowding(self) -> np.ndarray:
        """The log of how much more of the memory each class has than is usual for those present, or 0."""
        frames = self.frames()
        return _excess(frames, self.count / effective_classes(frames), UNCROWDED) * (self.count > 0)

    def swelling(self) -> np.ndarray:
        """The log of how many more frames each class has than the classifier alone gave it, past an allowance, or 0."""
        posteriors, first = (self.columns[name][: self.count] for name in ("posteriors", "classifier_label"))
        now, before = (np.bincount(labels, minlength=posteriors.shape[1]) for labels in (posteriors.argmax(1), first))
        return _excess(now, before, UNSWOLLEN)

    def tensors(self, cautious: bool, strength: float) -> Arrays:
        """What the head's maths reads of the memory."""
        frames = self.frames()
        shares = frames * (len(frames) / max(self.count, 1))  # 1 is an even share.
        known = frames / (frames + KNOWN_FRAMES)
        trust = {"head_trust": np.minimum(shares, 1) ** 2, "vote_trust": known * np.minimum(2 * shares, 1)}
        if not cautious:
            trust = dict.fromkeys(trust, np.full(len(shares), self.count > 0))
        return {
            **{name: (strength * value).astype(np.float32) for name, value in trust.items()},
            **{f"memory_{name}": self.columns[name] for name in ("keys", "posteriors", "embeddings", "reliable")},
            "memory_filled": (np.arange(self.slots) < self.count).astype(np.float32),
        }

    def state(self) -> Arrays:
        return {name: column[: self.count].copy() for name, column in self.columns.items()}

    def restore(self, state: Arrays) -> None:
        """Fill an empty memory. If it has fewer slots than were saved, it keeps what `add` would."""
        count = len(state["frame"])
        self.add(
            {
                name: like(np.broadcast_to(column[0], (count, *column.shape[1:])), state[name], name)
                for name, column in self.columns.items()
            }
        )


def _excess(frames: np.ndarray, usual: np.ndarray | float, allowed: float) -> np.ndarray:
    return np.log(np.maximum((frames + CHANCE_FRAMES) / (usual + CHANCE_FRAMES) / allowed, 1))
