"""`read_remote`: its signature, docstring and argument checks."""

from typing import Any
from urllib.parse import urlsplit

from asyncpipe import _checks as checks
from asyncpipe._util import extras
from asyncpipe.dataset import Dataset


def read_remote(
    url: str, *, token: str | None = None, shard: tuple[int, int] | None = None, reconnect_timeout: float = 30.0
) -> Dataset[Any]:
    """The elements of a dataset that `asyncpipe.service` or `asyncpipe serve` serves. Needs aiohttp.

    After a cut or a restart of the server it reconnects by itself, and no element is lost or repeated. An element that
    fails on the server fails here, in its place.

    Args:
        url: Ends in `/datasets/NAME`.
        token: The service's, if it has one.
        shard: `(num_shards, index)`. The server computes and sends only that part.
        reconnect_timeout: Seconds to keep trying while the server is away or full.

    >>> ap.read_remote("http://127.0.0.1:8080/datasets/train", shard=(4, 0)).batch(32)
    Dataset(read_remote(train).batch(32))
    """
    from asyncpipe._codec import wire
    from asyncpipe._sources.service_client.stage import ReadRemote, RemoteShard

    address, part = _checked_url(url), _checked_shard(shard)
    patience = checks.seconds("reconnect_timeout", reconnect_timeout, zero=True)
    secret = wire.checked_token(token)
    extras.require("aiohttp", "read_remote")
    name = urlsplit(address).path.rpartition("/")[2]
    node = ReadRemote(address, secret, part, patience, name=f"read_remote({name})")
    return Dataset(node if part is None else RemoteShard(node, *part, name=node.name))


def _checked_url(url: Any) -> str:
    from asyncpipe._io.names import is_http, shown

    if not isinstance(url, str) and type(url).__name__ != "URL":  # yarl's, which aiohttp hands out
        raise TypeError(f"url must be a str, not {type(url).__name__}")
    address = str(url)
    try:
        parts = urlsplit(address)
        usable = is_http(address) and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        seen = shown(address).rpartition("@")[2].partition("?")[0]
        raise ValueError(f"url must be like http://HOST:PORT/datasets/NAME, not {seen!r}")
    if parts.username is not None or parts.query:
        raise ValueError("url must have no credentials and no query; use the arguments token and shard")
    return address


def _checked_shard(shard: Any) -> tuple[int, int] | None:
    if shard is None:
        return None
    if not isinstance(shard, (tuple, list)):
        raise TypeError(f"shard must be a pair (num_shards, index) or None, not {type(shard).__name__}")
    if len(shard) != 2:
        raise ValueError(f"shard must be a pair (num_shards, index), not {len(shard)} values")
    count, index = checks.integer("shard's num_shards", shard[0], 1), checks.integer("shard's index", shard[1], 0)
    if index >= count:
        raise ValueError(f"shard's index must be below its num_shards ({count}), not {index}")
    from asyncpipe._codec import wire

    if count > wire.MAX_SHARDS:
        raise ValueError(f"shard's num_shards must be at most {wire.MAX_SHARDS}, not {count}")
    return count, index
