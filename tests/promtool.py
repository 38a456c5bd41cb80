"""Prometheus's own checker: the machine's, or else Debian's, unpacked into the cache and not installed."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from fanfold.local.programs import cache, filling


def promtool(*arguments, text=None):
    done = subprocess.run([program(), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def program():
    return shutil.which("promtool") or _debians()


def _debians():
    program = cache() / "promtool/promtool"
    with filling(program.parent) as empty, tempfile.TemporaryDirectory() as folder:
        if empty:
            assert shutil.which("apt-get"), "Put promtool on PATH. It comes with Prometheus."
            Path(folder, "partial").mkdir()
            own = ["-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
            subprocess.run(["apt-get", *own, "update"], check=True)
            # From Debian 13 it has a package of its own.
            apart = subprocess.run(["apt-cache", *own, "show", "promtool"], capture_output=True).stdout
            subprocess.run(["apt-get", *own, "download", "promtool" if apart else "prometheus"], cwd=folder, check=True)
            subprocess.run(["dpkg-deb", "--extract", *Path(folder).glob("*.deb"), f"{folder}/files"], check=True)
            shutil.copy(Path(folder, "files/usr/bin/promtool"), program)
    return program
