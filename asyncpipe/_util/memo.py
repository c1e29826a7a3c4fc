"""A cache for values that are slow to get, which many threads may want at the same moment."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Memo(Generic[K, V]):
    """Keeps the most recently used values. Any thread may call it.

    Unlike with `functools.lru_cache`, a thread that wants a value which another is getting waits for that one. An error
    is not kept, so the next thread tries for itself.
    """

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._lock = threading.Lock()
        self._slots: OrderedDict[K, tuple[threading.Lock, list[V]]] = OrderedDict()

    def get(self, key: K, make: Callable[[], V]) -> V:
        with self._lock:
            if key in self._slots:
                self._slots.move_to_end(key)
            else:
                self._slots[key] = threading.Lock(), []
            making, values = self._slots[key]
            if len(self._slots) > self._max_values:
                self._slots.popitem(last=False)
        with making:
            if not values:
                values.append(make())
            return values[0]
