"""What the two optimisers share."""

from collections.abc import Generator
from typing import Literal, NamedTuple

Reason = Literal["cpu_budget", "gil", "ram_budget", "good_enough", "no_gain", "maximum", "step_limit"]

# An optimiser yields between steps, so that a caller on an event loop can let others run, and returns the settings.
Search = Generator[None, None, tuple[list[float], Reason]]

# Up to this value a setting moves in fixed steps, and beyond it by factors: waiting work wants thousands of calls.
SMALL = 8


class Goal(NamedTuple):
    cpu_budget: float
    ram_budget: float
    good_enough: float  # an output time that need not be beaten
