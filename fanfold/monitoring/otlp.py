"""Pushes the metrics to OpenTelemetry exporters.

They are already summed in Postgres, and the SDK has no instrument that takes a whole histogram, so a reader is given
them as the SDK's data points.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.metrics import export as sdk
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from fanfold.monitoring.metrics import Histogram, Metric
from fanfold_foundation.telemetry import FLUSH_SECONDS, resource
from fanfold_schemas.stats import BUCKETS

_CUMULATIVE = sdk.AggregationTemporality.CUMULATIVE
_UNKNOWN: Any = None
"""A histogram's least and greatest value, which OTLP lets us leave out."""


@contextmanager
def pushing(exporters: Sequence[Any], measure: Callable[[], list[Metric]], since: float) -> Iterator[None]:
    """Every `OTEL_METRIC_EXPORT_INTERVAL`, and at the block's end. `since` is when the counters were zero."""
    source = resource()

    class Reader(sdk.PeriodicExportingMetricReader):
        def collect(self, timeout_millis: float = 10_000) -> None:  # type: ignore[misc]
            times = int(since * 1e9), time.time_ns()
            metrics = [sdk.Metric(metric.name, metric.help, "", _data(metric, *times)) for metric in measure()]
            scoped = sdk.ScopeMetrics(InstrumentationScope("fanfold"), metrics, "")
            self._receive_metrics(sdk.MetricsData([sdk.ResourceMetrics(source, [scoped], "")]), timeout_millis)

    readers = [Reader(exporter) for exporter in exporters]
    try:
        yield
    finally:
        for reader in readers:
            reader.shutdown(FLUSH_SECONDS * 1000)


def _data(metric: Metric, since: int, now: int) -> sdk.Sum | sdk.Gauge | sdk.Histogram:
    points: list[Any] = [
        sdk.HistogramDataPoint(labels, since, now, sum(it.counts), it.sum, it.counts, BUCKETS, _UNKNOWN, _UNKNOWN)
        if isinstance(it, Histogram)
        else sdk.NumberDataPoint(labels, since, now, it)
        for labels, it in metric.samples
    ]
    if metric.kind == "gauge":
        return sdk.Gauge(points)
    return sdk.Sum(points, _CUMULATIVE, True) if metric.kind == "counter" else sdk.Histogram(points, _CUMULATIVE)
