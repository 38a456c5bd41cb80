"""The command that checks an installation."""

import sys

from fanfold.cli.options import Json
from fanfold.cli.terminal import write, write_json
from fanfold.doctor.checks import examine
from fanfold_schemas.sentences import counted


def doctor(*, json: Json = False) -> None:
    """Exits with 1 if there is a problem. Warnings alone exit with 0."""
    findings = examine()
    problems, warnings = (sum(it.status == status for it in findings) for status in ("problem", "warning"))
    if json:
        write_json({"healthy": not problems, "findings": findings})
    else:
        for it in findings:
            write(f"{it.status if it.status == 'ok' else it.status.upper():9}{it.check:14}{it.message}")
            for line in (it.remedy or "").splitlines():
                write(f"{'':23}{line}")
        write(f"\n{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    if problems:
        sys.exit(1)
