"""Random annotations, each with a way to make its values: models, dataclasses, unions and what they hold."""

import dataclasses
import enum
import itertools
import uuid
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar, Union

import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    WrapValidator,
    computed_field,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

T = TypeVar("T")
CALLS = Counter()
"""How often the generated types' own code has run."""
_numbers = itertools.count()


class Shape(NamedTuple):
    annotation: Any
    make: Callable[[], Any]
    hashable: bool = False


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class Size(enum.StrEnum):
    SMALL = "small"
    DAY = "2027-03-15"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 7


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Box(BaseModel, Generic[T]):
    held: T


def hundredfold(number):
    CALLS["field"] += 1
    return number * 100


def around(number, validate):
    CALLS["field"] += 1
    return validate(number) + 1


def count_up(self):
    CALLS["class"] += 1
    object.__setattr__(self, "tally", self.tally + 1)
    return self


def initialise(self, _context=None):
    count_up(self)


TEXTS = ["", "a", "1", "1.5", "true", "null", "2027-03-15", "Zoë Müller", "red", "small", '{"$fanfold":{}}', "PT1S"]
LEAVES = [
    (int, [0, 1, 7, -3, 2**70]),
    (float, [0.0, 1.0, 0.1, 1e22, -2.5]),
    (str, TEXTS),
    (bool, [True, False]),
    (type(None), [None]),
    (bytes, [b"", b"1", b"2027-03-15", "é".encode(), b"\xff\x00", b"\x89PNG"]),
    (date, [date(2027, 3, 15), date(1970, 1, 1)]),
    (datetime, [datetime(2027, 3, 15), datetime(2027, 3, 15, 8, 30, 0, 1, UTC)]),
    (time, [time(8, 30)]),
    (timedelta, [timedelta(seconds=1), timedelta(days=-3, microseconds=5)]),
    (Decimal, [Decimal("1"), Decimal("1.50"), Decimal("1E+3")]),
    (uuid.UUID, [uuid.UUID(int=7)]),
    (Path, [Path("a"), Path("/a/b.txt")]),
    (IPv4Address, [IPv4Address("192.0.2.1")]),
    (HttpUrl, [HttpUrl("https://example.com/a")]),
    (Colour, list(Colour)),
    (Size, list(Size)),
    (Level, list(Level)),
    (Access, [Access.READ, Access.READ | Access.WRITE, Access(0)]),
    (Literal["red", "a", 1], ["red", "a", 1]),
    (Annotated[str, Field(pattern=r"^[\w\s-]+$")], ["Zoë Müller", "a"]),
    (Annotated[float, Field(multiple_of=0.1)], [0.3, 0.7, 1.0]),
]
CODE = [
    Annotated[int, AfterValidator(hundredfold)],
    Annotated[int, Field(le=10), AfterValidator(hundredfold)],
    Annotated[int, BeforeValidator(hundredfold)],
    Annotated[int, WrapValidator(around)],
    Annotated[int, PlainSerializer(lambda number: f"#{number}")],
    Annotated[int, PlainSerializer(lambda number: number // 2, return_type=int), AfterValidator(hundredfold)],
]


class Shapes:
    """With `plain`, it makes only types that hold no code and hide nothing."""

    def __init__(self, random, plain=False):
        self.random, self.plain = random, plain

    def any(self, depth=3):
        makers = [self.leaf, self.container, self.union, self.union, self.instance, self.instance, self.loose]
        return self.random.choice(makers)(depth - 1) if depth else self.leaf()

    def leaf(self, _depth=0):
        annotation, examples = self.random.choice(LEAVES)
        return Shape(annotation, lambda: self.random.choice(examples), True)

    def _some(self, shape):
        return [shape.make() for _ in range(self.random.randrange(3))]

    def container(self, depth):
        each, other, key = self.any(depth), self.any(depth), self.key()
        member = each if each.hashable else self.leaf()
        return self.random.choice(
            [
                Shape(list[each.annotation], lambda: self._some(each)),
                Shape(deque[each.annotation], lambda: deque(self._some(each))),
                Shape(tuple[each.annotation, ...], lambda: tuple(self._some(each)), each.hashable),
                Shape(tuple[each.annotation, other.annotation], lambda: (each.make(), other.make())),
                Shape(Sequence[each.annotation], lambda: self.random.choice([list, tuple])(self._some(each))),
                Shape(set[member.annotation], lambda: set(self._some(member))),
                Shape(frozenset[member.annotation], lambda: frozenset(self._some(member)), True),
                Shape(dict[str, each.annotation], lambda: {self.name(): one for one in self._some(each)}),
                Shape(dict[key.annotation, each.annotation], lambda: {key.make(): one for one in self._some(each)}),
            ]
        )

    def key(self):
        pair = Shape(tuple[int, str], lambda: (self.random.randrange(3), "a,b"))
        either = Shape(int | str, lambda: self.random.choice([1, "a", "2"]))
        return self.random.choice([self.leaf(), self.leaf(), self.leaf(), pair, either])

    def name(self):
        return self.random.choice(["a", "b", "type", "value", "$fanfold", "$base64", "json"])

    def union(self, depth):
        form = self.random.choice(["mixed", "mixed", "scalars", "alike", "tagged"])
        if form in ("mixed", "scalars"):
            members = [self.any(depth if form == "mixed" else 0) for _ in range(self.random.randint(2, 4))]
        else:
            fields = self._fields(depth)
            tags = [{"kind": Shape(Literal[tag], lambda tag=tag: tag)} if form == "tagged" else {} for tag in "xyz"]
            members = [self.random.choice([self.model, self.dataclass])(fields | tag, False) for tag in tags]
        annotation = Union[tuple(member.annotation for member in members)]  # noqa: UP007
        if form == "tagged":
            annotation = Annotated[annotation, Field(discriminator="kind")]
        return Shape(annotation, lambda: self.random.choice(members).make(), all(one.hashable for one in members))

    def loose(self, depth):
        each = self.any(depth)
        ordered = Shape(Any, lambda: OrderedDict(a=each.make()))
        return self.random.choice(
            [
                Shape(Any, each.make),
                Shape(object, each.make),
                Shape(list, lambda: self._some(each)),
                Shape(dict[str, Any], lambda: {self.name(): each.make()}),
                ordered,
            ]
        )

    def _fields(self, depth):
        return {name: self.any(depth) for name in self.random.sample("abcd", self.random.randint(1, 3))}

    def instance(self, depth):
        makers = [self.model, self.model, self.model, self.dataclass, self.dataclass, self.record, self.wrapper]
        return self.random.choice(makers)(self._fields(depth), True)

    def _maybe(self, chance=0.15):
        return not self.plain and self.random.random() < chance

    def _with_code(self, fields):
        coded = Shape(self.random.choice(CODE), lambda: self.random.randrange(1, 9))
        return fields | {"n": coded} if self._maybe(0.3) else fields

    def _maker(self, classes, fields, finish=lambda value: value):
        def make():
            cls, added = self.random.choice(classes)
            return finish(cls(**{name: shape.make() for name, shape in (fields | added).items()}))

        return make

    def model(self, fields, may_extend):
        random, fields = self.random, self._with_code(fields)
        config = ConfigDict(validate_by_name=True, extra=random.choice(["ignore", "ignore", "forbid", "allow"]))
        if random.random() < 0.15:
            config |= {"ser_json_bytes": "base64", "val_json_bytes": "base64"}
        body = {"model_config": config, "__module__": __name__, "__annotations__": {}}
        for name, shape in fields.items():
            options = [
                {},
                {},
                {"alias": name * 2},
                {"validation_alias": f"{name}_in", "serialization_alias": f"{name}_"},
            ]
            given = {} if name == "kind" else {"exclude": True} if self._maybe(0.05) else random.choice(options)
            body["__annotations__"][name], body[name] = shape.annotation, Field(**given)
        if self._maybe():
            body["__annotations__"]["tally"], body["tally"] = int, 0
            body |= random.choice([{"count": model_validator(mode="after")(count_up)}, {"model_post_init": initialise}])
        if self._maybe():
            body["width"] = computed_field(property(lambda _: 3), return_type=int)
        if has_private := self._maybe():
            body["_note"] = PrivateAttr(None)
        cls = type(f"Model{next(_numbers)}", (BaseModel,), body)
        classes = [(cls, {})]
        if may_extend and self._maybe(0.3):
            added = self.any(1)
            classes.append(
                (create_model(f"Sub{next(_numbers)}", __base__=cls, more=(added.annotation, ...)), {"more": added})
            )
        note = self.leaf()

        def finish(value):
            if has_private and random.random() < 0.5:
                value._note = note.make()
            if config["extra"] == "allow" and not self.plain and random.random() < 0.5:
                value.other = note.make()
            return value

        return Shape(cls, self._maker(classes, fields, finish))

    def dataclass(self, fields, may_extend):
        is_validated, body = self.random.random() < 0.3, {"__module__": __name__}
        fields = self._with_code(fields) if is_validated else fields
        declared = [(name, shape.annotation) for name, shape in fields.items()]
        if self._maybe():
            declared.append(("tally", int, dataclasses.field(default=0)))
            body["__post_init__"] = initialise
        options = {"kw_only": True, "frozen": self.random.random() < 0.3}
        slots = not is_validated and self.random.random() < 0.3
        cls = dataclasses.make_dataclass(f"Data{next(_numbers)}", declared, namespace=body, slots=slots, **options)
        cls = pydantic.dataclasses.dataclass(cls, **options) if is_validated else cls
        classes = [(cls, {})]
        if may_extend and not is_validated and self._maybe(0.3):
            added = self.any(1)
            sub = dataclasses.make_dataclass(
                f"Sub{next(_numbers)}", [("more", added.annotation)], bases=(cls,), **options
            )
            classes.append((sub, {"more": added}))
        return Shape(cls, self._maker(classes, fields))

    def record(self, fields, _):
        annotations = {name: shape.annotation for name, shape in fields.items()}
        if self.random.random() < 0.5:
            return Shape(
                cls := NamedTuple(f"Row{next(_numbers)}", annotations.items()), self._maker([(cls, {})], fields)
            )
        cls = TypedDict(f"Dict{next(_numbers)}", annotations | {"z": NotRequired[int]})
        others = [{}, {"z": Shape(int, int)}, *([{"unlisted": self.leaf()}] if self._maybe(0.5) else [])]
        return Shape(cls, self._maker([(dict, added) for added in others], fields))

    def wrapper(self, fields, _):
        each = next(iter(fields.values()))
        if self.random.random() < 0.5:
            return Shape(box := Box[each.annotation], lambda: box(held=each.make()))
        root = create_model(f"Root{next(_numbers)}", __base__=RootModel, root=(each.annotation, ...))
        return Shape(root, lambda: root(each.make()))


def portrait(value):
    """Equal for two values only if they are equal and of the same types throughout. It owes nothing to the codec."""
    if isinstance(value, BaseModel):
        parts = [value.__dict__, value.__pydantic_extra__, value.__pydantic_private__]
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        return type(value), sorted(((portrait(key), portrait(each)) for key, each in value.items()), key=repr)
    elif isinstance(value, set | frozenset):
        return type(value), sorted(map(portrait, value), key=repr)
    elif isinstance(value, list | tuple | deque):
        parts = value
    else:
        return type(value), value.isoformat() if isinstance(value, datetime) else repr(value)
    return type(value), list(map(portrait, parts))
