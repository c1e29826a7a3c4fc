"""Serving datasets over HTTP with aiohttp: to `read_remote`, or as JSON to any client."""

# Only the names in `__all__` are public. To learn how it works, read the modules in the order in which a request meets
# them: `app` has the routes, `request` parses what the client sent, `resume_tokens` says where the pass starts, `runs`
# reads the pass, and `sender` writes it out. A *stream* is one response that carries one pass. The client is in
# `_sources/service_client`, and the messages between the two are in `_codec/wire.py`.

from asyncpipe._util import extras

extras.require("aiohttp", "asyncpipe.service")

from asyncpipe.service.app import make_app  # noqa: E402
from asyncpipe.service.json_streams import stream_response  # noqa: E402

__all__ = ["make_app", "stream_response"]
