"""The sizes and times that govern a server, in one object."""

from dataclasses import dataclass

from asyncpipe._codec import wire
from asyncpipe._engine.pacing import SLICE


@dataclass
class Settings:
    """Sizes are in bytes and times in seconds. Any thread reads the one instance, `SETTINGS`; only tests change it."""

    # The body of a request, which is a resume token. A larger token is not handed out either.
    max_resume_token_bytes: int = 4 << 20
    body_timeout: float = 30.0

    # An idle stream sends something this often, so that clients and proxies leave it open.
    heartbeat: float = wire.HEARTBEAT  # For `read_remote`.
    keep_alive: float = 15.0  # For server-sent events.

    # An interval without decisions lasts so many times what a resume token costs. A new token then only shortens a
    # restore, so it gets no more than this part of the time.
    interval_cost_ratio: float = 20.0
    # An interval with decisions ends at whichever of these comes first. Its token grows and is sent with every frame,
    # which favours short intervals. A client's state holds a token for each of them, which favours long ones.
    interval_frames: int = 128
    interval_growth_bytes: int = 2048  # Or the size of its first token, if that is more.
    interval_seconds: float = 10.0

    # If a resume token costs more than `coalesce_above`, runs are joined so that one token covers more elements. If it
    # costs more than `offload_above`, it is made on a thread, so that other streams do not wait for it.
    coalesce_above: float = SLICE / 2
    max_coalesced_bytes: int = 4 << 20
    offload_above: float = 10 * SLICE


SETTINGS = Settings()
