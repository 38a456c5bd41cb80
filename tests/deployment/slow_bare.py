"""The local servers for an ordinary user with no Java, Maven or Postgres. It downloads all three."""

import json
import os
import pwd
import shutil
import sys
import tempfile
from pathlib import Path

from deployment import programs
from deployment.processes import output
from deployment.secured import ROOT

AUTHORITIES = Path("/etc/ssl/certs/java/cacerts")
# Debian keeps Postgres off PATH, where it would still be found.
FANFOLD = """
import pathlib, fanfold.cli, fanfold.local.programs
fanfold.local.programs.DEBIAN_POSTGRES = pathlib.Path("/nonexistent")
fanfold.cli.main()
"""


def test_a_first_run_fetches_what_it_needs():
    with tempfile.TemporaryDirectory() as folder:
        home, account, python = Path(folder), {}, sys.executable
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(home, nobody.pw_uid, nobody.pw_gid)
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            python = programs.python()  # root's own may be in a folder that is closed to others
        (home / "bin").mkdir()
        for tool in ("sh", "bash", "env", "uname", "dirname", "basename", "ls", "tr", "sed", "expr", "readlink", "cat"):
            (home / "bin" / tool).symlink_to(shutil.which(tool))
        env = {"HOME": folder, "PATH": f"{home}/bin", "JAVA_HOME": "", "XDG_CACHE_HOME": "", "XDG_DATA_HOME": ""}
        # Java takes the home from the account, not from HOME, and a downloaded one has its own authorities.
        trust = f"-Djavax.net.ssl.trustStore={AUTHORITIES}" if AUTHORITIES.exists() else ""
        env["MAVEN_OPTS"] = f"-Duser.home={home} {trust}"
        env["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if Path(path).is_relative_to(ROOT))

        def fanfold(*arguments):
            return output([python, "-c", FANFOLD, *arguments], env, cwd=home, **account)

        try:
            assert json.loads(fanfold("run", ROOT / "tests/apps/squares.py", "--input", "3"))
        finally:
            fanfold("local", "stop")
        fetched = {path.name.partition("-")[0] for path in (home / ".cache/fanfold").iterdir()}
        assert fetched >= {"openjdk", "maven", "kafka", "postgresql"}
