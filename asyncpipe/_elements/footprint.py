"""A careful measurement of the memory that elements hold, for the budget.

It follows references from the elements to any depth, and adds up the data that it finds. It treats all values of one
class together, so that the loops run in C. Its cost is bounded by `MAX_WORK`, within which it stays by sampling.

What an element merely refers to, such as a model, or the array that it is one row of, would stay in memory without it,
and must not count. A reference count shows when nothing else holds a value. Otherwise `Sightings` decides.
"""

import enum
import functools
import gc
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from asyncpipe._elements import views
from asyncpipe._elements.sizes import SCALAR_BYTES, SCALARS, UNKNOWN_OBJECT_BYTES, image_bytes

MAX_WORK = 1 << 18
MOST_SAMPLES = MAX_WORK // 2

_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
# These belong to the program and not to an element, and lead to all the rest of it.
_PROGRAM_PARTS = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, types.BuiltinFunctionType)
_FEW_ELEMENTS = 16
_SHORT = 32  # A longer container may be judged by its ends and a sample of the rest.
_MOST_FIELDS = 512  # The same for a dict, whose values are seldom alike.
_END_LENGTH = 2
_LONG_TEXT = 4096  # From here on it matters that a character may take up to four bytes.
_GROUP_WORK = 200  # Turning to another class of values takes as long as looking at so many of them.
_OVERHEAD_SAMPLES = 8
_FREE_OVERHEAD = 1024  # So many bytes of Python's overhead in each element do not count.
_MAX_SIGHTINGS = 4  # One element may be measured so many times by the parts of one stage.
_MAX_SIGHTED = 4096
_SOLE_REFERENCES = 3  # Those of a value's one owner, of our list, and of the call that counts them.
_NBYTES = attrgetter("nbytes")
_BASE = attrgetter("base")
_HAS_OBJECTS = attrgetter("dtype.hasobject")


class Footprint(NamedTuple):
    """The immutable result of measuring some elements."""

    bytes: int
    work: int  # What it cost. The unit is a look at one value, which takes some tens of nanoseconds.
    is_sampled: bool  # Whether any values were judged by others.


class Sightings:
    """Remembers the objects in one stage's elements, to tell which of them are shared. It belongs to one thread.

    An object that keeps turning up is shared. It is held only weakly, so one that cannot be never counts as shared.
    """

    def __init__(self) -> None:
        self.arrow_slices = views.ArrowSlices()
        self._counts: dict[int, tuple[weakref.ref[Any], int]] = {}

    def is_new(self, value: Any) -> bool:
        """Count a sighting of `value`, and say whether it may still belong to a single element."""
        reference, count = self._counts.get(id(value), (None, 0))
        if reference is None or reference() is not value:
            try:
                reference, count = weakref.ref(value), 0
            except TypeError:
                return True
            if len(self._counts) >= _MAX_SIGHTED:
                shared = [item for item in self._counts.items() if item[1][1] > _MAX_SIGHTINGS]
                self._counts = dict(shared[-_MAX_SIGHTED // 2 :])
        self._counts[id(value)] = reference, count + 1
        return count < _MAX_SIGHTINGS


def measure(elements: Sequence[Any], samples: int, sightings: Sightings, *, strict: bool) -> Footprint:
    """The bytes that `elements` hold together. It never raises.

    Of long containers, it looks at about `samples` members. A `strict` measurement also has Python's own overhead,
    where that is large, and the buffers behind Arrow's slices.

    >>> crop = np.zeros(1000, np.uint8)[:10]
    >>> measure([[0, {"pixels": crop}, 1]], MOST_SAMPLES, Sightings(), strict=False).bytes
    1016
    """
    if len(elements) <= _FEW_ELEMENTS and (size := _plain_size(elements, _SHORT)) is not None:
        return Footprint(size, work=_GROUP_WORK, is_sampled=False)
    return _Walk(elements, samples, sightings, strict).run()


def _plain_size(values: Iterable[Any], longest: int) -> int | None:
    """A short cut for a few small, built-in values: what a walk would find, or None if it takes one."""
    total = 0
    for value in tuple(values):  # Another thread may change the container.
        cls = type(value)
        size: int | None = None
        if cls is np.ndarray:
            if value.base is None and not value.dtype.hasobject:
                size = value.nbytes
        elif cls is bytes or (cls is str and (len(value) < _LONG_TEXT or value.isascii())):
            size = len(value)
        elif (cls is dict or cls is tuple or cls is list) and len(value) <= longest:
            size = _plain_size(value.values() if cls is dict else value, longest // 4)
        elif type(cls) is type and cls in SCALARS:
            size = SCALAR_BYTES
        if size is None:
            return None
        total += size
    return total


class _Group(NamedTuple):
    """Values that wait to be measured. The list is the walk's own, and no other list of the walk has them."""

    values: list[Any]
    weight: float  # How many values each stands for.
    in_object: bool  # Whether the way to them leads through the attributes of an object.


class _Walk:
    """One breadth-first walk from some elements, on the thread that made it."""

    def __init__(self, elements: Sequence[Any], samples: int, sightings: Sightings, strict: bool) -> None:
        self._elements = elements
        self._samples = samples
        self._sightings = sightings
        self._strict = strict
        self._queue: deque[_Group] = deque()
        self._visited: set[int] = set()  # The ids of values with several references, which may be part of a cycle.
        self._views: list[tuple[list[Any], float]] = []
        self._bytes = 0.0
        self._overhead = 0.0
        self._work = 0
        self._is_sampled = False

    def run(self) -> Footprint:
        self._queue.append(_Group(list(self._elements), 1.0, False))
        are_elements = True
        try:
            while self._queue and self._work < MAX_WORK:
                for group in self._by_class(self._queue.popleft()):
                    self._add(group, are_elements)
                are_elements = False
            self._bytes += views.bytes_behind_buffers(self._views)
        except Exception:  # A measurement is never worth failing an element.
            self._bytes += UNKNOWN_OBJECT_BYTES * len(self._elements)
        overhead = max(0.0, self._overhead - _FREE_OVERHEAD * len(self._elements))
        return Footprint(round(self._bytes + overhead), self._work, self._is_sampled or bool(self._queue))

    def _by_class(self, group: _Group) -> list[_Group]:
        group = self._thinned(group, len(group.values))
        self._work += len(group.values)
        if len(set(map(type, group.values))) == 1:
            return [group]
        by_class = defaultdict(list)
        for value in group.values:
            by_class[type(value)].append(value)
        group.values.clear()
        return [_Group(values, group.weight, group.in_object) for values in by_class.values()]

    def _thinned(self, group: _Group, work: int) -> _Group:
        """`group`, or a sample of it if `work` is over half of what is left, which deeper values need too."""
        step = _step(work, max(_GROUP_WORK, (MAX_WORK - self._work) // 2))
        if step == 1:
            return group
        self._is_sampled = True
        count = len(group.values)
        group.values[:] = group.values[::step]
        return group._replace(weight=group.weight * count / len(group.values))

    def _add(self, group: _Group, are_elements: bool) -> None:
        cls = type(group.values[0])
        kind = _kind_of(cls)  # type: ignore[arg-type]
        self._work += _GROUP_WORK
        if kind.work:
            group = self._thinned(group, kind.work * len(group.values))
            self._work += kind.work * len(group.values)
        may_be_shared = kind.has_members or (group.in_object and cls.__weakrefoffset__ != 0)
        if may_be_shared and not are_elements and max(map(sys.getrefcount, group.values)) > _SOLE_REFERENCES:
            self._drop_shared(group)
            if not group.values:
                return
        if self._strict and not are_elements:
            self._overhead += group.weight * _overhead(group.values)
        try:
            size = kind.measure(self, group)
        except Exception:  # One of a library's properties has failed. The other values still count.
            size = UNKNOWN_OBJECT_BYTES * len(group.values)
        self._bytes += group.weight * size

    def _drop_shared(self, group: _Group) -> None:
        """Take out the values that the walk has met before, and those that other elements share."""
        if not self._visited:
            self._visited.update(map(id, self._elements))
        counts = list(map(sys.getrefcount, group.values))
        kept = []
        for value, references in zip(group.values, counts, strict=True):
            if references <= _SOLE_REFERENCES:
                kept.append(value)
            elif id(value) not in self._visited:
                self._visited.add(id(value))
                if self._sightings.is_new(value):
                    kept.append(value)
        group.values[:] = kept

    def _follow(self, values: Iterable[Any], weight: float, in_object: bool) -> None:
        if values := list(values):
            self._queue.append(_Group(values, weight, in_object))

    # Each of these returns the bytes in a group's values themselves, and queues what they refer to.

    def classes(self, group: _Group) -> int:
        return 0  # Every instance refers to its class.

    def scalars(self, group: _Group) -> int:
        return SCALAR_BYTES * len(group.values)

    def byte_strings(self, group: _Group) -> int:
        return sum(map(len, group.values))

    def texts(self, group: _Group) -> int:
        length = sum(map(len, group.values))
        if length < _LONG_TEXT or all(map(str.isascii, group.values)):
            return length
        return sum(map(str.__sizeof__, group.values)) - "".__sizeof__() * len(group.values)

    def buffers(self, group: _Group) -> int:
        """NumPy's arrays, and memory views."""
        are_arrays = isinstance(group.values[0], np.ndarray)
        if not are_arrays or set(map(type, map(_BASE, group.values))) != {type(None)}:
            self._views.append((group.values, group.weight))
        if are_arrays and any(map(_HAS_OBJECTS, group.values)):
            arrays = [array for array in group.values if array.dtype.hasobject]
            count = sum(array.size for array in arrays)
            step = _step(count, self._samples)
            self._is_sampled |= step > 1
            items = [item for array in arrays for item in np.asarray(array).flat[::step].tolist()]
            self._follow(items, group.weight * count / max(1, len(items)), group.in_object)
        return sum(map(_NBYTES, group.values))

    def tensors(self, group: _Group) -> int:
        return sum(map(views.tensor_bytes, group.values))

    def arrow_data(self, group: _Group) -> int:
        if self._strict:
            return sum(map(self._sightings.arrow_slices.bytes_of, group.values))
        return sum(map(_NBYTES, group.values))

    def images(self, group: _Group) -> int:
        return sum(map(image_bytes, group.values))

    def polars_data(self, group: _Group) -> int:
        return sum(int(frame.estimated_size()) for frame in group.values)

    def functions(self, group: _Group) -> int:
        self._follow(chain.from_iterable(fn.__closure__ or () for fn in group.values), group.weight, True)
        return self.scalars(group)

    def containers(self, group: _Group) -> int:
        cls = type(group.values[0])
        base: Any = next(base for base in _CONTAINERS if issubclass(cls, base))  # A subclass may override anything.
        members_of = dict.values if base is dict else base.__iter__
        if cls.__dictoffset__:
            self._follow(filter(None, map(vars, group.values)), group.weight, True)
        longest = max(_MOST_FIELDS if base is dict else _SHORT, self._samples // len(group.values))
        if max(map(base.__len__, group.values)) > longest:
            self._sample_long([value for value in group.values if base.__len__(value) > longest], base, group)
            group.values[:] = [value for value in group.values if base.__len__(value) <= longest]
        group = self._thinned(group, sum(map(base.__len__, group.values)))
        self._follow(chain.from_iterable(map(members_of, group.values)), group.weight, group.in_object)
        return 0

    def _sample_long(self, containers: list[Any], base: Any, group: _Group) -> None:
        """Queue both ends of each, where an odd member often is, and a sample that stands for the rest."""
        count = sum(map(base.__len__, containers)) - 2 * _END_LENGTH * len(containers)
        step = _step(count, min(self._samples, max(_SHORT, (MAX_WORK - self._work) // 2)))
        self._is_sampled |= step > 1
        ends: list[Any] = []
        samples: list[Any] = []
        for container in containers:
            if base in (list, tuple):
                ends += base.__getitem__(container, slice(_END_LENGTH))
                ends += base.__getitem__(container, slice(-_END_LENGTH, None))
                samples += base.__getitem__(container, slice(_END_LENGTH, -_END_LENGTH, step))
                continue
            # The others cannot be sliced, so their first members are the sample.
            members = iter(dict.values(container) if base is dict else base.__iter__(container))
            if base in (set, frozenset):
                ends += islice(members, _END_LENGTH)
            else:
                ends += islice(reversed(dict.values(container) if base is dict else container), _END_LENGTH)
            ends += islice(members, _END_LENGTH)
            samples += islice(members, 1 + (base.__len__(container) - 2 * _END_LENGTH - 1) // step)
        self._follow(ends, group.weight, group.in_object)
        self._follow(samples, group.weight * count / len(samples), group.in_object)
        if base is dict:  # The keys of a long dict are data, while those of a short one are the names of fields.
            keys = list(islice(dict.keys(containers[0]), _OVERHEAD_SAMPLES))
            self._follow(keys, group.weight * count / len(keys), group.in_object)

    def objects(self, group: _Group) -> int:
        """Objects that may know their own size."""
        if isinstance(getattr(group.values[0], "nbytes", None), int):
            return sum(map(_NBYTES, group.values))
        return self.attributes(group)

    def attributes(self, group: _Group) -> int:
        """The garbage collector knows what any object refers to, and asking it runs none of the user's code."""
        self._follow(gc.get_referents(*group.values), group.weight, True)
        cls = type(group.values[0])
        if cls.__dictoffset__ or hasattr(cls, "__slots__"):
            return 0
        return sum(map(sys.getsizeof, group.values))  # It is compiled, and may hold data of its own.

    def files_in_memory(self, group: _Group) -> int:
        return sum(map(sys.getsizeof, group.values))


class _Kind(NamedTuple):
    """An immutable description of how the values of a class are measured."""

    measure: Callable[[_Walk, _Group], int]
    work: int = 0  # For each value, beyond a look at it.
    has_members: bool = False


@functools.lru_cache(1024)
def _kind_of(cls: type) -> _Kind:
    """Other libraries' classes are recognised by name, so that those libraries need not be imported."""
    names = {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__}
    package = str(cls.__module__).partition(".")[0]
    if issubclass(cls, type):
        return _Kind(_Walk.classes)
    if issubclass(cls, str):
        return _Kind(_Walk.texts)
    if issubclass(cls, (bytes, bytearray)):
        return _Kind(_Walk.byte_strings)
    if cls in SCALARS or issubclass(cls, (enum.Enum, *_PROGRAM_PARTS)):
        return _Kind(_Walk.scalars)
    if issubclass(cls, (np.ndarray, memoryview)):
        return _Kind(_Walk.buffers, work=4)
    if issubclass(cls, _CONTAINERS):
        return _Kind(_Walk.containers, work=4, has_members=True)
    if cls is types.FunctionType:
        return _Kind(_Walk.functions, work=4, has_members=True)
    if "torch.Tensor" in names:
        return _Kind(_Walk.tensors, work=12)
    if "PIL.Image" in names:
        return _Kind(_Walk.images, work=12)
    if "_io.BytesIO" in names or "_io.StringIO" in names:
        return _Kind(_Walk.files_in_memory, work=4)
    if package == "pyarrow" and hasattr(cls, "get_total_buffer_size"):
        return _Kind(_Walk.arrow_data, work=_GROUP_WORK)
    if package == "polars" and hasattr(cls, "estimated_size"):
        return _Kind(_Walk.polars_data, work=_GROUP_WORK)
    # The `nbytes` of pandas leaves out the objects in a column, and asking a proxy for it might load or call anything.
    is_proxy = hasattr(cls, "__getattr__") and not hasattr(cls, "nbytes")
    return _Kind(_Walk.attributes if package == "pandas" or is_proxy else _Walk.objects, work=4, has_members=True)


def _step(count: int, most: int) -> int:
    """The spacing of at most `most` samples among `count` values. It is odd, since values often alternate."""
    return max(1, -(-count // most)) | 1


def _overhead(values: list[Any]) -> float:
    """What Python itself takes for `values`, which are of one class. Shared ones, such as small ints, take nothing."""
    step = _step(len(values), _OVERHEAD_SAMPLES)
    counts = list(map(sys.getrefcount, values[::step]))  # The slice is one more reference to each.
    share = sum(count <= _SOLE_REFERENCES + 1 for count in counts) / len(counts)
    cls = type(values[0])
    return share * len(values) * (sys.getsizeof(values[0]) if cls in (dict, set) else cls.__basicsize__)
