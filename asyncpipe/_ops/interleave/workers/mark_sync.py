"""Copies marks to another process, and keeps the copies alive.

A mark is not plain data. Its tapes grow, and its deferred parts change, after it was taken, and an old mark must show
that when it is saved. So these parts get numbers, and each update tells what has become of them.
"""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions, Unsaveable, UserValue
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor, LogUsage
from asyncpipe._checkpoint.signature import SignedMark
from asyncpipe.errors import CheckpointError

# On the way, every container is a tuple that starts with one of these.
_MARK, _TUPLE, _HEAD, _STORED, _UNSAVEABLE, _CURSOR, _CELL, _FLAG = range(8)

_Part = LogCursor | Deferred | LogUsage


@dataclass
class Update:
    mark: Any = None
    contents: dict[int, Any] = field(default_factory=dict)  # of the parts that are new or may have changed
    live: list[int] = field(default_factory=list)  # the parts that can still change


class _Cell(Deferred):
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: Any = None

    def freeze(self, saving: SaveOptions) -> Any:
        return self.value


class Mirror:
    """One side of the copy. The first update may go either way; later ones come from where the dataset runs."""

    def __init__(self, allow_pickle: bool) -> None:
        self._saving = SaveOptions(allow_pickle=allow_pickle)
        self._parts: dict[int, _Part] = {}
        self._numbers: dict[int, int] = {}  # by id
        self._links: dict[int, Any] = {}  # of cursors, as the other side knows them
        self._mentions: dict[int, list[int]] = {}  # the parts in each part's contents
        self._next = 0
        self._restoring = False

    def describe_restart(self, mark: Mark) -> Update:
        """`mark` as a restored stage must get it."""
        self._restoring = True
        update = self.describe(mark, None)
        self.assume_used()
        return update

    def assume_used(self) -> None:
        """A restarted dataset cannot tell which heads its later tape entries belong to, so keep them all."""
        for part in self._parts.values():
            if isinstance(part, LogUsage):
                part.value = True

    def describe(self, mark: Mark, open_flags: Container[LogUsage] | None) -> Update:
        """`open_flags` are those of the inner datasets that are still running; None keeps every flag."""
        roots: list[int] = []
        update = Update(self._encode(mark, roots))
        queue, seen = list(self._parts), set(self._parts)
        for number in queue:
            part, mentions = self._parts[number], list[int]()
            if isinstance(part, LogUsage):
                update.contents[number] = part.value
            elif isinstance(part, Deferred):
                update.contents[number] = self._encode_deferred(part, mentions)
            elif part.link is self._links.get(number):
                continue
            else:
                self._links[number] = part.link
                update.contents[number] = self._encode(part.link, mentions)
            self._mentions[number] = mentions
            queue += [new for new in dict.fromkeys(mentions) if new not in seen]
            seen.update(mentions)
        flags = [(number, part) for number, part in self._parts.items() if isinstance(part, LogUsage)]
        roots += [number for number, flag in flags if open_flags is None or (flag in open_flags and not flag.value)]
        update.live = self._reachable(roots)
        self._keep(update.live)
        return update

    def apply(self, update: Update) -> Mark:
        mark: Mark = self._decode(update.mark, [])
        self._mentions.update((number, []) for number in update.contents)
        values = {number: self._decode(data, self._mentions[number]) for number, data in update.contents.items()}
        # The newest first, so that saving on another thread never finds a tape cut short.
        for number in sorted(values, reverse=True):
            part = self._parts[number]
            if isinstance(part, LogCursor):
                part.link = self._links[number] = values[number]
            elif isinstance(part, LogUsage):
                part.value = part.value or values[number]
            elif isinstance(part, _Cell):
                part.value = values[number]
        self._keep(update.live)
        return mark

    def _reachable(self, roots: list[int]) -> list[int]:
        found = set(roots)
        order = list(found)
        for number in order:
            for other in self._mentions.get(number, ()):
                if other not in found:
                    found.add(other)
                    order.append(other)
        return order

    def _keep(self, live: list[int]) -> None:
        for number in self._parts.keys() - set(live):
            del self._numbers[id(self._parts.pop(number))]
            self._links.pop(number, None)
            self._mentions.pop(number, None)

    def _enrol(self, number: int, part: _Part) -> None:
        self._parts[number], self._numbers[id(part)] = part, number
        self._next = max(self._next, number + 1)

    def _encode(self, value: Any, mentions: list[int]) -> Any:
        if isinstance(value, Mark):
            return _MARK, value.base, self._encode(value.state, mentions), value.skip
        if isinstance(value, UserValue):
            try:
                return _STORED, freeze(value, self._saving), value.stage
            except CheckpointError as error:
                return _UNSAVEABLE, str(error)
        if isinstance(value, tuple):
            return _TUPLE, *[self._encode(part, mentions) for part in value]
        if isinstance(value, InnerMark):
            return _HEAD, value.key, self._encode(value.start, mentions), self._encode(value.usage, mentions)
        if isinstance(value, Deferred) and (self._restoring or isinstance(value, (SignedMark, Unsaveable))):
            return self._encode_deferred(value, mentions)
        if isinstance(value, (LogCursor, Deferred, LogUsage)):
            if id(value) not in self._numbers:
                self._enrol(self._next, value)
            mentions.append(number := self._numbers[id(value)])
            return _CURSOR if isinstance(value, LogCursor) else _FLAG if isinstance(value, LogUsage) else _CELL, number
        return list(value) if isinstance(value, list) else value

    def _encode_deferred(self, value: Deferred, mentions: list[int]) -> Any:
        try:
            return self._encode(value.freeze(self._saving), mentions)
        except CheckpointError as error:
            return _UNSAVEABLE, str(error)

    def _decode(self, value: Any, mentions: list[int]) -> Any:
        if type(value) is not tuple:
            return value
        tag = value[0]
        if tag == _STORED:
            return UserValue(thaw(value[1], self._saving.allow_pickle).value, value[2])
        if tag == _UNSAVEABLE:
            return Unsaveable(value[1])
        if tag in (_CURSOR, _CELL, _FLAG):
            if (number := value[1]) not in self._parts:
                self._enrol(number, LogCursor() if tag == _CURSOR else LogUsage() if tag == _FLAG else _Cell())
            mentions.append(number)
            return self._parts[number]
        parts = [self._decode(part, mentions) for part in itertools.islice(value, 1, None)]
        return Mark(*parts) if tag == _MARK else InnerMark(*parts) if tag == _HEAD else tuple(parts)
