from hypothesis import given
from hypothesis import strategies as st

from asyncpipe._formats.base import LazyLines


@given(st.text("ab\n", min_size=1, max_size=60), st.booleans(), st.integers(0, 9), st.data())
def test_lines_split_a_few_at_a_time_are_those_of_the_text(text, as_bytes, split_length, data):
    newlines = text.count("\n")
    if as_bytes:
        text = text.encode()
    expected = text.splitlines()
    lines = LazyLines(text, newlines, split_length)
    assert len(lines) == len(expected)
    assert lines.split() == expected
    start = 0
    while start < len(expected):
        start = data.draw(st.integers(start, len(expected)), label="after skipping")
        stop = data.draw(st.integers(min(start + 1, len(expected)), len(expected)))
        assert lines[start:stop] == expected[start:stop]
        start = stop
