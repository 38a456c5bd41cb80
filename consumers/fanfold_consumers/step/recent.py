"""A small cache that the steps of a worker share."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Recent:
    """Keeps the values that were asked for last."""

    def __init__(self, size: int) -> None:
        self._size, self._lock, self._values = size, threading.Lock(), dict[object, Any]()

    def get(self, key: object, make: Callable[[], T]) -> T:
        """`make` must be quick."""
        with self._lock:
            value: T = self._values.pop(key, None) or make()
            self._values[key] = value
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]
            return value

    def forget(self, key: object) -> None:
        with self._lock:
            self._values.pop(key, None)
