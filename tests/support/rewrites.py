"""Switches for the short cuts that must never show: fused loops, and batches made without stacking their rows."""

import contextlib
from unittest import mock

from asyncpipe._engine.pace import CallTimer
from asyncpipe._ops.collator import Batching

MODES = "always", "never"


@contextlib.contextmanager
def applied(mode):
    """Left to itself, fusion begins only after more elements than most tests have."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(CallTimer, "fusible", lambda self, now: mode == "always"))
        if mode == "never":
            stack.enter_context(mock.patch.object(Batching, "stacks_plainly", False))
        yield
