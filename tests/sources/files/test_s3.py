import logging
import traceback

import boto3
import pytest
from moto.server import ThreadedMotoServer

import asyncpipe as ap
from asyncpipe.storage.state import unseal
from tests.sources.files.samples import COMPRESS, outcomes, sample, shapes, state_after
from tests.sources.files.server import cut

pytestmark = pytest.mark.usefixtures("remote")


def options_for(endpoint):
    return {
        "key": "SECRETKEY",
        "secret": "SECRET",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "us-east-1"},
    }


@pytest.fixture(scope="module", autouse=True)
def _loopback_only():
    """Without these, a client may ask a cloud's metadata address for credentials or its region."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULTS_MODE", "legacy")
        patch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "5")  # so that listings have pages
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        yield


@pytest.fixture(scope="module")
def bucket(_loopback_only):
    moto = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    moto.start()
    endpoint = "http://{}:{}".format(*moto.get_host_and_port())
    s3 = boto3.client("s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b")
    s3.create_bucket(Bucket="data")

    def put(key, data):
        s3.put_object(Bucket="data", Key=key, Body=data)
        return f"s3://data/{key}"

    put.client = s3
    yield put, options_for(endpoint)
    s3.close()
    moto.stop()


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
    assert shapes(outcomes(ap.read_text(urls, storage_options=options))) == [FileNotFoundError] * 3 + ["x"]
    with pytest.raises(FileNotFoundError, match="s3://data/no"):
        list(ap.list_files("s3://data/no", storage_options=options))


# To a GET, the misbehaving web server is as good as S3.
def test_cuts_and_throttling(server):
    server.add("data/a", b"0123456789\n" * 100)
    server.faults += [503, cut(100), 429, cut(100)]
    assert list(ap.read_text("s3://data/a", storage_options=options_for(server.url))) == ["0123456789"] * 100
    assert server.offsets() == [0, 0, 100, 100, 200]


def test_an_object_that_changes_in_mid_read(server):
    server.add("data/a", b"a\nb\n")
    server.faults.append(cut(2, then=lambda: server.add("data/a", b"c\nd\n")))
    assert shapes(outcomes(ap.read_text("s3://data/a", storage_options=options_for(server.url)))) == ["a", ap.DataError]


def test_a_refusal_shows_no_credentials(server):
    server.faults.append(403)
    with pytest.raises(PermissionError, match="s3://data/a") as raised:
        list(ap.read_text("s3://data/a", storage_options=options_for(server.url)))
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
