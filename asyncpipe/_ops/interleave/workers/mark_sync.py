"""Copies marks to another process, and keeps the copies up to date.

A mark is not plain data. After it was taken, its replay logs grow, its `LogUsage`s get set and its `Deferred`s change,
and saving an old mark must show all that. So each such *part* gets a number that both sides know, and every update
brings the newest mark together with whatever has become of the parts.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions, Unsaveable, UserValue
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor, LogUsage
from asyncpipe._checkpoint.signature import SignedMark
from asyncpipe.errors import CheckpointError

# In an update, every container is a tuple that starts with one of these tags. The last three are followed by the number
# of a part. Nothing stores them.
_MARK, _TUPLE, _INNER_MARK, _USER_VALUE, _UNSAVEABLE, _CURSOR, _DEFERRED, _USAGE, _PIECE = range(9)
_MAX_DEPTH = 64  # Of the values within one piece, apart from a few more that hold no mark.

_Part = LogCursor | Deferred | LogUsage


@dataclass(frozen=True)
class MarkUpdate:
    """An immutable message from one `MarkSync` to the other."""

    mark: Any
    contents: dict[int, Any]  # Of the parts that are new or may have changed.
    live: list[int]  # The parts that later updates may still change. Both sides forget the numbers of all others.


class _DeferredCopy(Deferred):
    """Holds the latest value of a `Deferred` on the other side. The loop sets it, and any thread may save it."""

    __slots__ = ("_value",)

    def __init__(self) -> None:
        self._value: Any = None

    def set(self, value: Any) -> None:
        self._value = value

    def freeze(self, saving: SaveOptions) -> Any:
        return self._value


_NEW_PART: dict[int, type[_Part]] = {_CURSOR: LogCursor, _DEFERRED: _DeferredCopy, _USAGE: LogUsage}


class MarkSync:
    """One side of the copying, for one opening of one input. One thread at a time may use it.

    The interleave may send a first update with `describe_start`. All later ones come from the worker's `describe`. The
    other side must `apply` each update once, and in order.
    """

    def __init__(self, allow_pickle: bool) -> None:
        self._saving = SaveOptions(allow_pickle=allow_pickle)
        self._parts: dict[int, _Part] = {}
        self._numbers: dict[int, int] = {}  # By the part's `id`.
        self._links: dict[int, Any] = {}  # Each cursor's link, as the other side knows it.
        self._references: dict[int, list[int]] = {}  # The parts that each part's contents refer to.
        self._next_number = 0
        self._describes_start = False

    def describe_start(self, mark: Mark) -> MarkUpdate:
        """`mark` as stages must get it to be built from it, which is with the values of its `Deferred`s."""
        self._describes_start = True
        update = self.describe(mark, None)
        self.assume_all_logs_used()
        return update

    def assume_all_logs_used(self) -> None:
        """A dataset that is opened again has new `LogUsage`s. Nobody will set the old ones now, so this does."""
        for part in self._parts.values():
            if isinstance(part, LogUsage):
                part.value = True

    def describe(self, mark: Mark, open_usages: Container[LogUsage] | None) -> MarkUpdate:
        """`open_usages` are those of the datasets that are still open, and so may yet be set. None stands for all."""
        roots: list[int] = []
        encoded = self._encode(mark, roots)
        contents = self._changed_contents()
        for number, part in self._parts.items():
            if isinstance(part, LogUsage) and (open_usages is None or (part in open_usages and not part.value)):
                roots.append(number)
        live = self._reachable(roots)
        self._keep_only(live)
        return MarkUpdate(encoded, contents, live)

    def apply(self, update: MarkUpdate) -> Mark:
        """Bring the copies of earlier marks up to date, and return the copy of the new one."""
        mark: Mark = self._decode(update.mark, [])
        values = {}
        for number, encoded in update.contents.items():
            self._references[number] = []
            values[number] = self._decode(encoded, self._references[number])
        # The newest parts come first, so that a save on another thread never finds a log cut short.
        for number in sorted(values, reverse=True):
            part = self._parts[number]
            value = values[number]
            if isinstance(part, LogCursor):
                part.link = value
                self._links[number] = value
            elif isinstance(part, LogUsage):
                part.value = part.value or value
            elif isinstance(part, _DeferredCopy):
                part.set(value)
        self._keep_only(update.live)
        return mark

    # The table of parts.

    def _changed_contents(self) -> dict[int, Any]:
        contents = {}
        numbers = list(self._parts)
        seen = set(numbers)
        for number in numbers:  # The list grows as we go. Recursion would overflow on a long log.
            part = self._parts[number]
            references: list[int] = []
            if isinstance(part, LogUsage):
                contents[number] = self._encode(part.value, references)
            elif isinstance(part, Deferred):
                contents[number] = self._encode(self._value_of(part), references)
            elif part.link is self._links.get(number):
                continue
            else:
                self._links[number] = part.link
                contents[number] = self._encode(part.link, references)
            self._references[number] = references
            numbers += [other for other in dict.fromkeys(references) if other not in seen]
            seen.update(references)
        return contents

    def _reachable(self, roots: list[int]) -> list[int]:
        seen = set(roots)
        numbers = list(seen)
        for number in numbers:
            for other in self._references.get(number, ()):
                if other not in seen:
                    seen.add(other)
                    numbers.append(other)
        return numbers

    def _keep_only(self, live: list[int]) -> None:
        for number in self._parts.keys() - set(live):
            part = self._parts.pop(number)
            del self._numbers[id(part)]
            self._links.pop(number, None)
            self._references.pop(number, None)

    def _add_part(self, number: int, part: _Part) -> None:
        self._parts[number] = part
        self._numbers[id(part)] = number
        self._next_number = max(self._next_number, number + 1)

    # Encoding and decoding. Both add the numbers of the parts that they meet to `references`.

    def _encode(self, value: Any, references: list[int]) -> list[Any]:
        """A list of pieces, of which the first is the whole. Marks that lie deep in one are in later ones."""
        pieces = [value]
        for index, piece in enumerate(pieces):  # The list grows as we go. Recursion would overflow on a long chain.
            pieces[index] = self._encode_piece(piece, references, pieces, 0)
        return pieces

    def _encode_piece(self, value: Any, references: list[int], pieces: list[Any], depth: int) -> Any:
        def encode(item: Any) -> Any:
            return self._encode_piece(item, references, pieces, depth + 1)

        if isinstance(value, Mark):
            if depth > _MAX_DEPTH:
                pieces.append(value)
                return _PIECE, len(pieces) - 1
            return _MARK, value.base, encode(value.state), value.skip
        if isinstance(value, UserValue):
            try:
                return _USER_VALUE, freeze(value, self._saving), value.stage
            except CheckpointError as error:  # It is an error only if somebody saves the mark.
                return _UNSAVEABLE, str(error)
        if isinstance(value, tuple):
            return _TUPLE, *map(encode, value)
        if isinstance(value, InnerMark):
            return _INNER_MARK, value.key, encode(value.start), encode(value.usage)
        if isinstance(value, LogCursor):
            return _CURSOR, self._refer_to(value, references)
        if isinstance(value, LogUsage):
            return _USAGE, self._refer_to(value, references)
        if isinstance(value, Unsaveable):
            return _UNSAVEABLE, value.reason
        if isinstance(value, Deferred):
            if self._describes_start or isinstance(value, SignedMark):  # That one is immutable.
                return encode(self._value_of(value))
            return _DEFERRED, self._refer_to(value, references)
        return list(value) if isinstance(value, list) else value

    def _refer_to(self, part: _Part, references: list[int]) -> int:
        if id(part) not in self._numbers:
            self._add_part(self._next_number, part)
        number = self._numbers[id(part)]
        references.append(number)
        return number

    def _value_of(self, value: Deferred) -> Any:
        try:
            return value.freeze(self._saving)
        except CheckpointError as error:
            return Unsaveable(str(error))

    def _decode(self, pieces: list[Any], references: list[int]) -> Any:
        decoded: dict[int, Any] = {}
        for index in reversed(range(len(pieces))):
            decoded[index] = self._decode_piece(pieces[index], references, decoded)
        return decoded[0]

    def _decode_piece(self, value: Any, references: list[int], decoded: dict[int, Any]) -> Any:
        if type(value) is not tuple:
            return value
        tag, *items = value
        if tag == _USER_VALUE:
            frozen, stage = items
            return UserValue(thaw(frozen, self._saving.allow_pickle).value, stage)
        if tag == _PIECE:
            return decoded[items[0]]
        if tag == _UNSAVEABLE:
            return Unsaveable(items[0])
        if tag in _NEW_PART:
            number = items[0]
            if number not in self._parts:
                self._add_part(number, _NEW_PART[tag]())
            references.append(number)
            return self._parts[number]
        items = [self._decode_piece(item, references, decoded) for item in items]
        if tag == _MARK:
            return Mark(*items)
        return InnerMark(*items) if tag == _INNER_MARK else tuple(items)
