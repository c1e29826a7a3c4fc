"""What a function's bytecode says: its logic without its layout, and which outside values it reads and changes.

Bytecode, because a function from a prompt or from `exec` has no source. An instruction that this file does not know
only makes the answer coarser: a whole variable counts as read, and nothing as changed.
"""

import bisect
import dis
import functools
import inspect
import types
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A variable, then the way into it: (("global", "config"), ("attr", "sizes"), ("item", 0)). A root is "global" or
# "local" (parameters and closed-over variables too). ANY is an item under a key that is not a constant.
Step = tuple[str, Any]
Path = tuple[Step, ...]
ANY: Step = ("any", None)

_PADDING = {"NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN", "PRECALL"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_PUSHES_NOTHING = ("POP_", "STORE_", "DELETE_", "JUMP", "KW_NAMES", "MAKE_CELL", "COPY_FREE_VARS")
# The methods of a container that change it, and give nothing of what it holds.
WRITERS = frozenset(
    {
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "subtract"),
        *("remove", "discard", "clear", "move_to_end", "__setitem__", "__delitem__"),
    }
)
_CLOCKS = {"time", "monotonic", "perf_counter"}
_ENDS_BLOCK = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")


class _Op(NamedTuple):
    name: str
    value: Any
    effect: int  # on the depth of the stack, when it does not jump
    target: int | None = None  # the index of the operation it may jump to
    jump_effect: int = 0


class Flow(NamedTuple):
    """A read whose value may reach a result. The read in `count += 1` is none: it only goes back where it was."""

    path: Path
    callee: Path | None = None  # if it is only handed to a function
    called: bool = False
    discarded: bool = False  # the call's result is dropped, or only added to
    told_from_none: bool = False  # as in `if seed is None`


@dataclass
class Uses:
    """What a function, with the functions nested in it, does to values that it did not make."""

    reads: dict[Path, None] = field(default_factory=dict)  # an ordered set
    writes: list[Path] = field(default_factory=list)  # variables, attributes and items that it assigns
    calls: list[tuple[Path, dict[int | str, Path]]] = field(default_factory=list)  # callee, arguments
    flows: list[Flow] = field(default_factory=list)
    stamps: list[Path] = field(default_factory=list)  # those of `writes` that get a clock's reading


def logic(code: types.CodeType) -> list[Any]:
    """All that decides what `code` does, but no line numbers, docstring or names of its own variables."""
    ops, handlers = _operations(code)
    numbers = {name: n for n, name in enumerate(dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars))}
    steps = [(op.name, numbers.get(op.value) if _is_variable(op) else op.value, op.target) for op in ops]
    flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_GENERATOR)
    keywords = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]  # callers may pass these by name
    return [steps, handlers, code.co_argcount, keywords, flags]


def _is_variable(op: _Op) -> bool:
    return op.name.endswith(("_FAST", "_DEREF", "_CLOSURE", "MAKE_CELL", "_AND_CLEAR"))


def _operations(code: types.CodeType) -> tuple[list[_Op], list[tuple[int, ...]]]:
    ops: list[_Op] = []
    offsets: list[int] = []
    bytecode = dis.Bytecode(code)
    for instruction in bytecode:
        name, opcode, arg, value = instruction.opname, instruction.opcode, instruction.arg, instruction.argval
        name = name.replace("_BORROW", "").replace("_FAST_CHECK", "_FAST")
        if name in _PADDING:
            continue
        effect = dis.stack_effect(opcode, arg, jump=False)
        if name.count("_FAST") == 2:  # two operations, fused because they share a line
            names = name[: name.index("_FAST") + 5], name[name.index("_FAST") + 6 :]
            ops += [_Op(one, variable, 1 if "LOAD" in one else -1) for one, variable in zip(names, value, strict=True)]
        elif opcode in _JUMPS:
            ops.append(_Op(name, None, effect, value, dis.stack_effect(opcode, arg, jump=True)))
        elif name == "CALL":  # Python 3.11 books most of its effect on PRECALL
            ops.append(_Op(name, value, -value - 1))
        elif name == "BINARY_OP" and instruction.argrepr == "[]":
            ops.append(_Op("BINARY_SUBSCR", None, effect))
        elif name == "KW_NAMES":
            ops.append(_Op(name, code.co_consts[arg or 0], effect))
        else:
            by_value = opcode in dis.hasconst or opcode in dis.hasname or _is_variable(_Op(name, None, 0))
            ops.append(_Op(name, value if by_value else arg, effect))
        offsets += [instruction.offset] * (len(ops) - len(offsets))
    index = functools.partial(bisect.bisect_left, offsets)
    entries = getattr(bytecode, "exception_entries", ())
    handlers = [(index(entry.start), index(entry.end), index(entry.target)) for entry in entries]
    ops = [op if op.target is None else op._replace(target=index(op.target)) for op in ops]
    return ops, [handler for handler in handlers if handler[0] < handler[1]]


@functools.lru_cache(1024)
def uses(code: types.CodeType) -> Uses:
    """The paths that `code` reads, assigns and calls. The result is shared: do not change it."""
    scan = _Scan(code)
    found = Uses(dict.fromkeys(load.path for load in scan.loads if not load.used_up), scan.writes, scan.calls)
    found.flows, found.stamps = scan.flows(), list(filter(None, map(scan.origin, scan.stamps)))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner, outside = uses(constant), functools.partial(_is_outside, constant)
            found.reads.update(dict.fromkeys(filter(outside, inner.reads)))
            found.writes += filter(outside, inner.writes)
            found.flows += [
                flow if flow.callee is None or outside(flow.callee) else Flow(flow.path)
                for flow in inner.flows
                if outside(flow.path)
            ]
            found.calls += [
                (callee, {key: path for key, path in arguments.items() if outside(path)})
                for callee, arguments in inner.calls
                if outside(callee)
            ]
    found.writes = [path for path in map(scan.origin, found.writes) if path]
    found.calls = [
        (origin, {key: source for key, path in arguments.items() if (source := scan.origin(path))})
        for callee, arguments in found.calls
        if (origin := scan.origin(callee))
    ]
    found.flows = [
        flow._replace(path=origin, callee=flow.callee and scan.origin(flow.callee))
        if (origin := scan.origin(flow.path))
        else Flow(flow.path)
        for flow in found.flows
    ]
    return found


def spelled(path: Path) -> str:
    """`path` as the code has it."""
    return str(path[0][1]) + "".join(f".{key}" if kind == "attr" else f"[{key!r}]" for kind, key in path[1:])


def _is_outside(code: types.CodeType, path: Path) -> bool:
    return path[0][0] == "global" or path[0][1] in code.co_freevars


@dataclass
class _Load:
    path: Path
    used_up: bool = False  # only a step on the way to a longer path
    returned: bool = False  # what is computed from it is stored where it was read, and nowhere else
    alias: str | None = None  # the local variable that it is assigned to
    callee: Path | None = None
    called: bool = False
    discarded: bool = False
    told_from_none: bool = False


class _Computed(NamedTuple):
    """The result of arithmetic or of `get`: the loads that it was made from, each with the place that it read."""

    sources: list[tuple[_Load, Path]]


class _Result(NamedTuple):
    """What a call returned or, if `writer`, one of its `WRITERS`."""

    callee: _Load
    writer: bool = False


class _Constant(NamedTuple):
    value: Any


class _Scan:
    """One walk through the operations, with paths on the stack in the place of values."""

    def __init__(self, code: types.CodeType) -> None:
        self.loads: list[_Load] = []
        self.writes: list[Path] = []
        self.calls: list[tuple[Path, dict[int | str, Path]]] = []
        self.stamps: list[Path] = []
        self._times: set[Path] = set()  # local variables that hold a clock's reading
        self._free = code.co_freevars
        self._assigned = Counter(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self._aliases: dict[str, Path] = {}
        self._keywords: tuple[str, ...] = ()
        self._stack: list[Any] = []
        floor = [None] * (code.co_stacksize + 4)  # an exception handler starts at a depth that we do not know
        arriving: dict[int, list[Any]] = {}
        reachable = False
        for index, op in enumerate(_operations(code)[0]):
            if not reachable:
                self._stack = arriving.get(index, [])
            elif index in arriving:  # two ways meet: keep what they agree on
                pairs = zip(reversed(self._stack), reversed(arriving[index]), strict=False)
                self._stack = [ours if ours is theirs else None for ours, theirs in pairs][::-1]
            self._stack[:0] = floor[len(self._stack) :]
            if op.target is not None:
                arriving[op.target] = (self._stack + floor)[: len(self._stack) + op.jump_effect]
            self._run(op)
            reachable = not op.name.startswith(_ENDS_BLOCK)

    def origin(self, path: Path) -> Path | None:
        """`path` without local aliases, or None if its variable stands for several things in turn."""
        for _ in range(len(self._aliases) + 1):
            scope, name = path[0]
            if scope == "local" and self._assigned[name] > 1:
                return None
            if scope == "global" or name not in self._aliases:
                return path
            path = self._aliases[name] + path[1:]
        return None

    def flows(self) -> list[Flow]:
        """What is read under another name counts where that name is used."""
        kept = [load for load in self.loads if not (load.used_up or load.returned)]
        kept = [load for load in kept if load.alias is None or self._assigned[load.alias] > 1]
        return [Flow(load.path, load.callee, load.called, load.discarded, load.told_from_none) for load in kept]

    def _run(self, op: _Op) -> None:
        stack, name = self._stack, op.name
        result: Any = None
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            result = self._load((("global", op.value),))
        elif name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            result = self._load((("local", op.value),))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            result = _Constant(op.value)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            result = self._extend(stack[-1], ("attr", op.value))
            if isinstance(stack[-1], _Result) and op.value in WRITERS:
                result = _Result(stack[-1].callee, writer=True)
            stack[-1] = None
        elif name == "BINARY_OP":
            result = _Computed(_sources(stack[-2]) + _sources(stack[-1]))
        elif name == "POP_TOP" and isinstance(stack[-1], _Result):
            stack[-1].callee.discarded = True
        elif name == "BINARY_SUBSCR":
            result = self._extend(stack[-2], _item(stack[-1]))
        elif name.endswith("_NONE") or name == "IS_OP":
            for load, _ in _sources(stack[-2 if name == "IS_OP" else -1]):
                load.told_from_none = True
        elif name == "COPY":
            if isinstance(stack[-op.value], _Computed | _Result):  # it now goes two ways
                stack[-op.value] = None
            copied = stack[-op.value]
            result = self._load(copied.path) if isinstance(copied, _Load) else copied
        elif name == "SWAP":
            stack[-1], stack[-op.value] = stack[-op.value], stack[-1]
            return
        elif name == "KW_NAMES":
            self._keywords = op.value
        elif name in ("CALL", "CALL_KW"):
            result = self._call(op)
        elif name.startswith(("STORE_", "DELETE_")):
            self._store(op)
        depth = max(len(stack) + op.effect, 1)
        stack[depth:] = []
        stack += [None] * (depth - len(stack))
        if not name.startswith(_PUSHES_NOTHING):
            stack[-1] = result
            if name.startswith("UNPACK_") and depth > op.effect:
                stack[-1 - op.effect] = None

    def _load(self, path: Path) -> _Load:
        self.loads.append(_Load(path))
        return self.loads[-1]

    def _extend(self, base: Any, step: Step) -> _Load | None:
        if not isinstance(base, _Load):
            return None
        base.used_up = True
        return self._load((*base.path, step))

    def _store(self, op: _Op) -> None:
        stack, what = self._stack, op.name.partition("_")[2]
        if what == "GLOBAL":
            self._write((("global", op.value),), stack[-1])
        elif what == "DEREF" and op.value in self._free:
            self._write((("local", op.value),), stack[-1])
        elif what in ("FAST", "DEREF"):
            self._assigned[op.value] += 1
            if self._is_time(stack[-1]):
                self._times.add((("local", op.value),))
            if op.name.startswith("STORE") and isinstance(stack[-1], _Load) and ANY not in stack[-1].path:
                self._aliases[op.value] = stack[-1].path
                stack[-1].alias = op.value
        elif what in ("ATTR", "SUBSCR", "SLICE"):
            depth = {"ATTR": 1, "SUBSCR": 2, "SLICE": 3}[what]
            owner = stack[-depth]
            step = ("attr", op.value) if what == "ATTR" else _item(stack[-1]) if what == "SUBSCR" else ANY
            if isinstance(owner, _Load):
                owner.used_up = True
                self._write((*owner.path, step), stack[-depth - 1] if op.name.startswith("STORE") else None)

    def _write(self, path: Path, value: Any) -> None:
        self.writes.append(path)
        if self._is_time(value):
            self.stamps.append(path)
        for load, source in _sources(value):
            load.returned = source == path

    def _is_time(self, value: Any) -> bool:
        if isinstance(value, _Result):
            return value.callee.path[-1][1] in _CLOCKS
        return isinstance(value, _Load) and value.path in self._times

    def _call(self, op: _Op) -> _Computed | _Result | None:
        slots = self._stack[op.effect - 1 :]
        keywords, self._keywords = self._keywords, ()
        if op.name == "CALL_KW":
            names = slots.pop()
            keywords = names.value if isinstance(names, _Constant) else ()
        callee = slots[1] if len(slots) > 1 and isinstance(slots[1], _Load) else slots[0]  # versions differ
        keys: list[int | str] = [*range(op.value - len(keywords)), *keywords]
        if not isinstance(callee, _Load):
            for slot in slots[:2]:
                if isinstance(slot, _Result) and slot.writer:
                    slot.callee.discarded = True
            return None
        given = {key: slot for key, slot in zip(keys, slots[2:], strict=False) if isinstance(slot, _Load)}
        given = {key: load for key, load in given.items() if ANY not in load.path}
        self.calls.append((callee.path, {key: load.path for key, load in given.items()}))
        callee.called = True
        for load in given.values():
            load.callee = callee.path
        if callee.path[-1] == ("attr", "get") and len(slots) > 2:
            return _Computed([(callee, (*callee.path[:-1], _item(slots[2])))])
        return _Result(callee)


def _sources(value: Any) -> list[tuple[_Load, Path]]:
    if isinstance(value, _Load):
        return [(value, value.path)]
    return value.sources if isinstance(value, _Computed) else []


def _item(key: Any) -> Step:
    return ("item", key.value) if isinstance(key, _Constant) and type(key.value) in (str, int, bytes) else ANY
