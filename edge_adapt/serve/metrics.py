"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from edge_adapt import device
from edge_adapt.pipeline import Item
from edge_adapt.records import Failure, Prediction
from edge_adapt.serve.uploads import Uploads
from edge_adapt.station import Station

PREFIX = "edge_adapt_"
BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)
COUNTERS = {
    "frames": ("frames", "Frames answered."),
    "reliable_frames": ("reliable", "Frames answered as reliable."),
    "dropped_frames": ("dropped", "Frames dropped because the model was behind."),
    "rollbacks": ("rollbacks", "Updates that the guard undid."),
    "disagreements": ("disagreements", "Frames on which the shadow model's label differed."),
}
GAUGES = {
    "reliable_ratio": ("reliable_share", "Share of the last batch that was reliable."),
    "drift": ("drift", "Distance from the scene last adapted to; 1 starts a new adaptation."),
    "paused": ("paused", "1 while adaptation is paused."),
}


class Metrics(Collector):
    def __init__(self, station: Station, uploads: Uploads) -> None:
        self._station, self._uploads = station, uploads
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            f"{PREFIX}latency_seconds",
            "From a frame's arrival to its answer.",
            ["source"],
            buckets=BUCKETS,
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        station.listeners.append(self._see)

    def _see(self, item: Item, answer: Prediction | Failure) -> None:
        if isinstance(answer, Prediction):
            self._latency.labels(answer.source).observe(answer.latency_ms / 1000)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        statuses = self._station.runtime.status()
        for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (field, meaning) in table.items():
                family = kind(PREFIX + name, meaning, labels=["source"])
                for source, status in statuses.items():
                    family.add_metric([source], float(getattr(status, field)))
                yield family
        up = GaugeMetricFamily(f"{PREFIX}source_up", "1 while the source is connected.", labels=["source"])
        for opened in self._station.sources:
            up.add_metric([opened.name], opened.connected)
        yield up
        yield CounterMetricFamily(
            f"{PREFIX}unreadable_inputs", "Inputs that were not usable images.", self._station.totals["unreadable"]
        )
        yield CounterMetricFamily(f"{PREFIX}busy_refusals", "Requests refused with 429.", self._uploads.refused)
        cuda = device.cuda_peak_mib()
        readings = {
            "resident_memory_bytes": ("Resident memory.", device.rss_mib() * device.MIB),
            "peak_resident_memory_bytes": ("Peak resident memory.", device.peak_rss_mib() * device.MIB),
            "available_memory_bytes": ("Memory that the device has free.", device.available_mib() * device.MIB),
            "cuda_peak_memory_bytes": ("Peak GPU memory held by PyTorch.", cuda and cuda * device.MIB),
            "temperature_celsius": ("The hottest thermal zone.", device.temperature_c()),
            "power_watts": ("The device's input power.", device.power_w()),
        }
        for name, (meaning, value) in readings.items():
            if value is not None:
                yield GaugeMetricFamily(PREFIX + name, meaning, value)
