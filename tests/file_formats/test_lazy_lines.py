from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from asyncpipe._formats import lazy_lines


@given(st.text("ab\n", min_size=1, max_size=60), st.booleans(), st.integers(0, 9), st.data())
def test_lines_cut_a_few_at_a_time_are_those_of_the_text(text, as_bytes, stretch, data):
    ends, text = text.count("\n"), text.encode() if as_bytes else text
    expected, lines, start = text.splitlines(), lazy_lines.LazyLines(text, ends), 0
    assert (len(lines), lines.split()) == (len(expected), expected)
    with mock.patch.object(lazy_lines, "_STRETCH", stretch):
        while start < len(expected):
            start = data.draw(st.integers(start, len(expected)), label="after skipping")
            stop = data.draw(st.integers(min(start + 1, len(expected)), len(expected)))
            assert lines[start:stop] == expected[start:stop]
            start = stop
