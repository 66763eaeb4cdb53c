"""One source's adaptation: which frames are learned from, by which part, and when.

What an answer depends on changes only after every `BLOCK` frames of the source. So the way frames
are grouped into micro-batches, or into runs of the program, does not change the answers.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edge_adapt.adaptation.audit import Audit
from edge_adapt.adaptation.learner import BATCH, Learner, Outcome
from edge_adapt.adaptation.saved import Saved, like, prefixed, under
from edge_adapt.adaptation.scene import Change, Look, Scene
from edge_adapt.adaptation.statistics import SiteStatistics
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.adaptation.worker import Worker
from edge_adapt.archive import Arrays
from edge_adapt.head import ANSWER_ROWS, Engine
from edge_adapt.images import Pixels
from edge_adapt.stem import Stem

STILL_SAMPLING = 32
"""One in this many frames of a still scene still counts toward drift, so that dusk is noticed."""
AUDIT_EVERY = 512
FAMILIAR = 0.25
"""The share of unknown frames under which the mix of labels is taken for the camera's, and not for a fault's."""
RECENT_FRAMES = 64
MIX_FRAMES = 256
EVEN_PRIOR_FRAMES = 32
"""A camera's usual mix of classes starts as this many frames of an even one."""
REMEMBERED_MOVES = 3
REMEMBERED = ("keys", "posteriors", "nearest_prototype", "classifier_label")


@dataclass(frozen=True)
class Shared:
    """What all sources have in common."""

    head: Arrays
    reference: Arrays
    stem: Stem
    engine: Engine
    worker: Worker
    tuning: Tuning
    slots: int


class Adapter(Saved):
    SAVED = ("frames", "checksum", "last_key", "still", "unknown_share", "class_mix", "recent", "moves")

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.frames = 0
        self.checksum = -1
        self.last_key = np.zeros(len(shared.head["centre"]), np.float32)
        self.still = 0
        self.unknown_share = 0.0
        self.class_mix = np.zeros(len(shared.head["classifier"]))
        """Decaying counts of the labels of frames that lay near their prototypes. They outlast a change of scene."""
        self.moves = np.zeros(REMEMBERED_MOVES, np.int64)
        """The frames at which the scene last moved. Nothing from before the first is remembered."""
        self.scene = Scene(shared.reference["look_variance"])
        self.forget()

    def forget(self) -> None:
        """Go back to the frozen model. A job that is still running finishes on the old parts."""
        shared = self._shared
        self.learner = Learner(shared.head, shared.engine, shared.tuning, shared.slots)
        self._pending = {
            name: np.zeros(
                (BATCH, *self.learner.memory.columns[name].shape[1:]), self.learner.memory.columns[name].dtype
            )
            for name in ("x", "frame", *REMEMBERED)
        }
        self._waiting = 0
        adapts = "moments" in shared.reference and shared.tuning.blend > 0
        self.statistics = SiteStatistics(shared.reference, shared.tuning) if adapts else None
        self._published: np.ndarray | None = None
        self.recent = np.zeros_like(self.class_mix)
        """Decaying counts of the classifier's latest labels, which neither the vote nor the head can sway."""
        self._audit = Audit(len(self.class_mix))

    @property
    def site(self) -> np.ndarray | None:
        """The statistics that the stem should use, or None for the source's."""
        return None if self.suspended and not self.auditing else self._published

    @property
    def has_learned(self) -> bool:
        """Whether any frame has been learned from. Until then, a paused source is the frozen model."""
        return bool(self.last_key.any())

    @property
    def suspended(self) -> bool:
        """Whether the frozen model should answer. Learning goes on."""
        return self._audit.suspends

    @property
    def auditing(self) -> bool:
        """Whether `observe` wants each frame's `frozen_label` and `frozen_nearest` among its answers."""
        return self._audit.frames_left > 0

    def room(self) -> int:
        """The longest micro-batch that may come next: none straddles the end of a block."""
        return ANSWER_ROWS - self.frames % ANSWER_ROWS

    def observe(self, pixels: Pixels, seen: Look, x: np.ndarray, answer: Arrays, learn: bool) -> list[str]:
        """Take in one answered frame. Return the reasons, if any, for which it is not remembered."""
        self.frames += 1
        tuning, limits = self._shared.tuning, self.learner.tensors
        frozen, self.checksum = seen.checksum == self.checksum, seen.checksum
        if seen.blank or frozen:
            return ["blank" if seen.blank else "frozen"]
        unknown = not answer["nearest_prototype"] >= limits["known_similarity"]
        flags = ["unknown"] if unknown else []
        if not learn or not np.isfinite(answer["nearest_memory"]):
            return flags

        key, repeat = answer["keys"], limits["repeat_similarity"]
        if (key * self.last_key).sum() >= repeat:
            self.still += 1
            if self.still % STILL_SAMPLING == 0:
                self.scene.add(seen.measures)
            return [*flags, "repeat"]
        self.last_key, self.still = key.copy(), 0
        self.scene.add(seen.measures)
        self.recent *= 1 - 1 / RECENT_FRAMES
        self.recent[answer["classifier_label"]] += 1
        if self.auditing:
            labels = (int(answer["posteriors"].argmax()), int(answer["frozen_label"]))
            self._audit.count(labels, (self._nearness(answer), self._nearness(answer, "frozen_nearest")))

        # When most frames look unknown, the camera is the stranger, and statistics are the cure.
        self.unknown_share += (unknown - self.unknown_share) / 16
        stray = unknown and tuning.skip_unknown
        if not stray or self.unknown_share > 0.5:
            self._sample(pixels, self._likely_classes(answer))
        if stray:
            return flags
        # einsum, unlike matmul, wakes no BLAS threads.
        nearest = np.einsum("nd,d->n", self._pending["keys"][: self._waiting], key).max(initial=-1)
        if max(nearest, answer["nearest_memory"]) >= repeat:
            return [*flags, "repeat"]
        for name, value in {"x": x, "frame": self.frames, **{name: answer[name] for name in REMEMBERED}}.items():
            self._pending[name][self._waiting] = value
        self._waiting += 1
        return flags

    def _nearness(self, answer: Arrays, name: str = "nearest_prototype") -> float:
        """A frame's similarity to its nearest prototype, in deviations from what is typical of source images."""
        typical, deviation = self.learner.tensors["typical_similarity"]
        return float((answer[name] - typical) / deviation)

    def _likely_classes(self, answer: Arrays) -> np.ndarray:
        """A frame's class as the statistics should take it: its label, or else this camera's usual mix.

        A gross fault can push every frame into one class, but it leaves them far from that class's prototypes.
        """
        label = np.arange(len(self.class_mix)) == answer["posteriors"].argmax()
        if self._nearness(answer) >= -2:
            self.class_mix += label - self.class_mix / MIX_FRAMES
            return label
        return (self.class_mix + EVEN_PRIOR_FRAMES / len(label)) / (self.class_mix.sum() + EVEN_PRIOR_FRAMES)

    def _sample(self, pixels: Pixels, classes: np.ndarray) -> None:
        statistics, shared = self.statistics, self._shared
        if statistics and shared.worker.has_room(reserve=8) and statistics.wants_probe():
            shared.worker.submit(lambda: statistics.add(shared.stem.probe(pixels, statistics.site()), classes))

    def follow_scene(self) -> list[str]:
        """At the end of a block, react to drift, hand new statistics to the stem, and audit. Return the events."""
        events = []
        change = self.scene.check()
        if change is not Change.NONE and self._shared.tuning.follow_drift:
            events.append("drift")
            if change is Change.NEW:
                self.forget()
            else:
                self.moves = np.append(self.moves[1:], self.frames)
                if self.statistics:
                    self.statistics.hurry()
        suspended, familiar = self.suspended, self.unknown_share < FAMILIAR
        self._audit.end_block(self.recent, familiar)
        # With statistics, an audit needs another stem session, so it starts when that is replaced anyway.
        due = self.statistics.wants_publishing() if self.statistics else self.frames % AUDIT_EVERY == BATCH
        if due and self.statistics:
            self._published = self.statistics.site()
            events.append("statistics")
        if due and self._shared.tuning.audit:
            self._audit.begin(self.recent, familiar)
        if self.suspended and not suspended:
            events.append("suspension")
        return events

    def take_batch(self) -> Callable[[], Outcome]:
        """Empty the buffer, and return the update that learns from what it held."""
        rows, learner, oldest = self._pending_rows(), self.learner, int(self.moves[0])
        recent = self.recent.copy()
        self._waiting = 0
        return lambda: learner.update(rows, oldest, recent) if len(rows["x"]) else Outcome()

    def _pending_rows(self) -> Arrays:
        return {name: column[: self._waiting].copy() for name, column in self._pending.items()}

    def state(self) -> Arrays:
        state = super().state() | prefixed("scene", self.scene.state()) | self.learner.state()
        state |= prefixed("pending", self._pending_rows()) | prefixed("audit", self._audit.state())
        if self.statistics:
            state |= prefixed("statistics", self.statistics.state())
        return state if self._published is None else state | {"site": self._published}

    def restore(self, state: Arrays) -> None:
        super().restore(state)
        self.scene.restore(under("scene", state))
        self._audit.restore(under("audit", state))
        self.learner.restore(state)
        self._waiting = len(state["pending/frame"])
        if self._waiting > self.frames % BATCH:
            raise ValueError("more frames are pending than the batch has seen")
        for name, column in self._pending.items():
            column[: self._waiting] = like(column[: self._waiting], state[f"pending/{name}"], name)
        if self.statistics:
            self.statistics.restore(under("statistics", state))
            self._published = like(self.statistics.moments, state["site"], "site") if "site" in state else None
