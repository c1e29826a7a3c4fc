"""Makes stragglers of the elements in a short pass."""

from unittest import mock

from asyncpipe._ops.grouping import stragglers


def early_stragglers(seed):
    """The seed picks the age from which on elements are sealed, and how many records may hold values."""
    thresholds = stragglers.Thresholds(
        min_age=[0, 0, 1, 3, 1024][seed % 5], age_ratio=0, stretch_growth=seed % 2, max_records=[0, 1, 256][seed % 3]
    )
    return mock.patch.object(stragglers, "THRESHOLDS", thresholds)
