"""The command's help is complete, and comes at once."""

import subprocess
import sys

from fanfold.cli import COMMANDS, build_app


def test_every_command_has_help(capsys):
    for words, _, summary in (command for section in COMMANDS.values() for command in section):
        build_app()([*words.split(), "--help"])
        assert summary in " ".join(capsys.readouterr().out.split())


def test_help_imports_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fanfold", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported
    assert imported.isdisjoint({"pydantic", "psycopg", "confluent_kafka"})
