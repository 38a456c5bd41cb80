"""Fanfold works when it is installed outside its checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

APP = """
import fanfold

flow = fanfold.Workflow("installed", input=list[int])

@flow.fanout(over="input")
def square(number: int) -> int:
    return number * number

@flow.task()
def report(square: fanfold.Outputs[int]) -> dict:
    return {"sum": sum(square), "from": fanfold.__file__}
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that uncommitted changes are tested too."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for package in packages["packages"]:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow
def test_run_works_when_installed(source, cluster, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        source(tmp_path / "source"),
    )
    # A folder named in a .pth file has its own .pth files ignored: the dependencies show, and the checkout does not.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "app.py").write_text(APP)

    env = {name: value for name, value in cluster.env.items() if name != "PYTHONPATH"}
    assert str(ROOT / "schemas") not in run(home / "bin/python", "-c", "import sys; print(sys.path)", env=env)
    output = run(home / "bin/fanfold", "run", "app.py", "--input", "[1, 2, 3]", cwd=tmp_path, env=env)
    report = json.loads(output)["report"]
    assert report["sum"] == 14
    assert Path(report["from"]).is_relative_to(home)
