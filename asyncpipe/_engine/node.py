"""Nodes: the descriptions that a dataset is made of. They never change, and open into stages."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from asyncpipe._checkpoint.marks import Mark
    from asyncpipe._elements.structure import Rows
    from asyncpipe._engine.context import Context
    from asyncpipe._engine.stage import Stage

Cardinality = int | float | None  # a count, math.inf, or unknown


@dataclass(eq=False, repr=False)
class Node:
    kind: ClassVar[str]
    excluded_from_state: ClassVar[bool] = False  # may come and go between a save and a restore
    hidden: ClassVar[bool] = False  # a part of another operator, left out of statistics
    has_no_stage: ClassVar[bool] = False

    name: str = field(kw_only=True)
    serial: int = field(default_factory=itertools.count().__next__, kw_only=True)  # the order the user wrote

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()

    @property
    def transparent(self) -> bool:
        """Whether its elements have their input's positions, and its mark is its input's."""
        return False

    @property
    def random_access(self) -> bool:
        """Whether its stage has `size()`, and its `gather` takes positions in any order."""
        return False

    @property
    def random(self) -> bool:
        return False

    def open(self, context: Context, mark: Mark | None) -> Stage:
        """Build the stage, at the start or at `mark`. No I/O, no tasks and no loop yet."""
        raise NotImplementedError

    def cardinality(self) -> Cardinality:
        return None

    def endless(self) -> bool:
        """Whether it never ends once it has given an element. This is known more often than the cardinality."""
        return self.cardinality() == math.inf

    def rows(self) -> int | None:
        """How many rows every element has, if known."""
        return None

    def sliced(self) -> Rows | None:
        """The columns in memory whose rows it gives, if no stage on the way looks at them."""
        return None

    def arguments(self) -> dict[str, Any]:
        """The arguments that move data, as plain values. A state fits only a pipeline where they are equal."""
        return {}

    def fingerprint_inputs(self) -> dict[str, Any]:
        """What else decides the elements, for a cache's identity: functions and in-memory contents."""
        return {"fn": self.fn} if hasattr(self, "fn") else {}

    def nondeterminism_reason(self) -> str | None:
        """Why two processes could see its elements at different positions, if they could."""
        return None

    def walk(self) -> Iterator[Node]:
        """The whole tree, from the sources to this node."""
        order, stack = [], [self]
        while stack:
            order.append(node := stack.pop())
            stack.extend(node.inputs)
        return reversed(order)


@dataclass(eq=False, repr=False)
class Unary(Node):
    selects: ClassVar[bool] = False  # it gives elements of its input, unchanged
    ignores_values: ClassVar[bool] = False  # it also never looks at them

    input: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.input,)

    def endless(self) -> bool:
        return self.input.endless()

    def rows(self) -> int | None:
        return self.input.rows() if self.selects else None

    def sliced(self) -> Rows | None:
        return self.input.sliced() if self.ignores_values else None


@dataclass(eq=False, repr=False)
class OneToOne(Unary):
    """Makes each element from the one input at its position, whatever the others are."""

    beneath: int = field(default=0, kw_only=True)  # how many selections were moved beneath it

    @property
    def transparent(self) -> bool:
        return True

    def cardinality(self) -> Cardinality:
        return self.input.cardinality()


def beneath_one_to_one(node: Node) -> Node:
    """What a chain of one-to-one nodes rests on."""
    while isinstance(node, OneToOne):
        node = node.input
    return node


def select(node: Node, selection: Callable[[Node], Node]) -> Node:
    """Apply a shard or a permutation beneath the one-to-one nodes, so that they compute only what is selected."""
    if isinstance(node, OneToOne):
        return replace(node, input=select(node.input, selection), beneath=node.beneath + 1)
    return selection(node)


def describe_chain(root: Node) -> str:
    """The stages' names, chained as the user wrote them."""
    chain = [root]
    while len(chain[-1].inputs) == 1:
        chain.append(chain[-1].inputs[0])
    source = chain.pop()
    first = f"{source.name}({', '.join(map(describe_chain, source.inputs))})" if source.inputs else source.name
    return ".".join([first, *(node.name for node in sorted(chain, key=lambda node: node.serial) if not node.hidden)])


class DatasetBase:
    """The base of `Dataset`, by which operators know one that a user function returns."""

    __slots__ = ("__weakref__", "_node")

    def __init__(self, node: Node) -> None:
        self._node = node
