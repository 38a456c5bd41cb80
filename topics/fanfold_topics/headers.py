"""A record's headers, whoever wrote them."""

from operator import methodcaller

from confluent_kafka import Message

from fanfold_schemas.ids import Headers

# Given a name that is not UTF-8, the client sets an error and still returns a half-made list. A call from C always
# notices the error. A call that the interpreter has specialised does not, and reading that list kills the process.
_read = methodcaller("headers")


def headers_of(message: Message) -> Headers:
    """None of them if a name is not UTF-8. Ask once for each record: the client keeps its half-made list."""
    try:
        return _read(message) or []
    except (UnicodeDecodeError, SystemError):
        return []
