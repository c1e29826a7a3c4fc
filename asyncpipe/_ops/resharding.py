"""Resuming one rank's state as any rank of a job of any size."""

from typing import Any

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import check_mark, count
from asyncpipe._checkpoint.signature import signed_nodes
from asyncpipe._engine.node import Node, beneath_one_to_one
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.shard import Shard


def resharded(root: Node, saved: list[list[Any]], mark: Mark) -> Mark:
    """The mark for `root`'s shard and batch size, if only one-to-one stages and one batch follow the shard.

    Those arguments are then overwritten in the signature `saved`. All ranks had taken the same number of steps, so
    together they had used the shard's input up to one position, and the new ranks share it out from there.
    """
    last = beneath_one_to_one(root)
    batch = last if isinstance(last, Batch) else None
    shard = beneath_one_to_one(batch.input) if batch else last
    nodes = signed_nodes(root)
    if not isinstance(shard, Shard) or [kind for kind, _ in saved] != [node.kind for node in nodes]:
        return mark
    # The last match: one dataset may stand in a pipeline twice.
    arguments = {node: entry[1] for node, entry in zip(nodes, saved, strict=True)}
    old_shards, old_size = arguments[shard]["num_shards"], arguments[batch]["batch_size"] if batch else 1
    if (old_shards, arguments[shard]["index"], old_size) == (
        shard.num_shards,
        shard.index,
        batch.batch_size if batch else 1,
    ):
        return mark
    if not all(count(number) and number for number in (old_shards, old_size)):
        raise ValueError("its number of shards or its batch size is not a count")
    check_mark(root, mark)
    arguments[shard].update(num_shards=shard.num_shards, index=shard.index)
    shard_mark, rounds = mark, mark.position
    if batch:
        arguments[batch].update(batch_size=batch.batch_size)
        shard_mark, shortfall, _ = mark.state
        rounds = shard_mark.position + shortfall + mark.skip * old_size
    input_mark, offset = shard_mark.state
    shard_mark = Mark(rounds, (input_mark, offset + rounds * (old_shards - shard.num_shards)))
    return Mark(mark.position, (shard_mark, 0, None)) if batch else shard_mark
