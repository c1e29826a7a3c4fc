"""From a random stage's seed to its key."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.node import Node
from asyncpipe._engine.randomness import derive

if TYPE_CHECKING:
    from asyncpipe._engine.context import Context


def fresh_seed() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


def shard_salt(root: Node) -> tuple[int, ...]:
    """Sets the ranks of a job apart: the numbers and indexes of the shards in `root`."""
    shards = [node.arguments() for node in root.walk() if node.kind == "shard"]
    return tuple(shard[key] for shard in shards if shard["num_shards"] > 1 for key in ("num_shards", "index"))


@dataclass(frozen=True, eq=False)
class Seeding:
    """Keep it in a random node's `seeding` field."""

    seed: int | None
    ordinal: int  # among the random stages of its own input, so that other stages and branches do not matter
    salt: tuple[int, ...]
    each_epoch: bool
    drawn: int | None  # stands in for a missing seed that must hold over passes; a state keeps it

    @classmethod
    def after(cls, *inputs: Node, seed: int | None, each_epoch: bool = True) -> Seeding:
        ordinal = sum(node.random for root in inputs for node in root.walk())
        salt = tuple(part for root in inputs for part in shard_salt(root))
        return cls(seed, ordinal, salt, each_epoch, fresh_seed() if seed is None and not each_epoch else None)

    def key(self, context: Context) -> int:
        session, scope = context.session, context.scope
        seed = session.drawn.get(self, context.pass_seed) if self.seed is None else self.seed
        return derive(seed, scope.epoch if self.each_epoch else 0, self.ordinal, scope.path, *self.salt)

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def nondeterminism_reason(self) -> str | None:
        return "it has no seed; give it one" if self.seed is None else None


def drawn_seedings(root: Node) -> list[Seeding]:
    seedings = [getattr(node, "seeding", None) for node in root.walk()]
    return [seeding for seeding in seedings if seeding is not None and seeding.drawn is not None]
