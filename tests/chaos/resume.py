"""A leg in a process of its own: its arguments come pickled on standard input, and it answers on standard output."""

import pickle
import sys
import warnings

import asyncpipe as ap
from asyncpipe._util import clock
from tests.chaos.consumer import Consumer
from tests.chaos.plans import planned
from tests.chaos.speeds import Wild
from tests.ops.cache.support import small_caches

if __name__ == "__main__":
    where, seed, state, count, expected_warnings = pickle.load(sys.stdin.buffer)
    warnings.filterwarnings("ignore", expected_warnings, ap.PipelineWarning)
    dice, plan = planned(*where)
    speed = Wild(seed, dice.folder)
    with small_caches(), clock.injected(lambda: 0.0):  # A stall of a busy machine must not bring a warning.
        pickle.dump(Consumer(seed).run(speed.finish(plan.build(speed)), state, count), sys.stdout.buffer)
