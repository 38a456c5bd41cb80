"""Everything that the commands print goes through here, so that data can never steer a terminal."""

import math
import re
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fanfold.queries.usage import Usage

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


def harmless(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """For people, on stderr."""
    print(harmless(text), file=sys.stderr, flush=True)


def write(text: str = "") -> None:
    print(harmless(text))


def write_json(value: object) -> None:
    from pydantic_core import to_json

    stream_json([to_json(value, indent=2)])


def stream_json(pieces: Iterable[bytes]) -> None:
    sys.stdout.flush()
    for piece in pieces:
        sys.stdout.buffer.write(_JSON_CONTROLS.sub(lambda found: b"\\u%04x" % found[0][-1], piece))
    sys.stdout.buffer.write(b"\n")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich.cells import cell_len

    lines = [[heading.upper() for heading in headings], *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True)).rstrip()
        for line in lines
    )


def _cell(value: object) -> str:
    return "-" if value is None else harmless(str(value)).replace("\n", " ").replace("\t", " ")


def write_table(headings: Sequence[str], rows: Sequence[Sequence[object]], when_empty: str) -> None:
    write(table(headings, rows) if rows else when_empty)


def write_facts(facts: Mapping[str, object]) -> None:
    """A name and a value on each line, leaving out those with nothing to say."""
    width = max(map(len, facts)) + 2
    for name, value in facts.items():
        if value is not None and value != "":
            write(name.ljust(width) + str(value).replace("\n", "\n" + " " * width))


def say_if_more(ids: Sequence[object], limit: int) -> None:
    from shlex import quote

    if len(ids) == limit:
        say(f"There may be more. For the next page, add --after={quote(str(ids[-1]))}")


def shortened(text: str | None, width: int = 100) -> str:
    line = (text or "").partition("\n")[0]
    return line if len(line) <= width else f"{line[: width - 3]}..."


def compact(value: object, width: int | None = None) -> str:
    from pydantic_core import to_json

    text = to_json(value).decode()
    return shortened(text, width) if width else text


def ago(moment: float | None) -> str | None:
    return None if moment is None else f"{lasting(max(1, round(time.time() - moment)))} ago"


def lasting(seconds: float | None) -> str | None:
    from fanfold_schemas.durations import spoken

    return None if seconds is None else f"{seconds:.2g}s" if 1 <= seconds < 10 else spoken(seconds)


def dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return f"${cost:,.{2 if cost >= 0.1 or not cost else 1 - math.floor(math.log10(cost))}f}"


def spent(usage: "Usage") -> str:
    if not usage.calls:
        return "no model calls"
    cached = f" ({usage.cached_calls:,} from the record)" if usage.cached_calls else ""
    known = f" ({dollars(usage.known_cost)} is priced)" if usage.cost is None and usage.known_cost else ""
    calls = f"{usage.calls:,} model call{'s' * (usage.calls > 1)}"
    return f"{calls}{cached}, {usage.tokens:,} tokens, cost {dollars(usage.cost)}{known}"
