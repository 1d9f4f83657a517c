"""Prometheus metrics of one app, for GET /metrics."""

import collections
import uuid
from collections.abc import Iterable

from tmlc_dist.errors import require_extra
from tmlc_dist.uncertainty.opinion import REASONS

with require_extra("serve", "Serving"):
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, Counter, Histogram, generate_latest

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)  # seconds


class ServerMetrics:
    def __init__(self, classes: Iterable[object]) -> None:
        self._registry = registry = CollectorRegistry()
        # Successive scrapes of one address can reach different replicas, whose counters must be separate series.
        self._replica = uuid.uuid4().hex[:8]

        def create_counter(name: str, description: str, label: str, values: Iterable[object]) -> Counter:
            counter = Counter(name, description, ["replica", label], registry=registry)
            for value in values:  # export zeros, so that rate() includes the first increment
                counter.labels(self._replica, value)
            return counter

        self._requests = create_counter("tmlc_requests", "Requests to /predict, by HTTP status.", "status", [200])
        self._predictions = create_counter("tmlc_predictions", "Scored rows, by predicted class.", "class", classes)
        self._abstentions = create_counter("tmlc_abstentions", "Abstained rows, by reason.", "reason", REASONS[1:])
        self._latency = Histogram(
            "tmlc_request_duration_seconds",
            "Duration of requests to /predict, including upload and queueing.",
            ["replica"],
            registry=registry,
            buckets=LATENCY_BUCKETS,
        ).labels(self._replica)

    def record_request(self, status: int, seconds: float) -> None:
        self._requests.labels(self._replica, status).inc()
        self._latency.observe(seconds)

    def record_rows(self, predictions: Iterable[object], reasons: Iterable[str]) -> None:
        for counter, values in ((self._predictions, predictions), (self._abstentions, filter(None, reasons))):
            for value, count in collections.Counter(values).items():
                counter.labels(self._replica, value).inc(count)

    def render_text(self) -> bytes:
        return generate_latest(self._registry)
