"""How a loader reads a user's sampler or iterable dataset, so that each epoch is whole and a pass can be saved."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

from asyncpipe._checkpoint.marks import state_mismatch
from asyncpipe._sources.from_iterable.opening import EarlierPasses
from asyncpipe._sources.from_iterable.snapshots import SelfChecking, digest, is_stateful
from asyncpipe.torch import generators
from asyncpipe.torch.group import process_group
from asyncpipe.torch.own_state import decode, encode, hugging_face_streams

# A checksum of keys is part of the state format.
_MULTIPLIER = 1_000_003
_MODULUS = 2**61 - 1


class AnyPasses(EarlierPasses):
    """For an iterable dataset with its own `__next__`, which a `DataLoader` reads again in each epoch, so we do too."""

    def claim(self) -> bool:
        return True

    def begin(self, first_element: Any, *, was_reset: bool) -> bool:
        return super().begin(first_element, was_reset=True)


def again_if_empty(iterable: Any) -> Iterator[Any]:
    """An iterator for a new epoch of a stateful source, whose state may stand at the end of the one before."""

    def read(first_try: Any) -> Iterator[Any]:
        is_empty = True
        for item in items_of(first_try):
            is_empty = False
            yield item
        if is_empty:
            yield from items_of(iter(iterable))

    return read(iter(iterable))


def items_of(iterator: Any) -> Iterator[Any]:
    """The rest of an iterator, without another call of its `__iter__`, which may rewind it."""
    return map(next, repeat(iterator))


def length_of(source: Any) -> int | None:
    try:
        return len(source)
    except (TypeError, NotImplementedError):  # A batch sampler has `__len__` even if its sampler has none.
        return None


def open_sampler(seed_draw: generators.SeedDraw, sampler: Any) -> Any:
    """An iterator over a sampler that has no `state_dict`. The iterator has one."""
    with seed_draw.undone():
        before = generators.get_states(generators.global_generators() | generators.own_generators(sampler))
        iterator = iter(sampler)
        return iterator if is_stateful(iterator) else _CountedKeys(sampler, iterator, before)


class _CountedKeys(SelfChecking):
    """An iterator over a sampler, whose state is its position. It is used on the thread that reads the sampler.

    A random sampler draws its order as it begins, so the state also has the generators as they were then: the sampler's
    own, and those of the global ones that it used. A checksum shows whether the same keys have come again.
    """

    def __init__(self, sampler: Any, iterator: Any, before: dict[str, Any]) -> None:
        """`before` has the states of all the generators from before `iterator` was made."""
        self._sampler = sampler
        self._keys = _begun(iterator)
        self._count = 0
        self._checksum = 0
        self._global_before = {name: before[name] for name in generators.global_generators()}
        after = generators.get_states(generators.global_generators())
        unused = {name for name, state in after.items() if encode(state) == encode(before[name])}
        self._start = encode({name: state for name, state in before.items() if name not in unused})
        self._length = length_of(sampler)
        self._rank = _rank_of(sampler)

    def __iter__(self) -> "_CountedKeys":
        return self

    def __next__(self) -> Any:
        key = next(self._keys)
        self._count += 1
        self._checksum = (self._checksum * _MULTIPLIER + _number_of(key)) % _MODULUS
        return key.copy() if type(key) is list else key  # A batch sampler may fill one list again and again.

    def state_dict(self) -> tuple[Any, ...]:
        """The order of its parts is part of the state format."""
        return self._count, self._checksum, self._start, self._length, self._rank

    def load_state_dict(self, state: tuple[Any, ...]) -> None:
        count, checksum, self._start, length, rank = state
        name = type(self._sampler).__name__
        if length != self._length:
            raise state_mismatch(name, f"its length was {length} and is now {self._length}")
        if start := decode(self._start):
            shared = generators.global_generators()
            generators.set_states(shared | generators.own_generators(self._sampler), start)
            self._keys = _begun(iter(self._sampler))
            generators.set_states(shared, self._global_before)  # The saved run had made these draws long before.
        _skip(self, count, name)
        if checksum != self._checksum and rank == self._rank:  # One rank's state may resume all.
            self.warning = (
                f"{name} has another order than when the state was saved, so the rest of this epoch repeats some "
                "samples and leaves others out; give it a seed and set_epoch(), or state_dict() and load_state_dict()"
            )


def resumable(dataset: Any) -> Any:
    """What to read in place of `dataset`, if that is a stream of Hugging Face whose state would lose samples."""
    if not any(stream is dataset for stream in hugging_face_streams(dataset)):
        return dataset
    steps = [dataset._ex_iterable]
    for step in steps:  # The list grows as we go.
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return _Replayable(dataset) if any("BufferShuffled" in type(step).__name__ for step in steps) else dataset


@dataclass(frozen=True)
class _Replayable:
    """An immutable iterable over a stream, without its `state_dict`, which leaves out what its shuffle buffer holds."""

    stream: Any

    def __iter__(self) -> "_Replay":
        return _Replay(self.stream)


class _Replay(SelfChecking):
    """A pass over a stream that is the same each time, and is resumed by reading it again. One thread uses it."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._samples = iter(stream)
        self._start: Any = None
        self._count = 0

    def __iter__(self) -> "_Replay":
        return self

    def __next__(self) -> Any:
        sample = next(self._samples)
        self._count += 1
        return sample

    def state_dict(self) -> tuple[Any, int]:
        """The stream's own state from which it counts, if release 0.1 had saved one, and the count."""
        return self._start, self._count

    def load_state_dict(self, state: Any) -> None:
        self._start, count = (state, 0) if isinstance(state, dict) else state
        if self._start is not None:
            self._stream.load_state_dict(self._start)
            self._samples = iter(self._stream)
        _skip(self, count, type(self._stream).__name__)


def _skip(iterator: Iterator[Any], count: int, name: str) -> None:
    if (found := sum(1 for _ in islice(iterator, count))) < count:
        raise state_mismatch(name, f"it had given {count} elements, and now has only {found}")


def _begun(iterator: Any) -> Iterator[Any]:
    """The same keys, of which the first has been drawn."""
    keys = items_of(iterator)
    first = list(islice(keys, 1))
    return chain(first, keys if first else ())


def _rank_of(sampler: Any) -> int:
    rank = getattr(getattr(sampler, "sampler", sampler), "rank", None)
    return rank if type(rank) is int else process_group().rank


def _number_of(key: Any) -> int:
    try:
        return operator.index(key)
    except TypeError:
        return int.from_bytes(digest(key))
