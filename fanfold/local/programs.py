"""Finds Java, Postgres and Kafka's jars: on the machine if it has them, otherwise by one download."""

import hashlib
import os
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from fanfold.local.system import Notify, exclusively, is_root, run
from fanfold_schemas.errors import FanfoldError

POM = Path(__file__).with_name("pom.xml")
# Named in full: given a prefix, Maven reports any network failure as an unknown plugin.
COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:copy-dependencies"
OLDEST_JAVA = 17
OLDEST_POSTGRES = 14
DOWNLOADED_JAVA = 25
DOWNLOADED_POSTGRES = 18
DEBIAN_POSTGRES = Path("/usr/lib/postgresql")
PROGRESS_SECONDS = 10


def cache() -> Path:
    """Where downloads are kept, for all of a user's homes."""
    # Root runs Postgres as `nobody`, who cannot reach programs under root's own folder.
    return Path("/var/cache/fanfold") if is_root() else platformdirs.user_cache_path("fanfold")


def java(notify: Notify) -> Path:
    """The `java` program of a runtime that is new enough for Kafka."""
    preferred = os.environ.get("JAVA_HOME")
    for program in filter(None, [preferred and f"{preferred}/bin/java", shutil.which("java")]):
        with suppress(FanfoldError):
            report = run([program, "-XshowSettings:properties", "-version"], "Java does not run.")
            properties = dict(re.findall(r"^\s*(java\.[\w.]+) = (.*)$", report, re.MULTILINE))
            if float(properties.get("java.specification.version", 0)) >= OLDEST_JAVA:
                return Path(properties["java.home"], "bin/java")
    return from_conda_forge("openjdk", DOWNLOADED_JAVA, notify) / "lib/jvm/bin/java"


def postgres(major: int | None, notify: Notify) -> Path:
    """The folder of Postgres's programs. Existing data can be read only by the `major` version that wrote it."""
    on_path = shutil.which("initdb")
    debian = sorted(DEBIAN_POSTGRES.glob("*/bin/initdb"), reverse=True)
    for initdb in [Path(on_path), *debian] if on_path else debian:
        folder = initdb.resolve().parent
        with suppress(FanfoldError):
            report = run([folder / "postgres", "--version"], "Postgres does not run.")
            found = re.search(r"\(PostgreSQL\) (\d+)", report)
            if found and int(found[1]) >= OLDEST_POSTGRES and major in (None, int(found[1])):
                return folder
    return from_conda_forge("postgresql", major or DOWNLOADED_POSTGRES, notify) / "bin"


def kafka_jars(java: Path, notify: Notify) -> Path:
    """The folder of the jars that `pom.xml` names."""
    pom = POM.read_bytes()
    folder = cache() / f"kafka-{hashlib.sha256(pom).hexdigest()[:12]}"
    with filling(folder) as empty:
        if empty:
            maven = shutil.which("mvn") or from_conda_forge("maven", 3, notify) / "bin/mvn"
            (folder / POM.name).write_bytes(pom)
            with _progress("Apache Kafka with Maven", notify):
                run(
                    [maven, "--batch-mode", "--quiet", "--strict-checksums", "--update-snapshots", COPY_JARS],
                    "Maven could not download Kafka. Check the network, or name a mirror in ~/.m2/settings.xml. "
                    "If a certificate is refused, set JAVA_HOME to a Java that trusts your network's proxy.",
                    cwd=folder,
                    env={**os.environ, "JAVA_HOME": str(java.parent.parent)},
                )
    return folder / "jars"


def from_conda_forge(package: str, major: int, notify: Notify) -> Path:
    prefix = cache() / f"{package}-{major}"
    with filling(prefix) as empty:
        if empty:
            with _progress(f"{package} {major} from conda-forge", notify):
                _install(f"{package} {major}.*", prefix)
    return prefix


def _install(spec: str, prefix: Path) -> None:
    import asyncio

    import rattler

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=cache() / "conda-index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, prefix, cache_dir=cache() / "conda-packages", execute_link_scripts=False, show_progress=False
        )

    try:
        asyncio.run(install())
    except Exception as error:  # Rattler's errors share no base class.
        raise FanfoldError(
            f"Could not download {spec} from conda-forge. Check the network, or install it and put it on PATH.\n"
            f"  {error}"
        ) from error


@contextmanager
def filling(folder: Path) -> Iterator[bool]:
    """Yield whether the caller must fill `folder`. One whose download was interrupted is emptied first."""
    complete = folder / ".complete"
    if complete.exists():
        yield False
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with exclusively(folder.with_suffix(".lock")):
        empty = not complete.exists()
        if empty:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        yield empty
        complete.touch()


@contextmanager
def _progress(what: str, notify: Notify) -> Iterator[None]:
    began = time.monotonic()
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            notify(f"Still downloading {what} ({time.monotonic() - began:.0f} s)")

    notify(f"Downloading {what}, once, into {cache()}")
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
