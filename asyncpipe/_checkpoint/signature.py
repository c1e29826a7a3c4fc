"""Signatures: what a state records of its pipeline, so that it is never applied to one that gives other positions.

A signature lists `[kind, arguments]` for each stage that can move data, with every stage after its inputs.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, Protocol, Self, TypeVar

from asyncpipe._checkpoint.marks import Deferred, Mark, SaveOptions, state_mismatch
from asyncpipe._checkpoint.schemas import SchemaError, StateOwner, check_mark
from asyncpipe.errors import CheckpointError

Signature = list[list[Any]]


class Signable(StateOwner, Protocol):
    """What a signature needs of a node. `Node` documents these members, which any thread may use."""

    @property
    def name(self) -> str: ...

    @property
    def excluded_from_state(self) -> bool: ...

    @property
    def state_version(self) -> int: ...

    def arguments(self) -> dict[str, Any]: ...

    def walk(self) -> Iterator[Self]: ...


N = TypeVar("N", bound=Signable)


def signed_nodes(root: N) -> list[N]:
    """The nodes that have an entry in the signature, in its order."""
    return [node for node in root.walk() if not node.excluded_from_state]


def signature(root: Signable) -> Signature:
    return [[node.kind, node.arguments()] for node in signed_nodes(root)]


def check_signature(saved: Signature, root: Signable) -> None:
    """Raise a `CheckpointError` that names the first difference between a state's pipeline and `root`."""
    for entry, node in zip_longest(saved, signed_nodes(root)):
        if node is None:
            raise state_mismatch(root.name, f"it was saved with a further {entry[0]} stage")
        if entry is None:
            raise state_mismatch(node.name, "it was saved without this stage")
        kind, before = entry
        if kind != node.kind:
            raise state_mismatch(node.name, f"it was saved with {kind} in this stage's place")
        now = node.arguments()
        differences = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in {**before, **now}
            if before.get(key) != now.get(key)
        ]
        if differences:
            raise state_mismatch(node.name, ", ".join(differences))


def check_state(saved: Signature, mark: Any, root: Signable) -> None:
    """Raise a `CheckpointError` unless stages of `root` can be built from `mark`, which was saved with `saved`."""
    check_signature(saved, root)
    try:
        check_mark(root, mark)
    except SchemaError as error:
        raise damaged_state(error) from error


def damaged_state(cause: Exception) -> CheckpointError:
    return CheckpointError(f"the state is damaged: its contents are not what save() writes ({cause!r:.200})")


class SignedMark(Deferred):
    """A dataset's mark, which is saved together with the dataset's signature. It is immutable.

    An inner dataset needs one of its own, because it is known only once its function has run again.
    """

    __slots__ = ("mark", "node")

    def __init__(self, node: Signable, mark: Mark | None) -> None:
        self.node = node
        self.mark = mark

    def freeze(self, saving: SaveOptions) -> tuple[Signature, Mark | None]:
        nodes = signed_nodes(self.node)
        saving.versions.update(node.state_version for node in nodes)
        return [[node.kind, node.arguments()] for node in nodes], self.mark
