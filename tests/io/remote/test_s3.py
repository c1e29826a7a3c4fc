"""Reading from S3: listings, versions, retries, checksums and the options that reach each request."""

import base64
import traceback
import zlib
from functools import partial

import pytest
from aiohttp import web

import asyncpipe as ap
from asyncpipe._checkpoint.envelope import unseal
from asyncpipe._io.remote import retry, s3
from tests.support.http_server import cut, s3_options, send, wait_for_idle_io_loop
from tests.support.sample_files import COMPRESS, outcomes, parquet, sample, state_after, with_error_types

pytestmark = pytest.mark.usefixtures("remote", "_loopback_only")


@pytest.mark.parametrize("kind", ["csv", "tfrecord", "parquet"])
def test_reads_and_resumes(bucket, kind):
    put, options = bucket
    read, data, records = sample(kind, 100)
    dataset = read(put(f"é [{kind}]", COMPRESS["zstd"](data) if kind == "csv" else data), storage_options=options)
    assert list(dataset) == records
    for count in (40, 100):
        state = state_after(dataset, count)
        assert "SECRET" not in repr(unseal(state))
        assert outcomes(dataset, state) == records[count:]


def test_a_paged_listing_and_a_cycle_longer_than_the_usual_pool(bucket):
    put, options = bucket
    urls = [put(f"many/{number:02}.txt", b"%d\n" % number) for number in range(12)]
    put("many/folder.txt/", b"")
    deep = put("many/deep/x.txt", b"")
    assert put.client.list_objects_v2(Bucket="data", Prefix="many/")["IsTruncated"]
    files = ap.list_files("s3://data/many/*.txt", storage_options=options)
    assert list(files) == list(ap.list_files("s3://data/many/{00..11}.txt", storage_options=options)) == urls
    assert list(ap.list_files("s3://data/many/**/*.txt", storage_options=options)) == [*urls, deep]
    lines = files.interleave(lambda url: ap.read_text(url, storage_options=options), 12, num_parallel_calls=12)
    assert list(lines) == list(map(str, range(12)))
    late = put("many/late.txt", b"")
    assert list(files) == [*urls, late]


def test_what_is_missing(bucket):
    put, options = bucket
    urls = ["s3://data/no", "s3://no-bucket/a", "s3://data/no*", put("there", b"x\n")]
    assert with_error_types(outcomes(ap.read_text(urls, storage_options=options))) == [FileNotFoundError] * 3 + ["x"]
    with pytest.raises(FileNotFoundError, match="s3://data/no"):
        list(ap.list_files("s3://data/no", storage_options=options))


# A GET from S3 is a plain HTTP request, so the tests that need faults use the web server in its place.
def test_cuts_and_throttling(server):
    server.add("data/a", b"0123456789\n" * 100)
    server.faults += [503, cut(100), 429, cut(100)]
    assert list(ap.read_text("s3://data/a", storage_options=s3_options(server.url))) == ["0123456789"] * 100
    assert server.offsets() == [0, 0, 100, 100, 200]


def test_an_object_that_changes_in_mid_read(server):
    server.add("data/a", b"a\nb\n")
    server.faults.append(cut(2, then=lambda: server.add("data/a", b"c\nd\n")))
    assert with_error_types(outcomes(ap.read_text("s3://data/a", storage_options=s3_options(server.url)))) == [
        "a",
        ap.DataError,
    ]


def test_a_refusal_shows_no_credentials(server):
    server.faults.append(403)
    with pytest.raises(PermissionError, match="s3://data/a") as raised:
        list(ap.read_text("s3://data/a", storage_options=s3_options(server.url)))
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


def test_a_version_id_names_that_version(bucket):
    put, options = bucket
    put.client.create_bucket(Bucket="versions")
    put.client.put_bucket_versioning(Bucket="versions", VersioningConfiguration={"Status": "Enabled"})
    old, _ = (
        put.client.put_object(Bucket="versions", Key="a", Body=body)["VersionId"] for body in (b"1\n2\n", b"new\n")
    )
    dataset = ap.read_text(f"s3://versions/a?versionId={old}", storage_options=options)
    assert list(dataset) == ["1", "2"]
    assert outcomes(dataset, state_after(dataset, 1)) == ["2"]
    assert list(ap.read_text("s3://versions/*", storage_options=options)) == ["new"]


def test_a_table(bucket):
    put, options = bucket
    for name in ("day=1/a", "day=2/a", "_SUCCESS"):
        put(f"table.parquet/{name}", parquet([{"x": 0}]))
    rows = ap.read_parquet(["s3://data/table.parquet", "s3://data/table.parquet/day=2/a"], storage_options=options)
    assert list(rows) == [{"x": 0, "day": 1}, {"x": 0, "day": 2}, {"x": 0}]


@pytest.mark.parametrize("pattern", ["*/part", "**/part"])
def test_a_listing_that_fails_anywhere_is_tried_again_or_raised(bucket, monkeypatch, pattern):
    put, options = bucket
    for day in range(7):
        put(f"days/{day}/part", b"%d" % day)
    call = s3.S3Client._call
    faults = []

    async def failing(self, method, **arguments):
        if faults and (arguments.get("Prefix", "").startswith("days/3") or "ContinuationToken" in arguments):
            raise faults.pop()
        return await call(self, method, **arguments)

    monkeypatch.setattr(s3.S3Client, "_call", failing)
    dataset = ap.read_text(f"s3://data/days/{pattern}", storage_options={**options, "max_retries": 2})
    faults += [retry.StatusError(503, "SlowDown")] * 2
    assert list(dataset) == list("0123456")
    assert not faults
    faults.append(retry.StatusError(403, "AccessDenied"))
    assert with_error_types(outcomes(dataset)) == [PermissionError]


def test_braces_and_tables_need_no_listing(server):
    server.missing = 403
    for number in range(2):
        server.add(f"data/[v1]/a-{number}", parquet([{"x": number}]))
    pattern = "s3://data/[v1]/a-{0..1}"
    options = s3_options(server.url)
    assert len(list(ap.list_files(pattern, storage_options=options))) == 2
    assert list(ap.read_parquet(pattern, storage_options=options)) == [{"x": 0}, {"x": 1}]
    assert with_error_types(outcomes(ap.read_text("s3://data/*", storage_options=options))) == [PermissionError]


@pytest.mark.parametrize("lines", [3, 400_000])
@pytest.mark.parametrize("intact", [True, False])
def test_a_stored_checksum_is_checked_before_the_end_is_given(server, lines, intact):
    async def with_checksum(request, response, data):
        response.headers["x-amz-checksum-crc32"] = base64.b64encode(zlib.crc32(data).to_bytes(4)).decode()
        await send(request, response, data if intact else data.replace(b"100", b"900", 1))

    server.add("data/a", b"price 100\n" * lines)
    server.faults.append(with_checksum)
    found = outcomes(ap.read_text("s3://data/a", storage_options=s3_options(server.url)))
    if intact:
        assert found == ["price 100"] * lines
    else:
        assert isinstance(found[-1], ap.DataError) and "stored checksum" in str(found[-1])
        assert len(found) == 1 or 100_000 < len(found) < lines


def test_a_202_and_a_content_encoding(server):
    async def encoded(request, response, data):
        response.headers["Content-Encoding"] = "gzip"
        await send(request, response, data)

    server.add("data/a", COMPRESS["gzip"](b"abcd"))
    server.faults += [202, encoded]
    dataset = ap.read_fixed_length("s3://data/a", 2, compression=None, storage_options=s3_options(server.url))
    assert list(dataset) == [b"ab", b"cd"]


def test_a_pass_keeps_one_client_however_slow_its_consumer(server, monkeypatch):
    clients = []
    initialize = s3.S3Client.__init__

    def recording_init(client, options):
        clients.append(client)
        initialize(client, options)

    monkeypatch.setattr(s3.S3Client, "__init__", recording_init)
    monkeypatch.setattr(retry.TIMING, "client_linger", 0)
    for number in range(3):
        server.add(f"data/{number}", b"x")
    urls = ap.from_items([f"s3://data/{number}" for number in range(3)])
    lines = urls.flat_map(partial(ap.read_text, storage_options=s3_options(server.url)))
    for _ in lines.with_options(max_run_length=1):
        wait_for_idle_io_loop()  # A client that the pass did not keep open would have closed by now.
    assert len(clients) == 1


def test_options_for_requests_are_sent_with_those_that_accept_them(server):
    # A GET accepts no ACL, and botocore would refuse the request if it were given one.
    extra = {"ExpectedBucketOwner": "123", "ACL": "private"}
    options = {**s3_options(server.url), "requester_pays": True, "s3_additional_kwargs": extra}
    server.add("data/a", b"x")
    assert list(ap.list_files("s3://data/a", storage_options=options)) == ["s3://data/a"]
    assert list(ap.read_text("s3://data/a", storage_options=options)) == ["x"]
    assert [request.method for request in server.requests] == ["HEAD", "GET"]
    for request in server.requests:
        assert request.headers["x-amz-request-payer"] == "requester"
        assert request.headers["x-amz-expected-bucket-owner"] == "123"


def test_s3s_own_request_timeout_is_retried(server):
    async def request_timeout(request, response, data):
        return web.Response(status=400, text="<Error><Code>RequestTimeout</Code></Error>")

    server.add("data/a", b"x")
    server.faults.append(request_timeout)
    assert list(ap.read_text("s3://data/a", storage_options=s3_options(server.url))) == ["x"]
