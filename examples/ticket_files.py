"""Reads tickets from CSV or JSON Lines, as people and spreadsheets save them."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fanfold import Reject

Record = tuple[int, dict[str, Any]]
"""A line number, and the fields there by their lower-case names."""

_FIELDS = ("text", "category")


class Ticket(BaseModel):
    number: int
    text: str
    category: str | None = None


def read_tickets(path: Path) -> Iterator[Ticket]:
    """Raises `Reject`, since reading the same file again would not help."""
    number = 0
    try:
        content = path.read_text(encoding="utf-8-sig")
        records = _json_records(content) if content.lstrip().startswith("{") else _csv_records(content)
        for number, (line, record) in enumerate(records, 1):
            text, category = record.get("text"), record.get("category")
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"line {line} has no text. Give the ticket a 'text', or remove it.")
            label = "" if category is None else str(category).strip()
            yield Ticket(number=number, text=text.strip(), category=label or None)
    except UnicodeError:
        raise Reject(f"{path} is not UTF-8. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except OSError as error:
        raise Reject(f"{path.absolute()} cannot be read: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise Reject(f"{path}: {error}") from None
    if not number:
        raise Reject(f"{path} has no tickets. Add some below the header.")


def _names(cells: Any) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _check_unique(names: list[str], line: int) -> None:
    for field in _FIELDS:
        if names.count(field) > 1:
            raise ValueError(f"line {line} has {field!r} twice. Keep one.")


def _json_records(content: str) -> Iterator[Record]:
    for line, text in enumerate(content.split("\n"), 1):
        if text.strip():
            try:
                record = json.loads(text)
                names = _names(record.keys())
            except (ValueError, AttributeError):
                raise ValueError(f"line {line} is not a JSON object. Write each ticket on one line.") from None
            _check_unique(names, line)
            yield line, dict(zip(names, record.values(), strict=True))


def _csv_records(content: str) -> Iterator[Record]:
    lines = io.StringIO(content).readlines()
    start, separator, header = _find_header(lines)
    _check_unique(header, start)
    named = [position for position, name in enumerate(header) if name]
    rows = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for row in rows:
            if any(names := _names(row)) and names != header:
                if len(row) <= named[-1] or any(row[len(header) :]):
                    raise ValueError(
                        f"line {line} has {len(row)} cells, and the header {len(header)}. "
                        f"Give it one for each column, and quote any text that holds {separator!r}."
                    )
                yield line, dict(zip(header, row, strict=False))
            line = start + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not valid CSV ({error}). Check its quotes.") from None


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The first line with a `text` column: its number, its separator and its names. Titles may stand above it."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
            if "text" in (names := _names(cells)):
                return number, separator, names
    raise ValueError("no 'text' column was found. Give a CSV file with that header, or JSON Lines with that field.")
