"""What the tests of several operators share."""

import warnings

import asyncpipe as ap
from tests.support.helpers import Boom

# Each makes the numbers below n. The first has random access, and the second can only be read in order.
SOURCES = [ap.range, lambda n: ap.from_iterable(range(n))]


def recorded(dataset, calls, *how):
    """`dataset` with a map that appends each element to `calls`."""
    return dataset.map(lambda x: calls.append(x) or x, *how)


def dying():
    """Gives five numbers, and is then cut short by an error."""
    yield from range(5)
    raise Boom("the database restarted")


def warned(dataset):
    """The elements, and the messages of all warnings. Each must be ours, and point at the line that reads."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = list(dataset)
    assert {warning.category for warning in seen} <= {ap.PipelineWarning}
    assert {warning.filename for warning in seen} <= {__file__}
    return found, [str(warning.message) for warning in seen]
