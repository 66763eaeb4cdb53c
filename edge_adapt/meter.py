"""Counting one source's frames and time into a report per batch."""

from collections import Counter
from datetime import datetime, timezone

from edge_adapt import device
from edge_adapt.records import BatchReport, Prediction, SourceStatus

STAGES = ("decode", "stem", "head", "update")


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="milliseconds")


class Meter:
    def __init__(self, source: str, shadow: bool) -> None:
        self._source, self._shadow = source, shadow
        self.status = SourceStatus()
        self._reported = SourceStatus()
        self.milliseconds: Counter[str] = Counter()
        self.events: list[str] = []

    def spend(self, **milliseconds: float) -> None:
        self.milliseconds.update(milliseconds)

    def count(self, prediction: Prediction) -> None:
        self.status.frames += 1
        self.status.reliable += prediction.reliable
        self.status.disagreements += prediction.adapted_label not in (None, prediction.label)

    def report(self) -> BatchReport | None:
        """Describe the frames since the last report, if there were any."""
        self.status.batches += self.status.frames > self._reported.frames
        now, before = self.status.copy(), self._reported
        frames = now.frames - before.frames
        if not frames:
            return None
        self.status.reliable_share = round((now.reliable - before.reliable) / frames, 4)
        rss = device.rss_mib()
        report = BatchReport(
            batch=now.batches,
            source=self._source,
            time=timestamp(),
            frames=frames,
            latency_ms={stage: round(float(self.milliseconds[stage]), 3) for stage in STAGES},
            rss_mib=round(rss, 1),
            peak_rss_mib=round(max(rss, device.peak_rss_mib()), 1),
            reliable_share=self.status.reliable_share,
            dropped=now.dropped - before.dropped,
            prototype_loss=None,
            instance_loss=None,
            drift=round(now.drift, 3),
            events=sorted(set(self.events)),
            disagreement=round((now.disagreements - before.disagreements) / frames, 4) if self._shadow else None,
        )
        self._reported = now
        self.milliseconds, self.events = Counter(), []
        return report
