"""Which outside values a function reads, assigns and calls, found from its bytecode alone.

The code is interpreted once, from top to bottom, with symbols on the stack in place of values. An instruction that is
not known here only makes the answer coarser: a whole variable counts as read, and nothing counts as changed.
"""

import enum
import functools
import types
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncpipe._fingerprint.instructions import Instruction, disassemble

# The methods of a container that change it, and return nothing of what it holds.
WRITE_ONLY_METHODS = frozenset(
    {
        *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "subtract"),
        *("remove", "discard", "clear", "move_to_end", "__setitem__", "__delitem__"),
    }
)
_CLOCK_FUNCTIONS = {"time", "monotonic", "perf_counter"}

# These two hold prefixes of the names of instructions.
_PUSHES_NOTHING = ("POP_", "STORE_", "DELETE_", "JUMP", "KW_NAMES", "MAKE_CELL", "COPY_FREE_VARS")
_NEVER_FALLS_THROUGH = ("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_MAX_OPERANDS = 4  # STORE_SLICE reaches deepest into the stack.


class StepKind(enum.StrEnum):
    """How a step of a path gets its value. "attr" and "item" are hashed, so they are part of the stored format."""

    GLOBAL = "global"
    LOCAL = "local"  # Parameters and closed-over variables count as local too.
    ATTRIBUTE = "attr"
    ITEM = "item"  # The key is a constant.
    ANY_ITEM = "any"  # The key is computed.


class Step(NamedTuple):
    """One immutable step of a path: a variable, an attribute or an item, with its name or key."""

    kind: StepKind
    key: Any


# A variable, then the steps into its value. `config.sizes[0]` is a GLOBAL, an ATTRIBUTE and an ITEM.
Path = tuple[Step, ...]
ANY_ITEM = Step(StepKind.ANY_ITEM, None)


class Call(NamedTuple):
    """An immutable record of one call in the code."""

    callee: Path
    arguments: dict[int | str, Path]  # By position or keyword. Those that are not plain paths are left out.


class Dependency(NamedTuple):
    """An immutable record of a read whose value may reach the function's result.

    The read in `count += 1` is not a dependency, because the value only goes back where it came from.
    """

    path: Path
    passed_to: Path | None = None  # The function that gets the value as an argument, if that is its only use.
    called: bool = False
    result_unused: bool = False  # It is called, and the result is dropped or only written to.
    compared_to_none: bool = False  # As in `if seed is None`.


class Accesses(NamedTuple):
    """What a function, with the functions nested in it, does to outside values. It is cached: do not change it."""

    reads: list[Path]  # Each appears once, in the order of the code.
    writes: list[Path]  # The variables, attributes and items that it assigns or deletes.
    clock_writes: list[Path]  # Those of its own writes that store the time, as `last = time.time()` does.
    calls: list[Call]
    dependencies: list[Dependency]


@functools.lru_cache(1024)
def accesses_of(code: types.CodeType) -> Accesses:
    """The paths that `code` reads, assigns and calls.

    >>> def count(word):
    ...     totals.words += 1
    ...     return table["ids"][word]
    >>> accesses = accesses_of(count.__code__)
    >>> [format_path(path) for path in accesses.writes]
    ['totals.words']
    >>> [format_path(dependency.path) for dependency in accesses.dependencies]
    ['word', "table['ids'][None]"]
    """
    interpreter = _Interpreter(code)
    own = interpreter.run()
    nested = [_outside_accesses(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    parts = [own, *nested]
    # A nested function may use this function's aliases, so those are expanded only after the merge.
    expand = interpreter.expand_aliases
    return Accesses(
        reads=list(dict.fromkeys(path for part in parts for path in part.reads)),
        writes=list(filter(None, (expand(path) for part in parts for path in part.writes))),
        clock_writes=list(filter(None, map(expand, own.clock_writes))),
        calls=list(filter(None, (interpreter.expand_call(call) for part in parts for call in part.calls))),
        dependencies=[interpreter.expand_dependency(each) for part in parts for each in part.dependencies],
    )


def format_path(path: Path) -> str:
    """`path` as source code, for a message."""
    steps = [f".{key}" if kind is StepKind.ATTRIBUTE else f"[{key!r}]" for kind, key in path[1:]]
    return str(path[0].key) + "".join(steps)


def _outside_accesses(code: types.CodeType) -> Accesses:
    """The accesses of a nested function that concern the function around it: not those to its own variables."""

    def is_outside(path: Path) -> bool:
        return path[0].kind is StepKind.GLOBAL or path[0].key in code.co_freevars

    accesses = accesses_of(code)
    calls = []
    for callee, arguments in accesses.calls:
        if is_outside(callee):
            calls.append(Call(callee, {key: path for key, path in arguments.items() if is_outside(path)}))
    dependencies = []
    for dependency in accesses.dependencies:
        if not is_outside(dependency.path):
            continue
        if dependency.passed_to is not None and not is_outside(dependency.passed_to):
            dependency = Dependency(dependency.path)
        dependencies.append(dependency)
    return Accesses(
        reads=list(filter(is_outside, accesses.reads)),
        writes=list(filter(is_outside, accesses.writes)),
        clock_writes=[],
        calls=calls,
        dependencies=dependencies,
    )


@dataclass(eq=False)
class _Load:
    """The symbol for the value at a path. The interpreter that owns it fills in how the value is then used."""

    path: Path
    extended: bool = False  # It was only a step toward a longer path.
    stored_back: bool = False  # What is computed from it is stored where it was read, and nowhere else.
    alias: str | None = None  # The local variable that it is assigned to.
    # The rest are as in `Dependency`.
    passed_to: Path | None = None
    called: bool = False
    result_unused: bool = False
    compared_to_none: bool = False


class _Operand(NamedTuple):
    """An immutable pair of a load and the path that it read. For `counts.get("a")`, that path is `counts["a"]`."""

    load: _Load
    path: Path


class _Computed(NamedTuple):
    """The immutable symbol for the result of arithmetic or of a `get`."""

    operands: list[_Operand]


class _CallResult(NamedTuple):
    """The immutable symbol for what a call returned."""

    callee: _Load


class _WriteMethod(NamedTuple):
    """The immutable symbol for a write-only method of a call's result, as in `groups.setdefault(key, []).append`."""

    callee: _Load


class _Constant(NamedTuple):
    """The immutable symbol for a literal."""

    value: Any


# None is a value of which nothing is known.
_Symbol = _Load | _Computed | _CallResult | _WriteMethod | _Constant | None


class _Interpreter:
    """One run through a code object with symbols for values. It is used once, by the thread that made it.

    Each instruction is visited once, so loops are not repeated. Where two branches meet, the stack keeps only the
    symbols on which both agree.
    """

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._stack: list[_Symbol] = []
        self._loads: list[_Load] = []
        self._writes: list[Path] = []
        self._clock_writes: list[Path] = []
        self._calls: list[Call] = []
        self._clock_variables: set[Path] = set()  # The local variables that hold a time.
        # How often each local variable is assigned. A parameter is assigned once by the caller.
        self._assignments = Counter(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        self._aliases: dict[str, Path] = {}  # After `sizes = config.sizes`, "sizes" maps to that path.
        self._keyword_names: tuple[str, ...] = ()  # Those of the next call.

    def run(self) -> Accesses:
        """The code's own accesses, without those of nested functions and with aliases not yet expanded."""
        # An exception handler starts at a depth that is not known here, so the stack is kept padded from below.
        padding: list[_Symbol] = [None] * (self._code.co_stacksize + _MAX_OPERANDS)
        stack_at_target: dict[int, list[_Symbol]] = {}
        falls_through = False
        instructions, _ = disassemble(self._code)
        for index, instruction in enumerate(instructions):
            if not falls_through:
                self._stack = stack_at_target.get(index, [])
            elif index in stack_at_target:
                self._stack = _merge_stacks(self._stack, stack_at_target[index])
            self._stack[:0] = padding[len(self._stack) :]
            if instruction.jump_target is not None:
                depth = len(self._stack) + instruction.jump_stack_effect
                stack_at_target[instruction.jump_target] = (self._stack + padding)[:depth]
            self._execute(instruction)
            falls_through = not instruction.name.startswith(_NEVER_FALLS_THROUGH)
        reads = [load.path for load in self._loads if not load.extended]
        return Accesses(reads, self._writes, self._clock_writes, self._calls, self._dependencies())

    def expand_aliases(self, path: Path) -> Path | None:
        """`path` without local aliases, or None if its variable is assigned more than once and so is ambiguous."""
        for _ in range(len(self._aliases) + 1):  # The bound ends a cycle of aliases.
            kind, name = path[0]
            if kind is StepKind.LOCAL and self._assignments[name] > 1:
                return None
            if kind is StepKind.GLOBAL or name not in self._aliases:
                return path
            path = self._aliases[name] + path[1:]
        return None

    def expand_call(self, call: Call) -> Call | None:
        """`call` without aliases or ambiguous arguments, or None if the callee is ambiguous."""
        callee = self.expand_aliases(call.callee)
        if callee is None:
            return None
        arguments = {key: self.expand_aliases(path) for key, path in call.arguments.items()}
        return Call(callee, {key: path for key, path in arguments.items() if path is not None})

    def expand_dependency(self, dependency: Dependency) -> Dependency:
        """`dependency` without aliases. An ambiguous one stays, but nothing is assumed about how it is used."""
        path = self.expand_aliases(dependency.path)
        if path is None:
            return Dependency(dependency.path)
        passed_to = None if dependency.passed_to is None else self.expand_aliases(dependency.passed_to)
        return dependency._replace(path=path, passed_to=passed_to)

    def _dependencies(self) -> list[Dependency]:
        found = []
        for load in self._loads:
            if load.extended or load.stored_back:
                continue
            if load.alias is not None and self._assignments[load.alias] <= 1:
                continue  # The value counts wherever the alias is used.
            found.append(Dependency(load.path, load.passed_to, load.called, load.result_unused, load.compared_to_none))
        return found

    def _execute(self, instruction: Instruction) -> None:
        stack = self._stack
        if instruction.name == "SWAP":
            other = -instruction.argument
            stack[-1], stack[other] = stack[other], stack[-1]
            return
        result = self._evaluate(instruction)
        depth = max(len(stack) + instruction.stack_effect, 1)
        del stack[depth:]
        stack += [None] * (depth - len(stack))
        if instruction.name.startswith(_PUSHES_NOTHING):
            return
        stack[-1] = result
        if instruction.name.startswith("UNPACK_") and depth > instruction.stack_effect:
            stack[-1 - instruction.stack_effect] = None  # One of the items has replaced the sequence.

    def _evaluate(self, instruction: Instruction) -> _Symbol:
        """Record what the instruction does with its operands, and return the symbol that it leaves on top."""
        stack = self._stack
        name = instruction.name
        argument = instruction.argument
        if name in ("LOAD_GLOBAL", "LOAD_NAME"):
            return self._load(_global(argument))
        if name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
            return self._load(_local(argument))
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return _Constant(argument)
        if name in ("LOAD_ATTR", "LOAD_METHOD"):
            return self._load_attribute(argument)
        if name == "BINARY_SUBSCR":
            return self._extend(stack[-2], _item_step(stack[-1]))
        if name == "BINARY_OP":
            return _Computed(_operands(stack[-2]) + _operands(stack[-1]))
        if name == "COPY":
            return self._copy(-argument)
        if name in ("CALL", "CALL_KW"):
            return self._call(instruction)

        if name == "POP_TOP":
            if isinstance(stack[-1], _CallResult | _WriteMethod):
                stack[-1].callee.result_unused = True
        elif name.endswith("_NONE") or name == "IS_OP":
            tested = stack[-2] if name == "IS_OP" else stack[-1]
            for operand in _operands(tested):
                operand.load.compared_to_none = True
        elif name == "KW_NAMES":
            self._keyword_names = argument
        elif name.startswith(("STORE_", "DELETE_")):
            self._store(instruction)
        return None

    def _load(self, path: Path) -> _Load:
        load = _Load(path)
        self._loads.append(load)
        return load

    def _extend(self, owner: _Symbol, step: Step) -> _Load | None:
        if not isinstance(owner, _Load):
            return None
        owner.extended = True
        return self._load((*owner.path, step))

    def _load_attribute(self, name: str) -> _Symbol:
        owner = self._stack[-1]
        self._stack[-1] = None  # Loading a method leaves two entries, and the lower one must not look like a callee.
        if isinstance(owner, _CallResult | _WriteMethod) and name in WRITE_ONLY_METHODS:
            return _WriteMethod(owner.callee)
        return self._extend(owner, Step(StepKind.ATTRIBUTE, name))

    def _copy(self, index: int) -> _Symbol:
        original = self._stack[index]
        if isinstance(original, _Load):
            return self._load(original.path)  # The copy has uses of its own.
        if isinstance(original, _Constant):
            return original
        # A result that is used twice is neither dropped nor only stored back, so forget where it came from.
        self._stack[index] = None
        return None

    def _store(self, instruction: Instruction) -> None:
        """Record a STORE_ or a DELETE_ instruction."""
        stack = self._stack
        action, _, target = instruction.name.partition("_")
        name = instruction.argument
        if target == "GLOBAL":
            self._write(_global(name), stack[-1])
        elif target == "DEREF" and name in self._code.co_freevars:
            self._write(_local(name), stack[-1])
        elif target in ("FAST", "DEREF"):
            self._assign_local(action, name, stack[-1])
        elif target == "ATTR":
            self._store_into(action, -1, Step(StepKind.ATTRIBUTE, name))
        elif target == "SUBSCR":
            self._store_into(action, -2, _item_step(stack[-1]))
        elif target == "SLICE":
            self._store_into(action, -3, ANY_ITEM)

    def _assign_local(self, action: str, name: str, value: _Symbol) -> None:
        self._assignments[name] += 1
        if self._is_clock_reading(value):
            self._clock_variables.add(_local(name))
        if action == "STORE" and isinstance(value, _Load) and ANY_ITEM not in value.path:
            self._aliases[name] = value.path
            value.alias = name

    def _store_into(self, action: str, owner_index: int, step: Step) -> None:
        """Record a change to an attribute or an item. On the stack, the value to store lies just below its owner."""
        owner = self._stack[owner_index]
        if isinstance(owner, _Load):
            owner.extended = True
            value = self._stack[owner_index - 1] if action == "STORE" else None
            self._write((*owner.path, step), value)

    def _write(self, path: Path, value: _Symbol) -> None:
        self._writes.append(path)
        if self._is_clock_reading(value):
            self._clock_writes.append(path)
        for operand in _operands(value):
            operand.load.stored_back = operand.path == path

    def _is_clock_reading(self, value: _Symbol) -> bool:
        if isinstance(value, _CallResult | _WriteMethod):
            return value.callee.path[-1].key in _CLOCK_FUNCTIONS
        return isinstance(value, _Load) and value.path in self._clock_variables

    def _call(self, instruction: Instruction) -> _Symbol:
        entries = self._stack[instruction.stack_effect - 1 :]
        keywords = self._keyword_names
        self._keyword_names = ()
        if instruction.name == "CALL_KW":
            names = entries.pop()
            keywords = names.value if isinstance(names, _Constant) else ()
        # Two entries lie below the arguments. Which of them is the callee depends on the version of Python.
        below = entries[:2]
        arguments = entries[2:]
        callee = below[-1] if isinstance(below[-1], _Load) else below[0]
        if not isinstance(callee, _Load):
            for entry in below:
                if isinstance(entry, _WriteMethod):
                    entry.callee.result_unused = True
            return None

        callee.called = True
        keys: list[int | str] = [*range(instruction.argument - len(keywords)), *keywords]
        paths = {}
        for key, argument in zip(keys, arguments, strict=False):
            if isinstance(argument, _Load) and ANY_ITEM not in argument.path:
                argument.passed_to = callee.path
                paths[key] = argument.path
        self._calls.append(Call(callee.path, paths))
        if callee.path[-1] == Step(StepKind.ATTRIBUTE, "get") and arguments:
            # This reads an item, so that `counts["a"] = counts.get("a", 0) + 1` is seen to store it back.
            return _Computed([_Operand(callee, (*callee.path[:-1], _item_step(arguments[0])))])
        return _CallResult(callee)


def _merge_stacks(one: list[_Symbol], other: list[_Symbol]) -> list[_Symbol]:
    """The symbols on which two stacks agree, aligned at their tops."""
    pairs = zip(reversed(one), reversed(other), strict=False)
    return [first if first is second else None for first, second in pairs][::-1]


def _operands(value: _Symbol) -> list[_Operand]:
    if isinstance(value, _Load):
        return [_Operand(value, value.path)]
    return value.operands if isinstance(value, _Computed) else []


def _global(name: str) -> Path:
    return (Step(StepKind.GLOBAL, name),)


def _local(name: str) -> Path:
    return (Step(StepKind.LOCAL, name),)


def _item_step(key: _Symbol) -> Step:
    if isinstance(key, _Constant) and type(key.value) in (str, int, bytes):
        return Step(StepKind.ITEM, key.value)
    return ANY_ITEM
