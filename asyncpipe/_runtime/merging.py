"""Merged states: the states of all the ranks of a job, as one that any rank can open.

Merging knows no pipeline, so it only checks that the states belong together, and keeps each whole. Opening one gives a
rank its own state back if the job has the same shards. Otherwise the position is worked out from all of them.
"""

import math
from collections.abc import Sequence
from typing import Any

from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, state_mismatch
from asyncpipe._checkpoint.schemas import SchemaError, check_mark, count, fits
from asyncpipe._checkpoint.signature import Signature, check_signature, signature, signed_nodes
from asyncpipe._engine.node import Node, ShardId
from asyncpipe._ops import partitions
from asyncpipe._ops.batch import Batch
from asyncpipe._ops.partitions import Partitions
from asyncpipe._ops.resharding import batch_mark, resharded_parts, rows_before
from asyncpipe._ops.shard import Shard
from asyncpipe._runtime.saved import MERGED_KEY, Checkpoint, Saved, check_seeds, parse, reading, refuse_cuts
from asyncpipe.errors import CheckpointError

_VERSION = 5  # The first version of the state format that has merged states.
_SHARD_KINDS = (Shard.kind, Partitions.kind)  # Their arguments say which rank a state is from.

_Identity = tuple[ShardId, ...]


def merge(states: Sequence[bytes]) -> bytes:
    """Raises `CheckpointError` unless `states` are those of all the ranks of one job, each once."""
    heads = [_head(state, number) for number, state in enumerate(states)]
    identities = _check_ranks(heads)
    return seal({MERGED_KEY: [state for _, state in sorted(zip(identities, states, strict=True))]}, _VERSION)


def _head(state: bytes, number: int) -> tuple[Signature, int]:
    """The signature and the epoch. The rest may need `allow_pickle`, which only a pipeline can give."""
    try:
        contents = unseal(state)
    except CheckpointError as error:
        raise CheckpointError(f"state {number}: {error}") from None
    if isinstance(contents, dict):
        raise CheckpointError(f"state {number} is merged already; merge the states that the ranks' iterators saved")
    with reading():
        entries, epoch, *_ = contents
        return [[kind, dict(arguments)] for kind, arguments in entries], epoch


def _identity(entries: Signature) -> _Identity:
    with reading():
        shards = tuple(ShardId(given["num_shards"], given["index"]) for kind, given in entries if kind in _SHARD_KINDS)
        if not all(count(index) and count(num_shards) and index < num_shards for num_shards, index in shards):
            raise ValueError("a shard's number is out of range")
    return shards


def _without_ranks(entries: Signature) -> Signature:
    return [[kind, {**given, "index": None} if kind in _SHARD_KINDS else given] for kind, given in entries]


def _check_ranks(heads: list[tuple[Signature, int]]) -> list[_Identity]:
    """Returns the shards of each state."""
    if not heads:
        raise CheckpointError("there is no state to merge; pass one from each rank")
    first_entries, first_epoch = heads[0]
    numbers: dict[_Identity, int] = {}
    for number, (entries, epoch) in enumerate(heads):
        if difference := _difference(_without_ranks(first_entries), _without_ranks(entries)):
            raise CheckpointError(f"state {number} is from another pipeline or job than state 0: {difference}")
        if epoch != first_epoch:
            raise CheckpointError(f"state {number} is from epoch {epoch}, and state 0 from epoch {first_epoch}")
        if (earlier := numbers.setdefault(_identity(entries), number)) != number:
            which = "have the same shard" if _identity(entries) else "cannot be told apart, since nothing shards them"
            raise CheckpointError(f"a state is repeated: states {earlier} and {number} {which}")
    _check_complete(list(numbers))
    return list(numbers)


def _difference(first: Signature, other: Signature) -> str | None:
    if [kind for kind, _ in first] != [kind for kind, _ in other]:
        return f"its stages are {', '.join(kind for kind, _ in other)}, not {', '.join(kind for kind, _ in first)}"
    for (kind, expected), (_, given) in zip(first, other, strict=True):
        for key in expected | given:
            if expected.get(key) != given.get(key):
                return f"in {kind}, {key} is {given.get(key)!r}, not {expected.get(key)!r}"
    return None


def _check_complete(identities: list[_Identity]) -> None:
    """A shard that is the same in all the states, such as one that holds data out, says nothing of ranks.

    Several that differ count the ranks together if each is for another dataset, and multiply if they are nested.
    """
    columns = set(zip(*identities, strict=True))
    ranking = [column for column in columns if len(set(column)) > 1] or list(columns)
    for column in ranking:
        num_shards = column[0].num_shards
        present = {shard.rank for shard in column}
        if len(present) < num_shards:
            missing = next(index for index in range(num_shards) if index not in present)
            raise CheckpointError(f"a state is missing: there is none for shard {missing} of {num_shards}")
    sizes = [column[0].num_shards for column in ranking]
    if set(sizes) != {len(identities)} and math.prod(sizes) != len(identities):
        raise CheckpointError(f"a state is missing: there are {len(identities)} for {math.prod(sizes)} shards")


def choose(root: Node, states: Any, allow_pickle: bool, max_bytes: int | None) -> Saved | Checkpoint:
    """For `root`, the rank's state to open as any other, or else the checkpoint that all of `states` add up to."""
    with reading():
        if type(states) is not list or not all(type(state) is bytes for state in states):
            raise ValueError("its ranks' states cannot be read")
    ranks = [parse(unseal(state, max_bytes), allow_pickle) for state in states]
    identities = _check_ranks([(rank.signature, rank.checkpoint.epoch) for rank in ranks])
    own_signature = signature(root)
    for rank in ranks:
        if rank.signature == own_signature:
            return rank
    for rank in ranks:
        refuse_cuts(root, rank.checkpoint)
    batch, base = resharded_parts(root)
    if [kind for kind, _ in ranks[0].signature] != [kind for kind, _ in own_signature]:
        return ranks[0]  # Opening it names the difference.
    if isinstance(base, Partitions):
        return _repartitioned(root, batch, base, ranks)
    own = _identity(own_signature)
    if isinstance(base, Shard):  # The earlier shards must be the same, since only the last can change.
        if fellows := [rank for rank, shards in zip(ranks, identities, strict=True) if shards[:-1] == own[:-1]]:
            return _furthest(base, fellows)
    elif own in identities:
        return ranks[identities.index(own)]
    raise state_mismatch(
        base.name,
        f"it was merged from {len(ranks)} ranks, and opens only with their shards. For another number of ranks, only "
        "one-to-one stages and one batch may follow the shard or from_partitions",
    )


def _position(rank: Saved) -> int:
    assert rank.checkpoint.mark is not None
    return rank.checkpoint.mark.position


def _source_state(rank: Saved) -> Any:
    """That of the innermost mark. A shard and a batch have their input's mark first in their states."""
    state: Any = rank.checkpoint.mark
    while isinstance(state, Mark) or (type(state) is tuple and state and isinstance(state[0], Mark)):
        state = state.state if isinstance(state, Mark) else state[0]
    return state


def _furthest(shard: Shard, ranks: list[Saved]) -> Saved:
    """Any rank's state says where all stand, provided that they have taken their steps together."""
    furthest = max(ranks, key=lambda rank: (_position(rank), not rank.checkpoint.done))
    for rank in ranks:
        if _position(rank) != _position(furthest) and not rank.checkpoint.done:
            raise state_mismatch(
                shard.name,
                f"its ranks stood at different steps, {_position(rank)} and {_position(furthest)}, so other ranks "
                "would lose or repeat elements; resume on the same ranks. A rank stands before a read that has just "
                "raised, and at its end only once it has seen that",
            )
    summaries = [summary for rank in ranks if (summary := _source_state(rank)) is not None] if shard.indexed else []
    if any(summary != summaries[0] for summary in summaries):
        raise state_mismatch(shard.name, "its ranks had read different files, so one of its states is foreign")
    return furthest


def _repartitioned(root: Node, batch: Batch | None, node: Partitions, ranks: list[Saved]) -> Checkpoint:
    """Each partition goes on where it stood, whatever steps the ranks had reached."""
    first = ranks[0].checkpoint
    progress: dict[int, partitions.Progress] = {}
    rows = 0
    with reading():
        for rank in ranks:
            (old_shard,) = _identity(rank.signature)
            old_node = partitions.for_rank(node, old_shard)
            mark, given = _partitions_mark(root, batch, node, rank)
            check_mark(old_node, mark)
            progress |= partitions.unravel(old_node, mark, given, rank.checkpoint.seed)
            rows = max(rows, given)
        check_seeds(root, first)
    mark = partitions.deal(node, progress, rows, first.seed)
    if batch is not None:
        mark = batch_mark(max(map(_position, ranks)), mark)
    return first._replace(done=all(rank.checkpoint.done for rank in ranks), mark=mark)


def _partitions_mark(root: Node, batch: Batch | None, node: Partitions, rank: Saved) -> tuple[Mark, int]:
    """A rank's mark of the partitions, and the position that its consumer had reached in them.

    Raises unless its pipeline differs from `root` in nothing but the shard and the batch size.
    """
    entries = [[kind, dict(arguments)] for kind, arguments in rank.signature]
    arguments = {signed: given for signed, (_, given) in zip(signed_nodes(root), entries, strict=True)}
    arguments[node].update(num_shards=node.shard.num_shards, index=node.shard.rank)
    mark = rank.checkpoint.mark
    assert mark is not None
    found = mark, mark.position
    if batch is not None:
        old_batch_size = arguments[batch]["batch_size"]
        if not (count(old_batch_size) and fits(batch.state_schema(), mark.state)):
            raise SchemaError("the position of a batch stage has the wrong shape")
        found = rows_before(mark, old_batch_size)
        arguments[batch].update(batch_size=batch.batch_size)
    check_signature(entries, root)
    return found
