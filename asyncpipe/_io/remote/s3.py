"""S3, through s3fs's client: one streamed request for a file, where its file objects make one for each block."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

from asyncpipe._io.globbing import Entry, Kind, Listings, as_listings
from asyncpipe._io.names import File, shown
from asyncpipe._io.remote.client import Reply, extent
from asyncpipe._io.remote.retry import Refused, is_the_file
from asyncpipe._util import backoff
from asyncpipe._util.extras import require
from asyncpipe.errors import DataError

_READ_BYTES = 1 << 20
_CONNECTIONS = 10_000  # every open file holds one, so under the default of 10 a longer cycle would wait for itself


class S3Client:
    """One attempt at each request, with the credentials and settings that s3fs makes of `storage_options`."""

    escapes: ClassVar[bool] = False

    def __init__(self, options: dict[str, Any]) -> None:
        # Retries are ours alone: the layers' counts would multiply.
        config = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config.update(options.get("config_kwargs") or {})
        ours = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True, "version_aware": True}
        self._fs = require("s3fs", "reading from S3").S3FileSystem(**{**options, **ours})
        self._fs.retries = 1

    async def get(self, url: str, offset: int) -> Reply:
        response = await self._about("get_object", url, **({"Range": f"bytes={offset}-"} if offset else {}))
        start, size = extent(response.get("ContentRange"), response.get("ContentLength"))
        read, encoding = _Body(url, response).read, response.get("ContentEncoding", "")
        return Reply(start, size, response.get("ETag"), read, response["Body"].close, encoding=encoding)

    async def look_up(self, url: str) -> File | None:
        if not self._fs.split_path(url)[1]:
            return None
        try:
            response = await self._about("head_object", url)
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise
        return File(url, response["ContentLength"], response.get("ETag"))

    async def listings(self, folder: str, prefix: str, deep: bool, timeout: float | None) -> Listings:
        bucket, key, _ = self._fs.split_path(folder)
        question = {"Bucket": bucket, "Prefix": key + prefix, **({} if deep else {"Delimiter": "/"})}
        found: list[Entry] = []
        while True:
            async with asyncio.timeout(timeout):
                page = await self._call("list_objects_v2", **question)
            if "IsTruncated" not in page:
                raise ConnectionError("the reply is not a listing")
            inner = [{"Key": common["Prefix"]} for common in page.get("CommonPrefixes", ())]
            for item in [*page.get("Contents", ()), *inner]:
                name = item["Key"].removeprefix(key)
                found.append(Entry(name, folder + name, Kind.FILE, item.get("Size"), item.get("ETag")))
            if not page["IsTruncated"]:
                break
            question["ContinuationToken"] = page["NextContinuationToken"]
        listings = as_listings(folder, found)
        return listings if deep else {folder: listings[folder]}

    async def close(self) -> None:
        if self._fs._s3 is not None:
            await self._fs._s3.close()

    async def _about(self, method: str, url: str, **arguments: str) -> Any:
        bucket, key, version = self._fs.split_path(url)
        if version:
            arguments["VersionId"] = version
        return await self._call(method, Bucket=bucket, Key=key, **arguments)

    async def _call(self, method: str, **arguments: str) -> Any:
        with _statuses():
            response = await self._fs._call_s3(method, **arguments, **self._fs.req_kw)
        details = response["ResponseMetadata"]
        if not is_the_file(details["HTTPStatusCode"]):
            if "Body" in response:
                response["Body"].close()
            raise Refused(details["HTTPStatusCode"], "", backoff.retry_after(details["HTTPHeaders"]))
        return response


class _Body:
    """botocore checks the object's stored checksum on the read after the last byte. The end is held back until then."""

    def __init__(self, url: str, response: Any) -> None:
        self._url, self._body = url, response["Body"]
        self._left: int | None = response.get("ContentLength")
        whole = "ContentRange" not in response  # some stores send the whole object's checksum with a part of it
        self._checked = whole and any(name.startswith("Checksum") for name in response)

    async def read(self) -> bytes:
        if self._left == 0:
            return b""
        pieces = [await self._piece()]
        while self._checked and self._left is not None and self._left < _READ_BYTES and pieces[-1]:
            pieces.append(await self._piece())
        return b"".join(pieces)

    async def _piece(self) -> bytes:
        try:
            piece: bytes = await self._body.read(_READ_BYTES)
        except Exception as error:
            if type(error).__name__ != "FlexibleChecksumError":
                raise
            problem = (
                f"the bytes that arrived fail the object's stored checksum ({error}); read it again, or replace it"
            )
            raise DataError(f"{shown(self._url)}: {problem}") from None
        if self._left is not None:
            self._left -= len(piece)
        return piece


@contextlib.contextmanager
def _statuses() -> Iterator[None]:
    """s3fs turns an error reply into an `OSError` whose cause has the status."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
            raise PermissionError(f"{error} (a public bucket needs 'anon': True)") from None
        if type(error).__name__ == "ParamValidationError":
            raise ValueError(error) from None
        response = getattr(error.__cause__, "response", None)
        if not isinstance(response, dict):
            raise
        code, status = response["Error"].get("Code", ""), response["ResponseMetadata"]["HTTPStatusCode"]
        reason = "" if code == str(status) else code
        raise Refused(
            408 if code == "RequestTimeout" else status, reason, backoff.retry_after_in_error(error)
        ) from None
