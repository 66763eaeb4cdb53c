"""One source's head and memory, and the guarded AdaPAC update that moves them."""

from typing import NamedTuple

import numpy as np

from edge_adapt.adaptation.memory import Memory
from edge_adapt.adaptation.mix import lead
from edge_adapt.adaptation.saved import like, prefixed, under
from edge_adapt.adaptation.tuning import Tuning
from edge_adapt.archive import Arrays
from edge_adapt.head import ANSWER_ROWS, WEIGHT, Engine

BATCH = 64
POOLED_DRAW = (128, 64)
"""How many remembered frames, and how many source frames, one update trains on."""
STAGED_DRAW = (48, 16)
EVEN_ENOUGH = (0.5, 0.7)
"""The gradient step fades in as the memory's evenness rises through this range."""
SHIFTED = (0.1, 0.6)
"""In deviations of the source images' similarity to their nearest prototype."""
UNSHIFTED_STRENGTH = 0.3
CROWDING_SPARED = (0.08, 0.2)
SWELLING_SPARED = (0.3, 0.45)
"""A class's handicap fades out as its `lead` in the latest frames rises through this range."""


class Outcome(NamedTuple):
    prototype_loss: float | None = None
    instance_loss: float | None = None
    rolled_back: bool = False


def is_pooled(head: Arrays) -> bool:
    return head["guard"].ndim == 2


def draw_sizes(head: Arrays) -> tuple[int, int]:
    return POOLED_DRAW if is_pooled(head) else STAGED_DRAW


class Learner:
    """`answer` may run on one thread while `update` runs on another: it reads one unchanging snapshot."""

    def __init__(self, head: Arrays, engine: Engine, tuning: Tuning, slots: int) -> None:
        knobs = ("vote_weight", "detail_weight", "step_size", "instance_weight", "replay_weight")
        self._head = head | {name: np.array(getattr(tuning, name), np.float32) for name in knobs}
        if not tuning.skip_repeats:
            self._head["repeat_similarity"] = np.array(2, np.float32)
        self._engine, self._tuning = engine, tuning
        classes, width = head["classifier"].shape
        self.memory = Memory(slots, head["guard"].shape[1:], len(head["centre"]), width, classes)
        self._recent = np.zeros(classes)
        self._start: Arrays = {}
        """The head at rest, as the exporter left it. A refused step discredits those before it, so it leads here."""
        for name, value in head.items():
            if name.startswith("start."):
                short = name.removeprefix("start.")
                self._start |= {WEIGHT + short: value, "velocity." + short: np.zeros_like(value)}
                self._head["limit." + short] = np.array(head["limit." + short] * tuning.step_limit, np.float32)
        self._weights = self._start
        self._publish()

    def _publish(self) -> None:
        self.tensors = self._head | self._weights | self._memory_tensors()

    def _memory_tensors(self) -> Arrays:
        """Where frames lie as close to the prototypes as source images do, the frozen classifier is hard to beat.

        So site evidence starts weak, and has its full strength once they lie clearly further out.
        """
        memory, (typical, deviation) = self.memory, self._head["typical_similarity"]
        shift = (typical - memory.columns["nearest_prototype"].sum() / max(memory.count, 1)) / deviation
        strength = float(np.interp(shift, SHIFTED, (UNSHIFTED_STRENGTH, 1))) if self._tuning.scale_by_shift else 1
        return memory.tensors(self._tuning.rare_class_caution, strength) | {"handicap": self._handicap(strength)}

    def _handicap(self, strength: float) -> np.ndarray:
        """What comes off each class's logit.

        A shift sweeps frames into a few classes, which crowd the memory. And a class that wins a few frames
        wrongly can win their neighbours in turn, and swell. One that leads the latest frames is spared,
        because it may well be what the camera sees.
        """
        tuning, memory, leads = self._tuning, self.memory, lead(self._recent)
        crowded = memory.crowding() * np.interp(leads, CROWDING_SPARED, (strength * tuning.crowding_weight, 0))
        swollen = memory.swelling() * np.interp(leads, SWELLING_SPARED, (tuning.swelling_weight, 0))
        return (crowded + swollen).astype(np.float32)

    def answer(self, x: np.ndarray) -> Arrays:
        count = len(x)
        if count < ANSWER_ROWS and is_pooled(self._head):
            x = np.concatenate([x, x[:1].repeat(ANSWER_ROWS - count, 0)])
        return {name: value[:count] for name, value in self._engine.answer(self.tensors | {"x": x}).items()}

    def step_inputs(self, slots: np.ndarray, rng: np.random.Generator, novelty: float) -> Arrays:
        """The inputs of `maths.update` that train on these memory slots."""
        rows, replayed = draw_sizes(self._head)
        replay = np.resize(rng.permutation(len(self._head["guard"])), replayed)
        # A step on a lopsided memory would drag the missing classes' frames toward those present.
        rate = novelty * np.interp(self.memory.evenness(), EVEN_ENOUGH, (0, 1))
        return {
            **self._head,
            **self._weights,
            **self._memory_tensors(),
            "x": self.memory.columns["x"][np.resize(slots, rows)],
            "x_filled": (np.arange(rows) < len(slots)).astype(np.float32),
            "replay": self._head["guard"][replay],
            "replay_features": self._head["guard_features"][replay],
            "rate": np.array(rate, np.float32),
            "novelty": np.array(novelty, np.float32),
        }

    def update(self, rows: Arrays, oldest: int, recent: np.ndarray) -> Outcome:
        """Remember a batch's new frames, drop those from before frame `oldest`, and take one step.

        `recent` counts the classifier's latest labels, repeats of remembered frames included.
        """
        memory, self._recent = self.memory, recent
        memory.detach()
        memory.forget_before(oldest)
        memory.add(rows)
        rng = np.random.default_rng(rows["frame"][-1])
        slots = rng.permutation(memory.count)[: draw_sizes(self._head)[0]]
        result = self._engine.update(self.step_inputs(slots, rng, len(rows["frame"]) / BATCH))
        stepped = {name: result[f"new_{name}"] for name in self._weights}
        finite = all(np.isfinite(value).all() for value in result.values())
        accepted = finite and self._passes_guard(result["guard_answers"])
        self._weights = stepped if accepted else self._start
        if finite:
            for name in ("posteriors", "embeddings", "reliable"):
                memory.columns[name][slots] = result[name][: len(slots)]
        self._publish()
        prototypes, instances = (round(abs(loss), 5) if finite else None for loss in result["losses"].tolist())
        return Outcome(prototypes, instances, not accepted)

    def _passes_guard(self, answers: np.ndarray) -> bool:
        """Whether the head still gets the bundle's source frames right, bar a third of one class's worth."""
        allowed = max(1, len(answers) * min(0.05, 0.33 / len(self._head["classifier"])))
        return not self._tuning.guard or (answers != self._head["guard_labels"]).sum() <= allowed

    def state(self) -> Arrays:
        return prefixed("head", self._weights | {"recent": self._recent}) | prefixed("memory", self.memory.state())

    def restore(self, state: Arrays) -> None:
        saved = under("head", state)
        self._weights = {name: like(value, saved[name], name) for name, value in self._weights.items()}
        self._recent = like(self._recent, saved["recent"], "recent")
        self.memory.restore(under("memory", state))
        self._publish()
