"""A switch for the short cut that must never show: batches made without stacking their rows."""

import contextlib
from unittest import mock

from asyncpipe._ops.batch import Collation

MODES = "always", "never"


def applied(mode):
    return mock.patch.object(Collation, "stacks_plainly", False) if mode == "never" else contextlib.nullcontext()
