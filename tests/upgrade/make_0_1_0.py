"""Makes fixture_0_1_0.json.xz with the code of release 0.1.0, whatever is checked out."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

RELEASE = "ab39160"
MADE_AT = datetime(2025, 1, 6, 9, tzinfo=UTC)
HERE = Path(__file__).resolve().parent
PACKAGE_FOLDERS = (".", "orchestrator", "consumers", "topics", "foundation", "schemas", "tests")


def main():
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        shutil.copy(HERE / "hooks_0_1_0.py", Path(folder, "sitecustomize.py"))
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(Path(folder, name)) for name in PACKAGE_FOLDERS),
            "UPGRADE_SECONDS_BACK": str(round(time.time() - MADE_AT.timestamp())),
            "LOGNAME": "operator",
            "FANFOLD_HOME": str(Path(folder, "home")),  # 0.1.0 cannot log in to a later release's local Kafka
        }
        try:
            return subprocess.run([sys.executable, HERE / "history_0_1_0.py"], cwd=folder, env=env).returncode
        finally:
            subprocess.run([sys.executable, "-m", "fanfold", "local", "stop"], cwd=folder, env=env)


if __name__ == "__main__":
    sys.exit(main())
