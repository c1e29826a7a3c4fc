"""The S3 client. s3fs turns `storage_options` into an aiobotocore client, and the requests go straight to that.

s3fs's file objects are not used, because they make a request for each block where one for the whole file will do.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, ClassVar

import s3fs  # type: ignore[import-untyped]
from botocore import exceptions as boto_errors  # type: ignore[import-untyped]

from asyncpipe._io.paths import Entry, EntryKind, File, Listings, group_by_folder, redact
from asyncpipe._io.remote.client import Response, parse_extent, range_header
from asyncpipe._io.remote.retry import StatusError, is_file_status
from asyncpipe._util.backoff import retry_after, retry_after_in_error
from asyncpipe.errors import DataError

_READ_BYTES = 1 << 20  # The most to read at once, and the length of the tail that waits for the checksum.
# Every open file holds a connection, so under the default of 10 an interleave of more files would deadlock.
_MAX_CONNECTIONS = 10_000


class S3Client:
    """The `Client` for S3, on the I/O loop. It uses only public names of s3fs."""

    uses_percent_escapes: ClassVar[bool] = False

    def __init__(self, options: dict[str, Any]) -> None:
        # botocore's retries are turned off, because they would multiply with ours.
        config = {"max_pool_connections": _MAX_CONNECTIONS, "retries": {"total_max_attempts": 1}}
        config.update(options.get("config_kwargs") or {})
        overrides = {"config_kwargs": config, "asynchronous": True, "skip_instance_cache": True, "version_aware": True}
        self._fs = s3fs.S3FileSystem(**{**options, **overrides})
        self._connection: Any = None  # The aiobotocore client, once the first request has made it.

    async def get(self, url: str, offset: int, stop: int | None = None) -> Response:
        response = await self._call("get_object", **self._object_arguments(url), **range_header(offset, stop))
        start, size = parse_extent(response.get("ContentRange"), response.get("ContentLength"))
        return Response(
            start=start,
            size=size,
            version=response.get("ETag"),
            content_encoding=response.get("ContentEncoding", ""),
            read=_CheckedBody(url, response).read,
            close=response["Body"].close,
        )

    async def look_up(self, url: str) -> File | None:
        arguments = self._object_arguments(url)
        if not arguments["Key"]:  # The URL names a bucket.
            return None
        try:
            response = await self._call("head_object", **arguments)
        except StatusError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return File(url, response["ContentLength"], response.get("ETag"))

    async def list_folder(self, folder: str, prefix: str, *, recursive: bool, timeout: float | None) -> Listings:
        bucket, folder_key, _ = self._fs.split_path(folder)
        if folder_key and not folder_key.endswith("/"):  # Older versions of s3fs drop the slash.
            folder_key += "/"
        arguments = {"Bucket": bucket, "Prefix": folder_key + prefix}
        if not recursive:
            arguments["Delimiter"] = "/"
        objects: list[Entry] = []
        while True:
            async with asyncio.timeout(timeout):
                page = await self._call("list_objects_v2", **arguments)
            if "IsTruncated" not in page:  # botocore parses any other page, such as a proxy's, as an empty listing.
                raise ConnectionError("the reply is not a listing")
            subfolders = [{"Key": common["Prefix"]} for common in page.get("CommonPrefixes", ())]
            for item in [*page.get("Contents", ()), *subfolders]:
                name = item["Key"].removeprefix(folder_key)
                objects.append(Entry(name, folder + name, EntryKind.FILE, item.get("Size"), item.get("ETag")))
            if not page["IsTruncated"]:
                break
            arguments["ContinuationToken"] = page["NextContinuationToken"]
        listings = group_by_folder(folder, objects)
        return listings if recursive else {folder: listings[folder]}

    async def upload(self, data: bytes, url: str) -> None:
        await self._call("put_object", **self._object_arguments(url), Body=data)

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()

    def _object_arguments(self, url: str) -> dict[str, str]:
        bucket, key, version = self._fs.split_path(url)
        arguments = {"Bucket": bucket, "Key": key}
        if version:
            arguments["VersionId"] = version
        return arguments

    async def _call(self, method: str, **arguments: Any) -> Any:
        """Make one request with the aiobotocore method of that name. Raises `StatusError` unless it succeeds."""
        with _translate_errors():
            self._connection = await self._fs.set_session()
            connection = await self._fs.get_s3(arguments["Bucket"])  # With `cache_regions`, each region has its own.
            response = await getattr(connection, method)(**{**self._user_arguments(connection, method), **arguments})
        metadata = response["ResponseMetadata"]
        if not is_file_status(metadata["HTTPStatusCode"]):
            if "Body" in response:
                response["Body"].close()
            raise StatusError(metadata["HTTPStatusCode"], "", retry_after(metadata["HTTPHeaders"]))
        return response

    def _user_arguments(self, connection: Any, method: str) -> dict[str, Any]:
        """The arguments from the options `s3_additional_kwargs` and `requester_pays` that `method` accepts."""
        operation = connection.meta.service_model.operation_model(connection.meta.method_to_api_mapping[method])
        accepted = operation.input_shape.members
        configured = {**self._fs.s3_additional_kwargs, **self._fs.req_kw}
        return {name: value for name, value in configured.items() if name in accepted and value is not None}


class _CheckedBody:
    """The body of one response, read by one task on the I/O loop. Its tail is held back until its checksum is checked.

    botocore checks an object's stored checksum only on the read after the last byte. A reader that knows the size never
    makes that read, and would take a corrupt object for a complete one.
    """

    def __init__(self, url: str, response: Any) -> None:
        self._url = url
        self._body = response["Body"]
        self._remaining: int | None = response.get("ContentLength")
        # Some stores send the checksum of the whole object with a part of it, and that check could only fail.
        is_whole = "ContentRange" not in response
        self._has_checksum = is_whole and any(name.startswith("Checksum") for name in response)

    async def read(self) -> bytes:
        if self._remaining == 0:
            return b""
        pieces = [await self._read_piece()]
        while pieces[-1] and self._must_read_to_end():
            pieces.append(await self._read_piece())
        return b"".join(pieces)

    def _must_read_to_end(self) -> bool:
        return self._has_checksum and self._remaining is not None and self._remaining < _READ_BYTES

    async def _read_piece(self) -> bytes:
        try:
            piece: bytes = await self._body.read(_READ_BYTES)
        except boto_errors.FlexibleChecksumError as error:
            raise DataError(
                f"{redact(self._url)}: the bytes that arrived fail the object's stored checksum ({error}); "
                "read it again, or replace it"
            ) from None
        if self._remaining is not None:
            self._remaining -= len(piece)
        return piece


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    """Turn botocore's errors into those that `Attempts` can classify."""
    try:
        yield
    except (boto_errors.NoCredentialsError, boto_errors.PartialCredentialsError) as error:
        raise PermissionError(f"{error} (a public bucket needs 'anon': True)") from None
    except boto_errors.ParamValidationError as error:
        raise ValueError(error) from None
    except boto_errors.ClientError as error:
        code = error.response["Error"].get("Code", "")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        reason = "" if code == str(status) else code  # For a response with no body, the code repeats the status.
        if code == "RequestTimeout":  # S3 sends this transient error with the status 400.
            status = HTTPStatus.REQUEST_TIMEOUT.value
        raise StatusError(status, reason, retry_after_in_error(error)) from None
