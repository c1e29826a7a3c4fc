"""A function's bytecode without its layout, so that reformatting the source changes no digest.

Fingerprints work from bytecode because a function typed at a prompt or made by `exec` has no source.
"""

import bisect
import dis
import inspect
import sys
import types
from typing import Any, NamedTuple

# These come and go with the layout of the source, or with the size of the code.
_IGNORED = {"NOP", "EXTENDED_ARG", "RESUME", "NOT_TAKEN", "PRECALL"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_VARIABLE_SUFFIXES = ("_FAST", "_DEREF", "_CLOSURE", "MAKE_CELL", "_AND_CLEAR")
# A class's body stores its line number from Python 3.13 on. On 3.13 itself, stored digests include that number.
_DROPS_CLASS_LINE = sys.version_info >= (3, 14)
_MEANINGFUL_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE | inspect.CO_GENERATOR


class Instruction(NamedTuple):
    """One immutable step of normalized bytecode."""

    name: str
    argument: Any  # A constant or a name itself, not its index in one of the code's tables.
    stack_effect: int  # The change in the stack's depth if it does not jump.
    jump_target: int | None = None  # An index in the list of instructions.
    jump_stack_effect: int = 0


def normalized_code(code: types.CodeType) -> list[Any]:
    """All that decides what `code` does, but no line numbers, docstring or names of its own variables.

    The result is hashed, so its types and order are part of the cache's stored format.
    """
    instructions, handlers = disassemble(code)
    variables = dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)
    numbers = {name: number for number, name in enumerate(variables)}
    steps: list[tuple[str, Any, int | None]] = []
    for name, argument, _, jump_target, _ in instructions:
        if name.endswith(_VARIABLE_SUFFIXES):
            argument = numbers.get(argument)
        if _DROPS_CLASS_LINE and (name, argument) == ("STORE_NAME", "__firstlineno__"):
            steps[-1] = ("LOAD_CONST", None, None)
        steps.append((name, argument, jump_target))
    # Callers may pass parameters by name, so those names matter. The first parameter takes the element by position.
    keywords = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return [steps, handlers, code.co_argcount, keywords, code.co_flags & _MEANINGFUL_FLAGS]


def disassemble(code: types.CodeType) -> tuple[list[Instruction], list[tuple[int, int, int]]]:
    """The normalized instructions, and the start, end and target of each exception handler as indices of them."""
    instructions: list[Instruction] = []
    offsets: list[int] = []
    bytecode = dis.Bytecode(code)
    for raw in bytecode:
        for instruction in _normalize(raw, code):
            instructions.append(instruction)
            offsets.append(raw.offset)

    def index_at(offset: int) -> int:
        return bisect.bisect_left(offsets, offset)

    for index, instruction in enumerate(instructions):
        if instruction.jump_target is not None:
            instructions[index] = instruction._replace(jump_target=index_at(instruction.jump_target))
    handlers = []
    for entry in getattr(bytecode, "exception_entries", ()):
        start = index_at(entry.start)
        end = index_at(entry.end)
        if start < end:  # Otherwise the handler covers only ignored instructions.
            handlers.append((start, end, index_at(entry.target)))
    return instructions, handlers


def _normalize(raw: dis.Instruction, code: types.CodeType) -> list[Instruction]:
    """The zero, one or two instructions that `raw` amounts to. A jump's target is still a byte offset."""
    name = raw.opname.replace("_BORROW", "").replace("_FAST_CHECK", "_FAST")  # These variants are optimizations.
    if name in _IGNORED:
        return []
    if name.count("_FAST") == 2:
        # Python 3.13 fuses two instructions that share a line into one, such as STORE_FAST_LOAD_FAST.
        first, _, second = name.partition("_FAST_")
        pairs = zip((f"{first}_FAST", second), raw.argval, strict=True)
        return [Instruction(half, variable, 1 if "LOAD" in half else -1) for half, variable in pairs]
    effect = dis.stack_effect(raw.opcode, raw.arg, jump=False)
    if raw.opcode in _JUMPS:
        return [Instruction(name, None, effect, raw.argval, dis.stack_effect(raw.opcode, raw.arg, jump=True))]
    if name == "CALL":  # Python 3.11 counts most of a call's stack effect on PRECALL, which is ignored.
        return [Instruction(name, raw.argval, -raw.argval - 1)]
    if name == "BINARY_OP" and raw.argrepr == "[]":  # This is how Python 3.14 spells a subscript.
        return [Instruction("BINARY_SUBSCR", None, effect)]
    if name == "KW_NAMES":  # `dis` does not look this constant up in Python 3.11.
        return [Instruction(name, code.co_consts[raw.arg or 0], effect)]
    if raw.opcode in dis.hasconst or raw.opcode in dis.hasname or name.endswith(_VARIABLE_SUFFIXES):
        return [Instruction(name, raw.argval, effect)]
    return [Instruction(name, raw.arg, effect)]
