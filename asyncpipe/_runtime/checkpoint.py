"""Where a pass starts: afresh, or from a saved state."""

from typing import Any, NamedTuple

from asyncpipe._checkpoint.encoding import freeze, thaw
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import Mark, SaveOptions
from asyncpipe._checkpoint.schemas import Many, check_mark, fits
from asyncpipe._codec import codec
from asyncpipe._engine.node import Node
from asyncpipe._engine.seeding import drawn_seedings, fresh_seed
from asyncpipe._engine.signature import check_signature, signature
from asyncpipe.errors import CheckpointError


class Checkpoint(NamedTuple):
    epoch: int
    seed: int  # of the stages that were given none
    drawn: list[int]  # likewise, for each of them that keeps its order from pass to pass
    done: bool = False  # the end was seen, so nothing need be read to find it again
    mark: Mark | None = None


def fresh(root: Node, epoch: int) -> Checkpoint:
    return Checkpoint(epoch, fresh_seed(), [seeding.drawn or 0 for seeding in drawn_seedings(root)])


def dump(root: Node, checkpoint: Checkpoint, saving: SaveOptions) -> bytes:
    epoch, seed, drawn, done, mark = checkpoint
    frozen = freeze(mark, saving)
    return seal([signature(root), epoch, seed, drawn, done, frozen], max(saving.versions))


def load(root: Node, state: bytes, allow_pickle: bool, max_bytes: int | None = None) -> Checkpoint:
    from asyncpipe._runtime.reshard import resharded

    contents = unseal(state, max_bytes)
    try:
        saved, epoch, seed, drawn, done, frozen = contents
        mark = thaw(frozen, allow_pickle)
        if not fits((int, int, Many(list, int), bool), (epoch, seed, drawn, done)) or epoch < 0:
            raise ValueError("a field has the wrong type")
        check_mark(saved, mark)
        mark = resharded(root, saved, mark)
        check_signature(saved, root)
        if len(drawn) != len(drawn_seedings(root)):
            raise ValueError("it has another number of seeds than of stages that need one")
    except CheckpointError:
        raise
    except codec.DecodeError as error:
        raise CheckpointError(f"a value in the state cannot be read: {error}") from error
    except Exception as error:
        raise malformed(error) from error
    return Checkpoint(epoch, seed, drawn, done, mark)


def copied(mark: Mark) -> Mark:
    """`mark` with tapes of its own, from which stages can be built again."""
    copy: Mark = thaw(freeze(mark, SaveOptions(allow_pickle=True)), allow_pickle=True)
    return copy


def malformed(error: Any) -> CheckpointError:
    return CheckpointError(f"the state is damaged: its contents are not what save() writes ({error!r:.200})")
