"""Where a pass stands, as the bytes of a saved state, and back."""

from typing import NamedTuple

from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.schemas import SIGNED_MARK, Many, SchemaError, fits
from asyncpipe._checkpoint.signature import SignedMark, check_state, damaged_state
from asyncpipe._codec import codec
from asyncpipe._engine.node import Node, drawn_seedings
from asyncpipe.errors import CheckpointError


class Checkpoint(NamedTuple):
    """All that is needed to open a pass at one position. Opening uses up its replay logs, so it serves once."""

    epoch: int
    seed: int  # For the stages that were given none.
    drawn: list[int]  # Likewise, for each of `drawn_seedings`.
    done: bool = False  # The end was seen, so nothing need be read to find it again.
    mark: Mark | None = None  # None at the start.


def dump(root: Node, checkpoint: Checkpoint, saving: SaveOptions) -> bytes:
    """The state for `checkpoint`. The order of its parts is part of the state format."""
    signature, mark = SignedMark(root, checkpoint.mark).freeze(saving)
    contents = [signature, checkpoint.epoch, checkpoint.seed, checkpoint.drawn, checkpoint.done, freeze(mark, saving)]
    return seal(contents, max(saving.versions))


def load(root: Node, state: bytes, allow_pickle: bool, max_bytes: int | None = None) -> Checkpoint:
    """The checkpoint in `state`. Raises `CheckpointError` unless it is whole and fits `root`."""
    from asyncpipe._ops.resharding import resharded  # Operators are imported on first use.

    contents = unseal(state, max_bytes)
    try:
        signature, epoch, seed, drawn, done, frozen = contents
        mark = thaw(frozen, allow_pickle)
        if not fits((int, int, Many(list, int), bool), (epoch, seed, drawn, done)) or epoch < 0:
            raise ValueError("a field has the wrong type")
        if not fits(SIGNED_MARK, (signature, mark)):
            raise SchemaError("its stages or their position cannot be read")
        mark = resharded(root, signature, mark)
        check_state(signature, mark, root)
        if len(drawn) != len(drawn_seedings(root)):
            raise ValueError("it has another number of seeds than of stages that need one")
    except (CheckpointError, NotImplementedError):
        raise
    except codec.DecodeError as error:
        raise CheckpointError(f"a value in the state cannot be read: {error}") from error
    except Exception as error:
        raise damaged_state(error) from error
    return Checkpoint(epoch, seed, drawn, done, mark)
