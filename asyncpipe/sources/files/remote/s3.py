"""S3, through s3fs's client: one streamed request for a file, where its file objects make one for each block."""

import contextlib
from collections.abc import Iterator
from typing import Any

from asyncpipe.extras import require
from asyncpipe.sources.files.names import File
from asyncpipe.sources.files.remote.client import Reply, extent
from asyncpipe.sources.files.remote.retry import Refused

_READ_BYTES = 1 << 20
_CONNECTIONS = 10_000  # every open file holds one, so under the default of 10 a longer cycle would wait for itself


class S3Client:
    def __init__(self, options: dict[str, Any]) -> None:
        # Retries are ours alone: the layers' counts would multiply.
        config = {"max_pool_connections": _CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config.update(options.get("config_kwargs") or {})
        settings = {**options, "config_kwargs": config, "asynchronous": True, "skip_instance_cache": True}
        self._fs = require("s3fs", "reading from S3").S3FileSystem(**settings)
        self._fs.retries = 1

    async def get(self, url: str, offset: int) -> Reply:
        response = await self._call("get_object", url, **({"Range": f"bytes={offset}-"} if offset else {}))
        body = response["Body"]
        start, size = extent(response.get("ContentRange"), response.get("ContentLength"))
        return Reply(start, size, response.get("ETag"), lambda: body.read(_READ_BYTES), body.close)

    async def look_up(self, url: str) -> File | None:
        if not self._fs.split_path(url)[1]:
            return None
        try:
            response = await self._call("head_object", url)
        except Refused as refusal:
            if refusal.status == 404:
                return None
            raise
        return File(url, response["ContentLength"], response.get("ETag"))

    async def glob(self, pattern: str) -> list[File]:
        scheme, _, path = pattern.partition("://")
        self._fs.invalidate_cache()
        with _statuses():
            found = await self._fs._glob(path, detail=True)
        return [
            File(f"{scheme}://{key}", details["size"], details.get("ETag"))
            for key, details in found.items()
            if details["type"] == "file" and not key.endswith("/")  # consoles make such keys to stand for folders
        ]

    async def close(self) -> None:
        if self._fs._s3 is not None:
            await self._fs._s3.close()

    async def _call(self, method: str, url: str, **arguments: str) -> Any:
        bucket, key, version = self._fs.split_path(url)
        if version:
            arguments["VersionId"] = version
        with _statuses():
            return await self._fs._call_s3(method, Bucket=bucket, Key=key, **arguments, **self._fs.req_kw)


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
        raise Refused(408 if code == "RequestTimeout" else status, "" if code == str(status) else code) from None
