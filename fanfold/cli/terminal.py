"""Everything that the commands print goes through here, so that data can never steer a terminal."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]")


def escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    """Print a message for people on stderr, which keeps stdout for the result."""
    print(escape_controls(text), file=sys.stderr, flush=True)


def write(text: str = "") -> None:
    print(escape_controls(text))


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
    return "-" if value is None else escape_controls(str(value)).replace("\n", " ").replace("\t", " ")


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
