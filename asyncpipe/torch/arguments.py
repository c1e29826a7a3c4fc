"""From a loader's arguments to the attributes that a `DataLoader` has, and from those to a `Recipe`.

Frameworks read the attributes, assign some, and build other loaders from them. So each has a value that a `DataLoader`
takes, and they, not the arguments, decide what a pass reads.
"""

import weakref
from typing import Any, NamedTuple, NoReturn

from asyncpipe import _checks as checks
from asyncpipe._engine.limits import AUTOTUNE
from asyncpipe._engine.node import ShardId
from asyncpipe._engine.session import warn_user
from asyncpipe.dataset import Dataset
from asyncpipe.torch.recipe import Recipe, core_count, is_torch_dataset
from asyncpipe.torch.tensors import torch

_data = torch.utils.data


class _Unset:
    """The immutable default of `batch_size`, which is an error to pass for a pipeline."""

    def __repr__(self) -> str:
        return "<1 for a torch dataset>"


class _Tuned(int):
    """The immutable value of an attribute that is tuned. Frameworks take it for a number, and may pass it back."""


class NoSampler(_data.DistributedSampler, _data.BatchSampler):  # type: ignore[misc, name-defined]
    """The `sampler` of a pipeline's loader, which keeps frameworks from rebuilding that into something else.

    Lightning leaves a loader with a `DistributedSampler` as it is, and Accelerate reads a `BatchSampler` in what it
    builds, which then raises.
    """

    def __init__(self, loader: Any = None) -> None:
        self.loader = (lambda: None) if loader is None else weakref.ref(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return NoSampler, ()

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "this Loader decides its order itself, and cannot be rebuilt into another DataLoader; to skip batches, "
            "resume it with load_state_dict(), asyncpipe.huggingface.prepare or asyncpipe.huggingface.Trainer"
        )

    __len__ = __iter__


UNSET: Any = _Unset()
SHARED_MODEL_PROBLEM = (
    "ranks that share a model need the same batches, but a Loader gives a function the rank among all processes; "
    "give it a pipeline that is sharded by the data-parallel rank"
)
# For each argument of a `DataLoader`, what does its job in a pipeline.
_INSTEAD = {
    "batch_size": ".batch(size)",
    "shuffle": ".shuffle(seed=...)",
    "sampler": ".shuffle(seed=...) and .shard(ranks, rank)",
    "batch_sampler": ".batch(size) or .bucket_by_sequence_length(...)",
    "num_workers": '.map(fn, executor="process")',
    "collate_fn": ".batch(size, collate=fn)",
    "drop_last": ".batch(size, drop_remainder=True)",
    "worker_init_fn": "a function that sets itself up on first use",
    "generator": ".shuffle(seed=...)",
    "prefetch_factor": ".prefetch(size)",
    "split_iterable": '.interleave(fn, cycle_length, executor="process")',
}


class Implied(NamedTuple):
    """What the attributes of a loader over a torch dataset do not show. It is immutable."""

    sampler: Any  # The default one, if none was given.
    has_default_batches: bool  # Whether the batch sampler, if any, is the default one.
    prefetch_factor: int | None  # If it was given without workers.


def is_pipeline(value: Any) -> bool:
    """Whether it is one, or a function that makes one."""
    return isinstance(value, Dataset) or makes_pipeline(value)


def makes_pipeline(value: Any) -> bool:
    """Whether it is a function `(num_shards, index)`."""
    return callable(value) and not is_torch_dataset(value)


def for_pipeline(loader: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Check the arguments, and return those for `DataLoader.__init__`."""
    if isinstance(given["sampler"], _data.SequentialSampler):  # Lightning's `overfit_batches` passes one.
        raise TypeError("a sampler cannot fix a pipeline's order; to overfit a few batches, write .take(count).cache()")
    if not isinstance(given["sampler"], NoSampler):  # Or else a framework has passed our own attributes back.
        for name, instead in _INSTEAD.items():
            if not any(given[name] is nothing for nothing in (UNSET, None, False, 0)):
                raise TypeError(f"{name} is for a torch dataset; in a pipeline, write {instead}")
    if given["in_order"] is not True:
        raise TypeError("in_order is for a torch dataset; in a pipeline, write .map(fn, sloppy=True)")
    if not isinstance(given["dataset"], Dataset):
        checks.arity("dataset", given["dataset"], "num_shards", "index")
    return {"batch_size": None, "sampler": NoSampler(loader)}


def for_torch_dataset(given: dict[str, Any]) -> tuple[dict[str, Any], Implied]:
    """Likewise, with what else is to be kept."""
    dataset = given["dataset"]
    factor = given["prefetch_factor"]
    passed = {name: given[name] for name in ("sampler", "batch_sampler", "collate_fn", "drop_last", "worker_init_fn")}
    recipe = Recipe(
        dataset,
        1 if given["batch_size"] is UNSET else given["batch_size"],
        False if given["shuffle"] is None else given["shuffle"],
        num_workers=0 if given["num_workers"] is None else given["num_workers"],
        in_order=given["in_order"],
        split_iterable=given["split_iterable"],
        prefetch_factor=factor,
        **passed,
    )
    sampler = None
    if recipe.shuffle:
        sampler = _data.RandomSampler(range(1), generator=given["generator"])  # It would refuse an empty dataset.
        sampler.data_source = dataset
    elif recipe.source is None:
        sampler = _data.SequentialSampler(dataset)
    if sampler is not None:
        passed["sampler"] = sampler
    workers = _Tuned(core_count()) if recipe.num_workers is AUTOTUNE else recipe.num_workers
    if workers:  # A `DataLoader` refuses these without.
        passed |= {name: given[name] for name in ("persistent_workers", "multiprocessing_context")}
        passed["prefetch_factor"] = _Tuned(2) if factor is None else factor
        if not recipe.worker_count:
            warn_user(
                f"this Loader reads {recipe.name} once, in this process, and starts no worker. If it divides itself "
                "among workers by get_worker_info(), pass split_iterable=True; otherwise leave out num_workers"
            )
    size = None if recipe.batch_size is None else int(recipe.batch_size)
    passed |= {"batch_size": size, "num_workers": workers, "generator": given["generator"]}
    return passed, Implied(sampler, recipe.batch_sampler is None, None if workers else factor)


def recipe_of(loader: Any, implied: Implied, share: ShardId | None) -> Recipe:
    """For the attributes as they are now."""
    batches = loader.batch_sampler
    if batches is None:
        size, sampler, drop_last = None, loader.sampler, False
    elif implied.has_default_batches:
        size, sampler, drop_last, batches = batches.batch_size, batches.sampler, batches.drop_last, None
    else:
        size, sampler, drop_last = 1, None, False
    has_default_sampler = sampler is implied.sampler or isinstance(loader.dataset, _data.IterableDataset)
    has_default_collate = loader.collate_fn is (_data.default_convert if size is None else _data.default_collate)
    factor = loader.prefetch_factor or implied.prefetch_factor
    return Recipe(
        loader.dataset,
        size,
        has_default_sampler and isinstance(sampler, _data.RandomSampler),
        None if has_default_sampler else sampler,
        batches,
        AUTOTUNE if isinstance(loader.num_workers, _Tuned) else loader.num_workers,
        None if has_default_collate else loader.collate_fn,
        drop_last,
        loader.worker_init_fn,
        loader.in_order,
        loader.split_iterable,
        share,
        loader.persistent_workers,
        None if isinstance(factor, _Tuned) else factor,
    )
