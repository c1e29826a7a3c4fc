"""The shape of each stage's mark, which is part of the state format. Stages believe their marks, so what comes from
a state or a cache is held to this first.

A pipeline with a kind of stage that is not listed here is not checked, so a new operator works without an entry.
"""

import codecs
import math
from collections.abc import Callable, Iterable
from itertools import accumulate, chain
from typing import Any, NamedTuple

from asyncpipe._checkpoint.marks import Mark, UserValue, Witness
from asyncpipe._checkpoint.replay_log import InnerMark, LogCursor

# A shape is a type, a constant, a tuple of shapes, a predicate, or one of these.


class Either:
    def __init__(self, *shapes: Any) -> None:
        self.shapes = shapes


class Many(NamedTuple):
    """Any number of items of one shape, in a list, in a tuple or on a tape."""

    container: type
    item: Any


class _Head(NamedTuple):
    start: Any


class _Stage(NamedTuple):
    """A mark whose state has `shape`."""

    kind: str
    shape: Any


class _Inner:
    """The signature of an inner dataset, and its mark."""


class SchemaError(ValueError):
    pass


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def optional(shape: Any) -> Either:
    return Either(None, shape)


def _tape(entry: Any) -> Many:
    return Many(LogCursor, entry)


def _below(limit: int) -> Callable[[Any], bool]:
    return lambda value: count(value) and value < limit


def _is_encoding(name: Any) -> bool:
    return bool(name == "bytes" or (codecs.lookup(name) and "\n".encode(name)))


def _is_offset(value: Any) -> bool:
    """Of a sloppy map's input. A replay makes room for all that it overtook, and so many calls never run at once."""
    return type(value) is int and value < 1 << 26


def _is_witness(value: Any) -> bool:
    shape = count, optional(bytes), optional(bytes), optional(UserValue)
    return type(value) is Witness and fits(shape, (value.position, value.state, value.element, value.start))


def _is_summary(value: Any) -> bool:
    files, sums = value
    return fits((count, bytes), value) and len(sums) == 8 * -(-files // max(1, -(-files // 32)))


_POSITIONS = _tape(count)
_ENDING = _POSITIONS, bool
_GAPS = Many(list, count)
_PLACE = count, count
_LINES = count, count, _is_encoding, bool
_FILE_CURSORS = {
    "Text": _LINES,
    "JsonLines": _LINES,
    "Csv": (count, count, bool),
    "TFRecord": (count,),
    "FixedLength": (count,),
    "Tar": (count, bool),
    "Parquet": (count, count, count),
}
_STRETCH = count, bytes, count
_SLOT = Either(None, "failed", (count, count), _Inner)
ORIGIN = int, int, int, Many(tuple, int)
_TRACE = optional(ORIGIN), bytes, str, bool, count, count, Either(None, -1, count), optional(bytes)

_TRANSPARENT = ("map", "random_map", "enumerate", "take", "assert_cardinality", "lost")
_SOURCES: dict[str, Any] = {
    **dict.fromkeys(("range", "from_items", "from_slices"), None),
    "from_iterable": (optional(UserValue), _POSITIONS, _tape(_is_witness), bool),
    "list_files": (optional(_is_summary), _tape(True), bool),
    "read_remote": (optional(_STRETCH), _tape((count, Either(_STRETCH, "ended", "broke"))), bool),
}
# From the shape of the input's mark.
_UNARY: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("skip", "split"), lambda input: input),
    **dict.fromkeys(("filter", "ignore_errors", "unique"), lambda input: (input, _POSITIONS)),
    **dict.fromkeys(("batch", "padded_batch"), lambda input: (input, count, optional(_tape(True)))),
    **dict.fromkeys(
        ("batch_by_size", "bucket_by_sequence_length", "group_by_window", "pack", "rebatch"),
        lambda input: (input, _GAPS, count, count, _POSITIONS),
    ),
    "map(sloppy=True)": lambda input: (input, count, _GAPS, _tape(Many(list, _is_offset))),
    "pipe": lambda input: (input, _POSITIONS, _POSITIONS),
    "repeat": lambda input: (count, input, _tape(_Head(input))),
    "scan": lambda input: (input, _POSITIONS, UserValue),
    "shard": lambda input: (input, int),
    "shuffle": lambda input: Either(input, ((input, count, _POSITIONS), count, count, optional(count))),
    "take_while": lambda input: (input, _POSITIONS, _ENDING),
    "timed batch": lambda input: (input, _tape((count, count))),
    "window": lambda input: (input, count, bool, _POSITIONS),
}


def _read_files(arguments: dict[str, Any]) -> Any:
    compression = Either(None, "gzip", "zlib", "zstd", "bzip2", "xz")
    cursor = optional(count), compression, _FILE_CURSORS[arguments["format"]]
    sizes = _tape((count, _PLACE, Either(None, -1, count)))
    return _PLACE, optional(cursor), optional((_is_summary, Many(list, count))), sizes


def _interleave(input: Any, cycle_length: int, block_length: int) -> Any:
    place = _below(cycle_length)
    given = _below(block_length) if cycle_length > 1 else count  # a lone input's turn lasts until its end
    turns = count, place, given, count, Many(tuple, (place, count, _SLOT))
    jumps = _tape(lambda jump: type(jump) is list and fits((count, count, place), tuple(jump)))
    return input, turns, _tape(_Head(_SLOT)), jumps


def _cache(input: Any) -> Any:
    way = Either(None, str, bytes, input)
    return Many(LogCursor, (way, _tape((count, way)), _TRACE, optional((UserValue, bytes, bool))))


def _mixture(parts: list[Any], own: Any) -> Any:
    return (tuple(parts), Many(tuple, _below(len(parts))), _ENDING), own


def _weights(length: int) -> Callable[[Any], bool]:
    def sound(weights: Any) -> bool:
        return type(weights) is list and len(weights) == length and min(weights) >= 0 and 0 < sum(weights) < math.inf

    return sound


def _shape(signature: Iterable[Any]) -> Any:
    """Of the last stage's mark. A signature has each stage after its inputs. Raises `KeyError` for an unknown kind."""
    stack: list[Any] = []
    served_shard = False

    def inputs(number: int) -> list[Any]:
        return [stack.pop() for _ in range(number)][::-1]

    for kind, arguments in signature:
        # The `shard` of `read_remote` is the server's, and has no stage here.
        passed, served_shard = kind in _TRANSPARENT or served_shard, kind == "read_remote" and arguments["shard"]
        if passed:
            continue
        if kind in _SOURCES:
            shape = _SOURCES[kind]
        elif kind == "read_files":
            shape = _read_files(arguments)
        elif kind in ("interleave", "flat_map", "unbatch"):
            shape = _interleave(stack.pop(), arguments["cycle_length"], arguments["block_length"])
        elif kind == "cache":
            shape = _cache(stack.pop())
        elif kind == "zip":
            shape = tuple(inputs(arguments["the number of inputs"]))
        elif kind == "concatenate":
            parts = inputs(arguments["the number of inputs"])
            shape = _below(len(parts)), tuple(map(optional, parts))
        elif kind == "choose_from_datasets":
            *parts, choices = inputs(arguments["the number of datasets"] + 1)
            shape = _mixture(parts, (choices, _POSITIONS))
        elif kind == "sample_from_datasets":
            parts = inputs(arguments["the number of datasets"])
            shape = _mixture(parts, (optional(weights := _weights(len(parts))), _tape((count, weights))))
        else:
            shape = _UNARY[kind](stack.pop())
        stack.append(_Stage(kind, shape))
    return stack.pop()


def _shuffle_adds_up(mark: Mark) -> bool:
    if type(mark.state) is Mark:
        return True
    (input_mark, anchor_step, passed), steps, consumed, _ = mark.state
    failures = consumed - input_mark.position - (steps - anchor_step)
    return bool(anchor_step <= steps and 0 <= failures <= sum(1 for _ in passed))


def _sloppy_map_adds_up(mark: Mark) -> bool:
    """Each input before the horizon was given or is held, and the tape gives no input twice."""
    _, horizon, gaps, tape = mark.state
    held = set(accumulate(gaps))
    order = [position + offset for position, offset in enumerate(chain.from_iterable(tape), mark.base)]
    waiting = all(position >= horizon or position in held for position in order)
    return horizon == mark.base + len(held) and sum(gaps) <= horizon and waiting and len(set(order)) == len(order)


# Where numbers that contradict each other would have a restore allocate or loop without bound.
_ADDS_UP = {"shuffle": _shuffle_adds_up, "map(sloppy=True)": _sloppy_map_adds_up}


def check_mark(signature: Any, mark: Any) -> None:
    """Raises `SchemaError`, which names the stage."""
    marks: list[tuple[_Stage, Mark]] = []
    if not _fits(_Inner, (signature, mark), marks):
        raise SchemaError("its stages or their position cannot be read")
    for stage, mark in marks:  # it grows; recursion would overflow on a long pipeline
        if not count(mark.position) or not _fits(stage.shape, mark.state, marks):
            raise SchemaError(f"the position of a {stage.kind} stage has the wrong shape")
        if stage.kind in _ADDS_UP and not _ADDS_UP[stage.kind](mark):
            raise SchemaError(f"the numbers in the position of a {stage.kind} stage contradict each other")


def fits(shape: Any, value: Any) -> bool:
    return _fits(shape, value, [])


def _fits(shape: Any, value: Any, marks: list[tuple[_Stage, Mark]]) -> bool:
    """Whether `value` has `shape`, but for the marks in it, which are added to `marks`."""
    match shape:
        case _Stage():
            if type(value) is Mark:
                marks.append((shape, value))
            return type(value) is Mark
        case Many(container, item):
            parts: Any = value
            return type(value) is container and all(_fits(item, part, marks) for part in parts)
        case _Head(start):
            return type(value) is InnerMark and count(value.key) and _fits(start, value.start, marks)
        case Either():
            return any(_fits(one, value, marks) for one in shape.shapes)
        case tuple():
            whole = type(value) is tuple and len(value) == len(shape)
            return whole and all(_fits(one, part, marks) for one, part in zip(shape, value, strict=True))
        case type() if shape is _Inner:
            if not fits((Many(list, lambda entry: fits((str, dict), tuple(entry))), Mark), value):
                return False
            try:
                return _fits(_shape(value[0]), value[1], marks)
            except (LookupError, TypeError):  # a wrong signature is refused when it is compared
                return True
        case type():
            return type(value) is shape
    if not callable(shape):
        return type(value) is type(shape) and bool(value == shape)
    try:
        return bool(shape(value))
    except (TypeError, ValueError, LookupError):
        return False
