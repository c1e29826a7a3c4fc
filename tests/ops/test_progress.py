"""`progress`."""

import io

import asyncpipe as ap
from tests.support.helpers import outcomes, state_after


async def test_progress_shows_the_total_and_counts_on_after_a_resume():
    _, state = await state_after(ap.range(20).batch(2), 6)
    screen = io.StringIO()
    assert len(await outcomes(ap.range(20).batch(2).progress(file=screen), state=state)) == 4
    shown = screen.getvalue().split("\r")
    assert " 6/10 " in shown[1]
    assert " 10/10 " in shown[-1]
