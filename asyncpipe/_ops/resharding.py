"""Resuming one rank's state as any rank of a job of any size, and with any batch size.

The ranks of a job take their steps together. So when one of them has been through so many rows of its shard's input,
all have, and together they have used that input up to one position. The new ranks deal it out from there.

A step must stand for a known number of rows, so only one-to-one nodes and one `batch` may follow the shard.
"""

import math
from typing import Any

from asyncpipe._checkpoint.marks import Mark, state_mismatch
from asyncpipe._checkpoint.schemas import count, fits
from asyncpipe._checkpoint.signature import Signature, signed_nodes
from asyncpipe._engine.node import Node, beneath_one_to_one, cardinality_with_indexes
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.shard import Shard


def resharded(root: Node, saved: Signature, mark: Mark) -> Mark:
    """`mark`, adapted to the shard and the batch size of `root`. Those arguments are overwritten in `saved`.

    Neither `saved` nor `mark` has been checked yet. This only does arithmetic on numbers whose type it has checked,
    and returns a mark that it cannot adapt as it is. The caller must check the result, and treat a `KeyError` or a
    `ValueError` as a damaged state.
    """
    batch, shard = resharded_parts(root)
    nodes = signed_nodes(root)
    if [kind for kind, _ in saved] != [node.kind for node in nodes]:
        return mark
    saved_arguments = {node: arguments for node, (_, arguments) in zip(nodes, saved, strict=True)}
    if not isinstance(shard, Shard):
        _refuse_other_partitions(shard, saved_arguments.get(shard))
        return mark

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
    return batch_mark(mark.position, _shard_mark(shard, *rows_before(mark, old_batch_size), old_num_shards))


def elements_left(root: Node, mark: Mark, cardinality: int) -> int:
    """How many elements follow `mark`. If the job has had other ranks, a mark's position does not tell."""
    batch, shard = resharded_parts(root)
    inputs = cardinality_with_indexes(shard.input, warns=False) if isinstance(shard, Shard) else None
    if inputs is None or inputs == math.inf or not isinstance(shard, Shard):
        return cardinality - mark.position
    shard_mark, rows = (mark, mark.position) if batch is None else rows_before(mark, batch.batch_size)
    _, offset = shard_mark.state
    left = shard.share_of(int(inputs) - offset - rows * shard.num_shards)
    if batch is None:
        return left
    return left // batch.batch_size if batch.drop_remainder else -(-left // batch.batch_size)


def resharded_parts(root: Node) -> tuple[Batch | None, Node]:
    """The `batch` at the end of `root`, if any, and the node before it. One-to-one nodes do not count."""
    last = beneath_one_to_one(root)
    return (last, beneath_one_to_one(last.input)) if isinstance(last, Batch) else (None, last)


def rows_before(mark: Mark, batch_size: int) -> tuple[Mark, int]:
    """For a `batch`'s mark: its input's mark, and how many inputs its batches stand for.

    A last batch that fell short counts as a full one, since other ranks may have had more elements for it.
    """
    input_mark, shortfall, _ = mark.state
    return input_mark, input_mark.position + shortfall + mark.skip * batch_size


def batch_mark(position: int, input_mark: Mark) -> Mark:
    return Mark(position, (input_mark, 0, None))


def _refuse_other_partitions(node: Node, saved: dict[str, Any] | None) -> None:
    """One rank's state knows only that rank's partitions."""
    shard = node.shard_id()
    if node.opens_datasets and shard and saved and (saved["num_shards"], saved["index"]) != shard:
        raise state_mismatch(
            node.name,
            f"it is that of shard {saved['index']} of {saved['num_shards']}, and this is shard {shard.rank} of "
            f"{shard.num_shards}; join the states of all the ranks with merge_states",
        )


def _shard_mark(shard: Shard, old: Mark, rows: int, old_num_shards: int) -> Mark:
    """The mark at which `shard` starts its next row just where `rows` rows of the old length have ended."""
    if not fits(shard.state_schema(), old.state):
        return old
    input_mark, old_offset = old.state
    next_row_start = old_offset + rows * old_num_shards
    return Mark(rows, (input_mark, next_row_start - rows * shard.num_shards))
