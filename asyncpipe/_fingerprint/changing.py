"""Values that a function both reads and changes: settings that it completes, memos, vocabularies, lazy models.

A fingerprint leaves out all that functions change, which is right for a log or a counter that no result depends on.
The others count too, but as the program set them and not as a pass has left them. So this process remembers how its
passes left each one. A value that is found in any other condition counts as it is found, which rebuilds the cache.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import xxhash

from asyncpipe._fingerprint import bytecode, reach
from asyncpipe._fingerprint.bytecode import Flow, Path
from asyncpipe._fingerprint.digest import Walk

StandIn = Callable[[Any], Any]
Digest = bytes | None  # None if nothing is there that could be a setting

_NUMBERS = (bool, int, float)


class _Trail(NamedTuple):
    """How passes have left the values under one holder."""

    holder: Any  # keeps the id from being used again: a weak reference where there can be one
    left: dict[Any, tuple[Digest, Digest]]  # for each read's key: as it was left, and as it had been before


_trails: dict[int, _Trail] = {}  # by the holder's id


class _Read(NamedTuple):
    """A way to a value that results may depend on. It starts at `holder`: a module's variables, or an object."""

    label: str
    holder: Any
    path: Path
    find: Callable[[], Any]
    changes: bool  # the value itself is changed; otherwise something within it may be
    zero_counts: bool = False  # the function tells 0 from None

    @property
    def key(self) -> tuple[Path, bool]:
        return self.path, self.zero_counts


class Changing:
    """The changing values that the results of some functions may depend on. Its methods block.

    `digests` tells each by its label, as it was before any pass of this process changed it.
    """

    def __init__(self, sources: Sequence[Any], scratch: reach.Scratch, stand_in: StandIn) -> None:
        """`scratch` is from `fingerprints`, and `sources` are those of its values whose contents are elements."""
        self._scratch, self._stand_in = scratch, stand_in
        self._before: list[tuple[_Read, Digest]] = []
        seen = set()
        for read in _reads(sources, scratch) if scratch.objects or scratch.slots else ():
            if (id(read.holder), read.key) in seen:
                continue
            seen.add((id(read.holder), read.key))
            if read.changes or _Search(scratch, stand_in, read.find()).may_change:
                now = self._digest(read)
                trail = _trails.get(id(read.holder))
                left, before = trail.left.get(read.key, (now, now)) if trail else (now, now)
                self._before.append((read, before if now == left else now))

    def __bool__(self) -> bool:
        return bool(self._before)

    @property
    def digests(self) -> list[tuple[str, bytes]]:
        return [(read.label, digest) for read, digest in self._before if digest is not None]

    def note(self) -> None:
        """The functions have just run, so the values are as they have left them."""
        for read, before in self._before:
            _trail_of(read.holder).left[read.key] = self._digest(read), before

    def _digest(self, read: _Read) -> Digest:
        value = read.find()
        if not read.changes:
            parts = _Search(self._scratch, self._stand_in, value).found
        elif _is_unset(read.path[-1][0], value) and not (read.zero_counts and type(value) in _NUMBERS):
            parts = []
        else:
            parts = [value]
        if not parts:
            return None
        walk = _Whole(self._scratch, self._stand_in)
        return xxhash.xxh3_128_digest(b"".join(sorted(map(walk._digest, parts))))


def _trail_of(holder: Any) -> _Trail:
    key = id(holder)
    if key not in _trails:
        try:
            _trails[key] = _Trail(weakref.ref(holder, lambda _: _trails.pop(key, None)), {})
        except TypeError:
            _trails[key] = _Trail(holder, {})
    return _trails[key]


def _is_unset(kind: str, value: Any) -> bool:
    """A variable or an attribute that starts from None or 0 is no setting: a model to be loaded, say, or a count."""
    blank = value is None or (type(value) in _NUMBERS and not value)
    return value is reach.MISSING or (blank and kind != "item")


def _reads(sources: Sequence[Any], scratch: reach.Scratch) -> Iterator[_Read]:
    """Working out a digest may add to the calls in `scratch`, and those are followed too."""
    for source in sources:
        if not _is_followed(source):
            yield _whole("the source's contents", source)
    done = 0
    while calls := list(scratch.calls.values())[done:]:
        done += len(calls)
        for function, given in calls:
            known = reach.bind(function, given)
            for callee, arguments in reach.callees(function, known):
                target, arguments = reach.unwrap(callee, arguments)
                if reach.is_own_function(target):
                    scratch.meet(target, arguments)
            for value in reach.unnamed(function, given).values():
                yield _whole(f"an argument of {reach.title(function)}", value)
            for flow in bytecode.uses(function.__code__).flows:
                if read := _read(function, known, flow, scratch):
                    yield read


def _whole(label: str, value: Any) -> _Read:
    return _Read(label, value, (), lambda: value, changes=False)


def _is_followed(value: Any) -> bool:
    """Whether calling or indexing `value` gives nothing, or runs the user's code, whose own reads are looked at."""
    if isinstance(value, types.BuiltinMethodType):
        return reach.mutator(reach.Place(value.__self__, [], (("attr", value.__name__),))) in bytecode.WRITERS
    methods = (getattr(type(value), name, None) for name in ("__getitem__", "__iter__", "__aiter__"))
    return reach.is_own_function(reach.unwrap(value, {})[0]) or any(map(reach.is_own_function, methods))


def _read(function: types.FunctionType, known: dict[str, Any], flow: Flow, scratch: reach.Scratch) -> _Read | None:
    place = reach.follow(function, known, flow.path)
    if (method := reach.mutator(place)) and (method in bytecode.WRITERS or flow.discarded):
        return None
    if flow.callee is not None and not place.rest and not scratch.holds(place):
        callee = reach.follow(function, known, flow.callee)
        if not callee.rest and reach.is_own_function(reach.unwrap(callee.value, {})[0]):
            return None
    path = _up_to_a_change(function, known, flow.path, scratch)
    changes = path is not None
    if path is None:
        indexed = bool(place.rest) and place.rest[0][0] != "attr"
        called = (flow.called and not place.rest) or inspect.isroutine(place.value)
        if place.value is reach.MISSING or ((indexed or called) and _is_followed(place.value)):
            return None
        path = flow.path[: len(flow.path) - len(place.rest)]
    scope, name = path[0]
    holder = function.__globals__ if scope == "global" else known.get(name, function)
    label = f"{bytecode.spelled(path)} in {reach.title(function)}"
    return _Read(label, holder, path, partial(_value_at, function, known, path, scratch), changes, flow.told_from_none)


def _up_to_a_change(
    function: types.FunctionType, known: dict[str, Any], path: Path, scratch: reach.Scratch
) -> Path | None:
    """The shortest start of `path` that leads to something that is changed, or that is still to be made."""
    for length in range(1, len(path) + 1):
        value, slots, rest = reach.follow(function, known, path[:length])
        if rest:
            return path[:length] if reach.slot(value, rest[0]) in scratch.slots else None
        if id(value) in scratch.objects or (slots and slots[-1] in scratch.slots):
            return path[:length]
    return None


def _value_at(function: types.FunctionType, known: dict[str, Any], path: Path, scratch: reach.Scratch) -> Any:
    place = reach.follow(function, known, path)
    stamped = not scratch.stamps.isdisjoint(place.slots[-1:])
    return reach.MISSING if place.rest or (stamped and _is_time(place.value)) else place.value


def _is_time(value: Any) -> bool:
    """For a place that a function sets from a clock: whether it holds a reading, and not a time that someone chose."""
    return type(value) is float and not value.is_integer()


class _Search(Walk):
    """Finds the parts of one value that its fingerprint leaves out. It does not look into functions and classes."""

    def __init__(self, scratch: reach.Scratch, stand_in: StandIn, value: Any) -> None:
        super().__init__(scratch, stand_in, surveying=True)
        self._in_class = True  # so that it adds nothing to `scratch`
        self.found: list[Any] = []
        self.may_change = False
        self._digest(value)

    def _digest(self, value: Any) -> bytes:
        self.may_change |= id(value) in self._changing
        if id(value) in self._scratch.objects:
            self.found.append(value)
        return super()._digest(value)

    def _members(self, owner: Any, kind: str, members: Mapping[Any, Any]) -> bytes:
        for key, value in members.items():
            slot = reach.slot(owner, (kind, key))
            stamp = slot in self._scratch.stamps and _is_time(value)
            if slot in self._scratch.slots and not stamp and not _is_unset(kind, value):
                self.found.append((key, value))
        return super()._members(owner, kind, members)

    def _function(self, function: types.FunctionType, given: reach.Given) -> bytes:
        return b"" if reach.is_own(function) else super()._function(function, given)

    def _class(self, cls: type) -> bytes:
        return b""


class _Whole(Walk):
    """Leaves out nothing of the data. Functions and classes in it have their usual fingerprints."""

    def __init__(self, scratch: reach.Scratch, stand_in: StandIn) -> None:
        super().__init__(reach.Scratch(), stand_in, surveying=False)
        self._usual = Walk(scratch, stand_in, surveying=False)

    def _function(self, function: types.FunctionType, given: reach.Given) -> bytes:
        return self._usual._function(function, given)

    def _class(self, cls: type) -> bytes:
        return self._usual._class(cls)
