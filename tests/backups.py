"""A backup of one namespace with Postgres's own tools."""

import subprocess

from fanfold.local import programs
from fanfold.local.system import to_stderr


def _tool(cluster, name, *arguments):
    major = int(cluster.sql("SHOW server_version_num")[0]["server_version_num"]) // 10_000
    url = cluster.settings.database_url.get_secret_value()
    subprocess.run([programs.postgres(major, to_stderr) / name, "--dbname", url, *arguments], check=True)


def back_up(cluster):
    _tool(cluster, "pg_dump", "--format=custom", "--schema", cluster.settings.namespace, "-f", cluster.folder / "dump")


def restore(cluster):
    cluster.sql(f"DROP SCHEMA {cluster.settings.namespace} CASCADE")
    _tool(cluster, "pg_restore", "--single-transaction", cluster.folder / "dump")
