"""Serving datasets over HTTP with aiohttp: to `read_remote`, or as JSON to any client."""

from asyncpipe._util import extras

extras.require("aiohttp", "asyncpipe.service")

from asyncpipe.service.app import make_app  # noqa: E402
from asyncpipe.service.json_streams import stream_response  # noqa: E402

__all__ = ["make_app", "stream_response"]
