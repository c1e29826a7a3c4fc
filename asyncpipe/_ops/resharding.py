"""Resuming one rank's state as any rank of a job of any size, and with any batch size.

The ranks of a job take their steps together. So when one of them has been through so many rows of its shard's input,
all have, and together they have used that input up to one position. The new ranks deal it out from there.

A step must stand for a known number of rows, so only one-to-one nodes and one `batch` may follow the shard.
"""

from asyncpipe._checkpoint.marks import Mark
from asyncpipe._checkpoint.schemas import count, fits
from asyncpipe._checkpoint.signature import Signature, signed_nodes
from asyncpipe._engine.node import Node, beneath_one_to_one
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.shard import Shard


def resharded(root: Node, saved: Signature, mark: Mark) -> Mark:
    """`mark`, adapted to the shard and the batch size of `root`. Those arguments are overwritten in `saved`.

    Neither `saved` nor `mark` has been checked yet. This only does arithmetic on numbers whose type it has checked,
    and returns a mark that it cannot adapt as it is. The caller must check the result, and treat a `KeyError` or a
    `ValueError` as a damaged state.
    """
    last = beneath_one_to_one(root)
    batch = last if isinstance(last, Batch) else None
    shard = last if batch is None else beneath_one_to_one(batch.input)
    nodes = signed_nodes(root)
    if not isinstance(shard, Shard) or [kind for kind, _ in saved] != [node.kind for node in nodes]:
        return mark

    saved_arguments = {node: arguments for node, (_, arguments) in zip(nodes, saved, strict=True)}
    old_num_shards = saved_arguments[shard]["num_shards"]
    old_index = saved_arguments[shard]["index"]
    old_batch_size = 1 if batch is None else saved_arguments[batch]["batch_size"]
    batch_size = 1 if batch is None else batch.batch_size
    if (old_num_shards, old_index, old_batch_size) == (shard.num_shards, shard.index, batch_size):
        return mark
    if not all(count(number) and number > 0 for number in (old_num_shards, old_batch_size)):
        raise ValueError("its number of shards or its batch size is not a count")

    saved_arguments[shard].update(num_shards=shard.num_shards, index=shard.index)
    if batch is None:
        return _shard_mark(shard, mark, mark.position, old_num_shards)
    saved_arguments[batch].update(batch_size=batch_size)
    if not fits(batch.state_schema(), mark.state):
        return mark
    # A last batch that fell short counts as a full one, since other ranks may have had more elements for it.
    shard_mark, shortfall, _ = mark.state
    rows = shard_mark.position + shortfall + mark.skip * old_batch_size
    return Mark(mark.position, (_shard_mark(shard, shard_mark, rows, old_num_shards), 0, None))


def _shard_mark(shard: Shard, old: Mark, rows: int, old_num_shards: int) -> Mark:
    """The mark at which `shard` starts its next row just where `rows` rows of the old length have ended."""
    if not fits(shard.state_schema(), old.state):
        return old
    input_mark, old_offset = old.state
    next_row_start = old_offset + rows * old_num_shards
    return Mark(rows, (input_mark, next_row_start - rows * shard.num_shards))
