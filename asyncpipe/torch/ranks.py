"""`gather_state`."""

from typing import Any

from asyncpipe.torch import states
from asyncpipe.torch.loader import Loader


def gather_state(loader: Loader[Any]) -> dict[str, Any]:
    """One state for `load_state_dict` on all ranks. Every rank of the process group must call it, and gets the same.

    On as many ranks, each gets its own position back. On another number, it resumes what `merge_states` would.

    >>> from asyncpipe.torch import Loader
    >>> loader, restarted = Loader(ap.range(3)), Loader(ap.range(3))
    >>> next(iter(loader))
    0
    >>> restarted.load_state_dict(gather_state(loader))
    >>> list(restarted)
    [1, 2]
    """
    return states.gather(loader.state_dict)
