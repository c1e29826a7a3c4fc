"""The states that a dataset or a sampler keeps itself, as bytes."""

import sys
from typing import Any

from asyncpipe._codec import codec
from asyncpipe._sources.from_iterable.snapshots import is_stateful
from asyncpipe.errors import CheckpointError
from asyncpipe.torch import generators


def encode(value: Any) -> bytes:
    return codec.encode(value, on_tensor=lambda: None)


def decode(data: bytes) -> Any:
    try:
        return codec.decode(data)
    except codec.DecodeError as error:
        raise CheckpointError(f"a value in the state cannot be read: {error}") from error


def save_own(source: Any) -> bytes:
    """The source's `state_dict()`, or else the states of its generators. Raises `CheckpointError`."""
    name = type(source).__name__
    try:
        state = source.state_dict() if is_stateful(source) else generators.get_states(generators.own_generators(source))
    except Exception as error:
        raise CheckpointError(f"{name}.state_dict() raised {error!r}") from error
    try:
        return encode(state)
    except codec.EncodeError as error:
        reason = str(error).partition(";")[0]  # Its remedy is for a pipeline.
        raise CheckpointError(f"{name}.state_dict() must hold plain values, arrays or tensors: {reason}") from error


def load_own(source: Any, state: Any) -> None:
    """`state` is what `save_own` returned outside a pass over `source`, decoded."""
    if is_stateful(source):
        source.load_state_dict(state)
        forget_loaded(source)
    else:
        generators.set_states(generators.own_generators(source), state)


def hugging_face_streams(source: Any) -> list[Any]:
    """The `datasets.IterableDataset`s among a source and its attributes."""
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    return [value for value in (source, *getattr(source, "__dict__", {}).values()) if isinstance(value, kind)]


def forget_loaded(source: Any) -> None:
    """Before a new epoch. Such a stream would start every pass with the same epoch number from a state once loaded."""
    for stream in hugging_face_streams(source):
        stream.load_state_dict({})
