"""Which answers are worth sending on."""

from collections.abc import Mapping, Sequence

from edge_adapt.errors import EdgeAdaptError
from edge_adapt.records import Failure, Prediction

ANY_CLASS = "*"


class Filter:
    """Passes errors, and answers that reach their class's threshold.

    With `confirm`, an answer passes only when a source's new label has held for that many frames in a row.
    """

    def __init__(self, labels: Sequence[str], thresholds: Mapping[str, float], confirm: int | None = None) -> None:
        for label, threshold in thresholds.items():
            if label != ANY_CLASS and label not in labels:
                raise EdgeAdaptError(f"thresholds: the bundle has no class named {label!r}")
            if not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
                raise EdgeAdaptError(f"thresholds: {label!r} needs a confidence from 0 to 1, not {threshold!r}")
        self._thresholds, self._confirm = thresholds, confirm
        self._announced: dict[str, str] = {}
        self._streaks: dict[str, tuple[str | None, int]] = {}

    def __call__(self, answer: Prediction | Failure) -> bool:
        if isinstance(answer, Failure):
            return True
        sure = answer.confidence >= self._thresholds.get(answer.label, self._thresholds.get(ANY_CLASS, 0))
        if not self._confirm:
            return sure
        label = answer.label if sure and "blank" not in answer.flags else None
        previous, count = self._streaks.get(answer.source, (None, 0))
        self._streaks[answer.source] = label, (count := count + 1 if label == previous else 1)
        if label is None or count < self._confirm or self._announced.get(answer.source) == label:
            return False
        self._announced[answer.source] = label
        return True
