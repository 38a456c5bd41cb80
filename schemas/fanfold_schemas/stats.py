"""The latency histograms in `node_stats`."""

BUCKETS = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900, 3600, 14400,
)  # fmt: skip
"""Upper bounds in seconds. A histogram has one more count, for all that is slower."""
