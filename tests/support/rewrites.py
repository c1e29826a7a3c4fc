"""Switches for the short cuts that must never show: fused loops, and runs that are kept as columns."""

import contextlib
from unittest import mock

from asyncpipe._engine import runs
from asyncpipe._engine.pacing import CallTimer
from asyncpipe._engine.port import ColumnPort
from asyncpipe._ops import shuffle
from asyncpipe._ops.batch import Collation

MODES = "always", "never"


@contextlib.contextmanager
def applied(mode):
    """Left to themselves, the short cuts begin only after more elements than most tests have."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(CallTimer, "may_fuse", lambda self: mode == "always"))
        if mode == "never":
            stack.enter_context(mock.patch.object(Collation, "stacks_plainly", False))
            stack.enter_context(mock.patch.object(ColumnPort, "takes_columns", False))
        else:
            stack.enter_context(mock.patch.object(runs, "SHORTEST_COLUMN_RUN", 1))
            stack.enter_context(mock.patch.object(shuffle, "_MIN_BULK_STEPS", 3))
        yield
