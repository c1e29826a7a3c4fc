"""Where a pass stands, as the bytes of a saved state, and back."""

from asyncpipe._checkpoint.encoding import freeze
from asyncpipe._checkpoint.envelope import seal, unseal
from asyncpipe._checkpoint.marks import SaveOptions
from asyncpipe._checkpoint.signature import SignedMark, check_state
from asyncpipe._engine.node import Node
from asyncpipe._runtime.saved import MERGED_KEY, Checkpoint, check_seeds, parse, reading, refuse_cuts

_CUTS_VERSION = 8  # The first version of the state format that has the cuts of a drain.


def dump(root: Node, checkpoint: Checkpoint, saving: SaveOptions) -> bytes:
    """The state for `checkpoint`. The order of its parts is part of the state format."""
    signature, mark = SignedMark(root, checkpoint.mark).freeze(saving)
    contents = [signature, checkpoint.epoch, checkpoint.seed, checkpoint.drawn, checkpoint.done, freeze(mark, saving)]
    if checkpoint.cuts:
        contents.append(freeze(checkpoint.cuts, saving))
        saving.versions.add(_CUTS_VERSION)
    return seal(contents, max(saving.versions))


def load(root: Node, state: bytes, allow_pickle: bool, max_bytes: int | None = None) -> Checkpoint:
    """The checkpoint in `state`, which may be merged. Raises `CheckpointError` unless it is whole and fits `root`."""
    from asyncpipe._ops.resharding import resharded  # Operators are imported on first use.

    contents = unseal(state, max_bytes)
    if isinstance(contents, dict):
        from asyncpipe._runtime import merging

        saved = merging.choose(root, contents.get(MERGED_KEY), allow_pickle, max_bytes)
        if isinstance(saved, Checkpoint):
            return saved
    else:
        saved = parse(contents, allow_pickle)
    signature, checkpoint = saved
    assert checkpoint.mark is not None
    with reading():
        mark = resharded(root, signature, checkpoint.mark)
        if mark is not checkpoint.mark:
            refuse_cuts(root, checkpoint)
        check_state(signature, mark, root)
        check_seeds(root, checkpoint)
    return checkpoint._replace(mark=mark)
