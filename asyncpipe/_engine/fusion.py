"""Takes each element through a chain of cheap inline maps, and a filter after them, in one loop.

Only the plain case is fused. At a failure or an awaitable every stage is left as if it had worked by itself, and the
one concerned is handed that outcome.
"""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING, Any

from asyncpipe._engine.failures import RunWithFailures, same_run_type
from asyncpipe._engine.loops import loop
from asyncpipe._engine.pace import INLINE_REMEDY, fitting, warn_if_blocking
from asyncpipe._engine.session import SLICE

if TYPE_CHECKING:
    from asyncpipe._engine.calls import Calls

LONGEST = 8


def chain_to(last: Calls) -> list[Calls]:
    """The stages whose functions can now be called in one loop, in order, ending with `last`."""
    chain, now = list["Calls"](), perf_counter()
    link: Calls | None = last
    while link is not None and len(chain) < LONGEST and link.caller.pace.fusible(now) and link.caller.plain:
        chain.insert(0, link)
        link = None if link.held or link.tracked.port.ended else link.tracked.port.stage.inline_calls
    return chain


async def run(chain: list[Calls], n: int, *, sifts: bool) -> tuple[int, list[Any]]:
    """For how many of up to `n` inputs all the calls went plainly, and what came of those."""
    first, paces = chain[0], [link.caller.pace for link in chain]
    each, asked = sum(pace.each for pace in paces), perf_counter()
    for link in chain[:0:-1]:
        link.tracked.at(link.position)
        n = link.tracked.port.bypass(n)
    n = min(n, fitting(each))
    arguments = await first.in_hand(n)

    started, results = perf_counter(), list[Any]()
    done, last_step, inputs, odd = loop(len(chain), sifts=sifts)(
        [] if type(arguments) is RunWithFailures else arguments if len(arguments) <= n else arguments[:n],
        0,
        min(pace.step for pace in paces),
        started,
        started + SLICE,
        results,
        first.context.caught,
        *[link.caller.fn for link in chain],
    )
    seconds = perf_counter() - started
    warn_if_blocking([link.context for link in chain], last_step, INLINE_REMEDY)

    # The functions before an odd outcome have had one more argument, whose result waits where that outcome does.
    stopped_at = odd[0] if odd else 0
    ended = started
    for at, link in enumerate(chain):
        if at:
            link.tracked.bypassed(done + (at <= stopped_at), inputs[at], asked, ended)
        link.position += done + (at < stopped_at)
        share = paces[at].each / each
        ended += seconds * share
        paces[at].fused(done, seconds, share)
    first.held = same_run_type(arguments, arguments[done + bool(stopped_at) :])
    if odd:
        chain[stopped_at].caller.resume_with(odd[1])
        if stopped_at:
            chain[stopped_at].held = [inputs[stopped_at]]
    return done, results
