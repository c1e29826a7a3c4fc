"""The contents of one rank's state, before they have been compared with a pipeline."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import thaw
from asyncpipe._checkpoint.marks import Mark, state_mismatch
from asyncpipe._checkpoint.schemas import SIGNED_MARK, Many, SchemaError, count, fits
from asyncpipe._checkpoint.signature import Signature, damaged_state
from asyncpipe._codec import codec
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe._engine.session import Cuts
from asyncpipe.errors import CheckpointError

MERGED_KEY = "ranks"  # The contents of a merged state are a dict with this key. It is part of the state format.


class Checkpoint(NamedTuple):
    """All that is needed to open a pass at one position. Opening uses up its replay logs, so it serves once."""

    epoch: int
    seed: int  # For the stages that were given none.
    drawn: list[int]  # Likewise, for each of `drawn_seedings`.
    done: bool = False  # The end was seen, so nothing need be read to find it again.
    mark: Mark | None = None  # None at the start.
    cuts: Cuts = ()


class Saved(NamedTuple):
    """A state whose fields have the right types. Its mark has not been checked."""

    signature: Signature
    checkpoint: Checkpoint


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Whatever goes wrong in taking a state's contents apart is a `CheckpointError`."""
    try:
        yield
    except (CheckpointError, NotImplementedError):
        raise
    except codec.DecodeError as error:
        raise CheckpointError(f"a value in the state cannot be read: {error}") from error
    except Exception as error:
        raise damaged_state(error) from error


def parse(contents: Any, allow_pickle: bool) -> Saved:
    with reading():
        signature, epoch, seed, drawn, done, frozen, *later = contents
        (cuts,) = [thaw(part, allow_pickle) for part in later] or [()]
        if not fits(Many(tuple, (int, count)), cuts):
            raise SchemaError("the places where it was drained cannot be read")
        mark = thaw(frozen, allow_pickle)
        if not fits((int, int, Many(list, int), bool), (epoch, seed, drawn, done)) or epoch < 0:
            raise ValueError("a field has the wrong type")
        if not fits(SIGNED_MARK, (signature, mark)):
            raise SchemaError("its stages or their position cannot be read")
    return Saved(signature, Checkpoint(epoch, seed, drawn, done, mark, cuts))


def check_seeds(root: Node, checkpoint: Checkpoint) -> None:
    if len(checkpoint.drawn) != len(drawn_seedings(root)):
        raise ValueError("it has another number of seeds than of stages that need one")


def refuse_cuts(root: Node, checkpoint: Checkpoint) -> None:
    """For opening a state on other ranks, which counts on all ranks having taken equal steps."""
    if checkpoint.cuts:
        raise state_mismatch(
            root.name, "drain() has cut one of its batches short, so it opens only with the same shards and batch size"
        )
