"""Statistics by the minute are added together as they age."""

import pytest
from harness import until

from fanfold_orchestrator.store import stats
from fanfold_schemas.stats import BUCKETS

DAY = 24 * 60


@pytest.mark.slow
def test_old_minutes_are_merged_and_every_total_is_kept(cluster, monkeypatch):
    monkeypatch.setattr(stats, "_ROWS_AT_A_TIME", 2500)
    minutes = f"""(SELECT ns.now()::int8 / 60 - age FROM generate_series(0, 100 * {DAY}, 41) age
                   UNION SELECT 0) m (minute), unnest(ARRAY['a', 'b']) node"""
    histogram = f"array_fill(minute % 7, ARRAY[20], ARRAY[1 + (minute % {len(BUCKETS) - 20})::int])"
    cluster.sql(f"INSERT INTO ns.node_stats SELECT 'w', node, minute, 1, 2, 3, 4, 5, 6, 7, 8, h, h FROM {minutes}, "
                f"LATERAL (SELECT {histogram} AS h) one")  # fmt: skip
    cluster.sql(
        "INSERT INTO ns.model_stats (minute, workflow, node, calls, cached_calls, input_tokens, output_tokens, cost, "
        f"unpriced_calls) SELECT minute, 'w', node, 2, 1, 30, 40, 0.5, 0 FROM {minutes}"
    )

    def figures():
        return [cluster.client.stats(since=since).nodes for since in (None, "1d", "5d", "30d", "90d", "200d")]

    def finest(table, days):
        """Whether all rows of that age stand for this many minutes."""
        old = f"SELECT minute FROM ns.{table} WHERE minute < ns.now() / 60 - {days * DAY}"
        return max(width for width in (1, 12, 60, DAY) if all(row["minute"] % width == 0 for row in cluster.sql(old)))

    before = figures()
    recent = cluster.sql(f"SELECT * FROM ns.node_stats WHERE minute > ns.now() / 60 - {DAY} ORDER BY minute, node")
    cluster.orchestrator(), cluster.orchestrator()
    for table in ("node_stats", "model_stats"):
        until(lambda table=table: [finest(table, days) for days in (0, 1.1, 9, 62)] == [1, 12, 60, DAY])
    assert figures() == before
    assert (
        cluster.sql("SELECT * FROM ns.node_stats WHERE minute >= %s ORDER BY minute, node", recent[0]["minute"])
        == recent
    )
