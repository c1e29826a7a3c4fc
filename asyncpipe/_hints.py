"""What to tell somebody who reaches for a name that another library, or another of our objects, has."""

from typing import TYPE_CHECKING, Any

_OPEN = "get the iterator with `async with dataset.open() as it:` or `with dataset.open() as it:`, and use `it.{}`"

ITERATOR = {name: _OPEN.format(name) for name in ("aclose", "close", "epoch", "explain", "save", "stats")}
DATASET = ITERATOR | {
    "as_numpy_iterator": "loop over the dataset itself",
    "counter": "use asyncpipe.count",
    "from_generator": "use asyncpipe.from_iterable",
    "from_tensor_slices": "use asyncpipe.from_slices",
    "from_tensors": "use asyncpipe.from_items([element])",
    "snapshot": "use cache(path)",
}
DATASET |= {
    name: f"sources are functions of the package: use asyncpipe.{name}"
    for name in ("choose_from_datasets", "list_files", "range", "sample_from_datasets")
}


def missing(owner: object, name: str, hints: dict[str, str]) -> AttributeError:
    kind = owner.__name__ if isinstance(owner, type) else type(owner).__name__
    hint = f"; {hints[name]}" if name in hints else ""
    return AttributeError(f"{kind!r} object has no attribute {name!r}{hint}", name=name, obj=owner)


class DatasetType(type):
    """The metaclass of `Dataset`. In tf.data, sources are attributes of the class, so these get a hint too."""

    if not TYPE_CHECKING:

        def __getattr__(cls, name: str) -> Any:
            raise missing(cls, name, DATASET)
