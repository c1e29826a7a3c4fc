"""What a state records of its pipeline, so that it is never applied to one that gives other positions."""

from itertools import zip_longest
from typing import Any

from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions, changed
from asyncpipe._engine.node import Node


def signed_nodes(root: Node) -> list[Node]:
    return [node for node in root.walk() if not node.excluded_from_state]


def signature(root: Node) -> list[list[Any]]:
    return [[node.kind, node.arguments()] for node in signed_nodes(root)]


def check_signature(saved: list[list[Any]], root: Node) -> None:
    for entry, node in zip_longest(saved, signed_nodes(root)):
        if node is None:
            raise changed(root.name, f"it was saved with a further {entry[0]} stage")
        if entry is None:
            raise changed(node.name, "it was saved without this stage")
        kind, arguments = entry
        if kind != node.kind:
            raise changed(node.name, f"it was saved with {kind} in this stage's place")
        now = node.arguments()
        differences = [
            f"{key} was {arguments.get(key)!r} and is now {now.get(key)!r}"
            for key in {**arguments, **now}
            if arguments.get(key) != now.get(key)
        ]
        if differences:
            raise changed(node.name, ", ".join(differences))


class SignedMark(Deferred):
    """The mark of an inner dataset, which is known only once its function has run again."""

    __slots__ = ("mark", "node")

    def __init__(self, node: Node, mark: Mark) -> None:
        self.node = node
        self.mark = mark

    def freeze(self, saving: SaveOptions) -> tuple[list[list[Any]], Mark]:
        return signature(self.node), self.mark
