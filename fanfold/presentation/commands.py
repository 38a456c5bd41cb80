"""Remedies as `fanfold` commands that are safe to paste into a shell."""

import json
import shlex
from collections.abc import Iterator, Mapping

from fanfold.presentation.operations import OPERATIONS, named_arguments
from fanfold_schemas.errors import Blank, Remedy

_OPTION_NAMES = {
    "run_id": "run",
    "name": "consumer",
    "start": "from",
    "items": "item",
    "labels": "label",
    "letter_class": "class",
}
_JSON_OPTIONS = ("input", "output", "payload", "result")


def command(*words: object, **options: object) -> str:
    """A `fanfold` command. An option that is True is a flag, a list repeats it, and None or False leaves it out."""
    named = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={shlex.quote(_text(value))}")
        for name, given in options.items()
        for value in _each(given)
        if value is not None and value is not False
    ]
    plain = [_text(word) for word in words]
    dashed = next((place for place, word in enumerate(plain) if word.startswith("-")), len(plain))
    rest = ["--", *map(shlex.quote, plain[dashed:])] if plain[dashed:] else []
    return " ".join(["fanfold", *map(shlex.quote, plain[:dashed]), *named, *rest])


def as_command(remedy: Remedy) -> str:
    """The command that carries out a remedy."""
    operation, arguments = OPERATIONS[remedy.operation], named_arguments(remedy)
    operands = [each for name in operation.operands if name in arguments for each in _each(arguments.pop(name))]
    if remedy.operation == "effects":
        arguments = _effect_filters(arguments)
    if remedy.operation == "plan_rerun":
        arguments["dry_run"] = True
    options = dict(_option(remedy.operation, name, value) for name, value in arguments.items())
    line = command(*operation.command.split(), *operands, **options)
    # That command only prints the settings. The shell has to take them in.
    return f'eval "$({line})"' if (remedy.operation, operands) == ("local", ["env"]) else line


def _option(operation: str, name: str, value: object) -> tuple[str, object]:
    """The option that stands for one argument of a method."""
    if name == "undo":
        return "undo" if value else "keep", True
    if name in ("effects", "identity"):
        return f"{value}_effects", True
    if name == "defer" and value is not True:
        return "defer_for", value
    if name == "key" and isinstance(value, int):
        return "index", value
    if (operation, name) == ("trigger", "run_id"):
        return "id", value
    if name in _JSON_OPTIONS:
        value = _json(value)
    elif isinstance(value, Mapping):
        value = [f"{key}={each if isinstance(each, str) else _json(each)}" for key, each in value.items()]
    return _OPTION_NAMES.get(name, name), value


def _effect_filters(arguments: dict[str, object]) -> dict[str, object]:
    """By default the method lists every effect, and the command lists those that need a person."""
    filters = {name: value for name, value in arguments.items() if name != "needs_person"}
    is_narrowed = "run_id" in filters or "state" in filters
    if arguments.get("needs_person"):
        return {"state": ["in_doubt", "manual"]} | filters if is_narrowed else filters
    return filters if is_narrowed else filters | {"all": True}


def _each(value: object) -> Iterator[object]:
    return iter(value if isinstance(value, list | tuple) else [value])


def _text(value: object) -> str:
    return value.placeholder if isinstance(value, Blank) else str(value)


def _json(value: object) -> str:
    return value.placeholder if isinstance(value, Blank) else json.dumps(value, ensure_ascii=False)
