"""Switches for the short cuts that must never show: fused loops, and batches made without stacking their rows."""

import contextlib
from unittest import mock

from asyncpipe._engine.pacing import CallTimer
from asyncpipe._ops.batch import Collation

MODES = "always", "never"


@contextlib.contextmanager
def applied(mode):
    """Left to itself, fusion begins only after more elements than most tests have."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(CallTimer, "may_fuse", lambda self: mode == "always"))
        if mode == "never":
            stack.enter_context(mock.patch.object(Collation, "stacks_plainly", False))
        yield
