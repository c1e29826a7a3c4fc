"""Which batches of a loader each rank reads, and how the ranks' results are put together again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from asyncpipe._engine.session import warn_user
from asyncpipe._ops.resharding import resharded_parts
from asyncpipe._ops.shard import Shard
from asyncpipe._runtime.consumer import Consumer
from asyncpipe._util.extras import require
from asyncpipe.torch.arguments import SHARED_MODEL_PROBLEM, makes_pipeline
from asyncpipe.torch.generators import draw_seed
from asyncpipe.torch.group import from_all_ranks, process_group
from asyncpipe.torch.loader import Loader
from asyncpipe.torch.tensors import map_leaves, torch

accelerate = require("accelerate", "asyncpipe.huggingface")

_RANK_ATTRIBUTES = "rank", "num_replicas", "process_index"  # A sampler that has one divides the data itself.


class Rows(NamedTuple):
    """The immutable size of one rank's batch."""

    size: int
    real: int  # Those that are not padding. They come first.
    are_dealt: bool  # Whether the ranks took the samples in turn, and not whole batches.


def divide(accelerator: Any, loader: Loader[Any]) -> None:
    """Have the ranks take a map-style dataset's batches in turn, as Accelerate has them take a `DataLoader`'s."""
    shares_model = getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    if shares_model and makes_pipeline(loader.dataset) and not loader.replicated:
        raise ValueError(SHARED_MODEL_PROBLEM)
    recipe = loader._reader.recipe
    if recipe is None or loader.replicated or recipe.share is not None:
        return
    group = process_group()
    if recipe.is_iterable_dataset:
        if group.num_shards > 1 and not getattr(recipe.dataset, "_distributed", None):  # See `split_dataset_by_node`.
            warn_user(
                f"this Loader does not divide {recipe.name} among the {group.num_shards} ranks; use "
                "datasets.distributed.split_dataset_by_node or a pipeline with shard, or pass replicated=True if each "
                "rank's is meant to be read whole"
            )
        return
    samplers = [target for target in recipe.epoch_takers if target is not recipe.dataset]
    if any(hasattr(sampler, name) for sampler in samplers for name in _RANK_ATTRIBUTES):
        return
    if shares_model:
        raise ValueError(
            "ranks that share a model need the same batches; give the Loader a DistributedSampler over the "
            "data-parallel ranks"
        )
    # The shares add up only if all ranks have one order.
    if recipe.shuffle:
        loader._reader.seed = from_all_ranks(loader._reader.seed)[0]
    for sampler in samplers:
        if group.num_shards > 1 and isinstance(getattr(sampler, "generator", False), torch.Generator | None):
            own = sampler.generator or torch.Generator().manual_seed(draw_seed(None))
            sampler.generator = own.set_state(from_all_ranks(own.get_state())[0])
    loader._reader.share = group


def rows_of(batch: Any, loader: Loader[Any], consumer: Consumer, *, is_last: bool) -> Rows:
    """Only the last batch can hold padding, from a `shard` or from a `DistributedSampler`."""
    count = _row_count(batch)
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler) is torch.utils.data.DistributedSampler:
        total = len(sampler.dataset)
        is_padded = sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= total
        is_cut = loader.drop_last and len(sampler) % loader.batch_size
        return Rows(count, count - (is_last and is_padded and not is_cut), True)
    batching, shard = resharded_parts(consumer.root)
    position = consumer.session.padding.get(shard) if is_last else None
    if batching is None:
        return Rows(count, count if position is None else 0, False)
    is_cut = position is None or (batching.drop_remainder and (position + 1) % batching.batch_size)
    return Rows(count, count if is_cut else count - 1, isinstance(shard, Shard))


def without_padding(batch: Any, rows: Rows) -> Any:
    return map_leaves(lambda value: value[: rows.real] if _length(value) == rows.size else value, batch, _is_plain_list)


def _row_count(batch: Any) -> int:
    """The length of its first column."""
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, batch, _is_plain_list)
    return next((length for length in map(_length, leaves) if length), 1)


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str | bytes | int | float) for item in value)


def _length(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, list | tuple) or getattr(leaf, "shape", ()) != () else None


def gather_rows(accelerator: Any, value: Any, rows: Rows, *, as_objects: bool) -> Any:
    """The values of all ranks, in the order of the data, and without those for padding.

    Ranks may have different numbers of rows. What does not have a value for each row is gathered whole.
    """
    all_rows: list[Rows] = [Rows(*own) for own in from_all_ranks(tuple(rows))]

    def places(lengths: list[int]) -> list[tuple[int, int]]:
        """The rank and the row of each result."""
        if lengths != [own.size for own in all_rows]:
            return [(rank, row) for rank, length in enumerate(lengths) if all_rows[rank].real for row in range(length)]
        found = [(rank, row) for rank, own in enumerate(all_rows) for row in range(own.real)]
        return sorted(found, key=lambda place: place[1]) if rows.are_dealt else found

    def gather_tensor(tensor: Any) -> Any:
        tensor = torch.atleast_1d(tensor)
        lengths = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        gathered = accelerator.gather(accelerator.pad_across_processes(tensor.contiguous()))
        return gathered[[rank * max(lengths) + row for rank, row in places(lengths)]]

    apply: Callable[..., Any] = accelerate.utils.recursively_apply
    if not as_objects:
        try:
            apply(lambda tensor: tensor, value, error_on_other_type=True)
        except TypeError:
            pass
        else:
            return apply(gather_tensor, value)
    lists = from_all_ranks(list(value))
    return [lists[rank][row] for rank, row in places(list(map(len, lists)))]
