"""`random_map`: a hidden stage pairs each element with its key, and an ordinary map does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._engine.context import Context
from asyncpipe._engine.node import Node, OneToOne, beneath_one_to_one, seeding_after, shard_salt
from asyncpipe._engine.port import PairWithPosition
from asyncpipe._engine.randomness import Seeding
from asyncpipe._engine.stage import Stage
from asyncpipe._ops.shard import Shard
from asyncpipe._util.tasks import is_async


@dataclass(eq=False, repr=False)
class Keyed(OneToOne):
    """The immutable node that gives (element, key) pairs. A key depends only on the seeding and the position.

    The map that follows makes a generator from the key, so neither parallelism nor a retry changes a random value.
    """

    kind = "random_map"
    hidden = True

    seeding: Seeding
    shards: int  # How many lie upstream of it with only one-to-one nodes between.

    @classmethod
    def over(cls, input: Node, seed: int | None, name: str) -> "Keyed":
        # Straight after a shard, an element is keyed by its position before that shard. This sets the ranks apart as
        # well as a salt does, and it gives an element the same values on any number of ranks.
        shards = 0
        base = beneath_one_to_one(input)
        while isinstance(base, Shard):
            shards += 1
            base = beneath_one_to_one(base.input)
        if base.opens_datasets and base.shard_id():  # `from_partitions` knows positions in the whole job too.
            return cls(input, replace(seeding_after(input, seed=seed), salt=()), shards + 1, name=name)
        seeding = replace(seeding_after(input, seed=seed), salt=shard_salt(base))
        return cls(input, seeding, shards, name=name)

    def open(self, context: Context, mark: Mark | None) -> Stage:
        return _KeyedStage(self, context, mark)

    def randomness(self) -> Seeding:
        return self.seeding

    def arguments(self) -> dict[str, Any]:
        return self.seeding.arguments()

    def nondeterminism_reason(self) -> str | None:
        return self.seeding.nondeterminism_reason()


class _KeyedStage(PairWithPosition):
    """Makes each element's key from its position and the stage's own 64-bit key. It runs on the loop."""

    def __init__(self, node: Keyed, context: Context, mark: Mark | None) -> None:
        super().__init__(node, context, mark, node.shards)
        self._key = context.random_key(node.seeding)

    def pair(self, positions: Sequence[int], run: list[Any]) -> list[Any]:
        return [(element, position << 64 | self._key) for position, element in zip(positions, run, strict=True)]


def with_generator(fn: Callable[[Any, Any], Any]) -> Callable[[tuple[Any, int]], Any]:
    """The function of a pair that calls `fn(element, generator)`.

    It is a closure and not a class, so that it is sent by value and a worker process need not import asyncpipe.
    The names here are part of a file cache's identity.
    """

    def call(pair: tuple[Any, int]) -> Any:
        from numpy.random import PCG64, Generator

        return fn(pair[0], Generator(PCG64(pair[1])))

    async def call_async(pair: tuple[Any, int]) -> Any:
        return await call(pair)

    return call_async if is_async(fn) else call
