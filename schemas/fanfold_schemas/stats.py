"""The latency histograms in `node_stats`, and how finely the statistics of each age are kept."""

BUCKETS = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900, 3600, 14400,
)  # fmt: skip
"""Upper bounds in seconds. A histogram has one more count, for all that is slower."""

RESOLUTIONS = ((2 * 86400.0, 12), (8 * 86400.0, 60), (60 * 86400.0, 24 * 60))
"""Past each age in seconds, a row stands for this many minutes. The console's steps are multiples of them."""


def first_minute(start: float, now: float) -> int:
    """The row that holds the moment `start`."""
    width = max((width for age, width in RESOLUTIONS if start < now - age), default=1)
    return max(1, int(start // 60) // width * width)


def summed(histogram: str) -> str:
    """SQL that adds up a histogram over a group of rows."""
    places = range(1, len(BUCKETS) + 2)
    return f"ARRAY[{', '.join(f'coalesce(sum({histogram}[{place}]), 0)::bigint' for place in places)}]"
