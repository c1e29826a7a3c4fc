"""Reading over HTTP: retries, resumed downloads, timeouts, content encodings, listings and credentials."""

import asyncio
import functools
import subprocess
import sys
import threading
import traceback

import fsspec.asyn
import pytest
from aiohttp import web

import asyncpipe as ap
from asyncpipe._checkpoint.envelope import unseal
from asyncpipe._io.remote import transfer
from asyncpipe._io.remote.client import run_on_io_loop
from tests.support.helpers import until
from tests.support.http_server import HANG_TIMEOUT, Server, cut, send, stall, wait_for_clients_to_close
from tests.support.sample_files import COMPRESS, KINDS, outcomes, sample, state_after, with_error_types

LINES = [f"line {number:04}" for number in range(1000)]
DATA = "".join(line + "\n" for line in LINES).encode()
GZIP = COMPRESS["gzip"]
IDLE_TIMEOUT = 1000  # Seconds, so many that only `advance_io_clock` can make them pass.
TIMEOUT_OPTIONS = {"idle_timeout": IDLE_TIMEOUT, "max_retries": 0}


@pytest.fixture
def advance_io_clock(remote):
    """`advance_io_clock(seconds, when=...)` moves the I/O loop's clock forward, at a moment when `when()` is true."""
    loop = fsspec.asyn.get_loop()
    if not isinstance(loop, asyncio.BaseEventLoop):
        pytest.skip("uvloop's clock cannot be moved")
    real_time = loop.time
    skipped = 0

    async def advance(seconds, when):
        nonlocal skipped
        await until(when, HANG_TIMEOUT)
        skipped += seconds

    loop.time = lambda: real_time() + skipped
    yield lambda seconds, when=lambda: True: run_on_io_loop(advance(seconds, when)).result()
    try:
        wait_for_clients_to_close()  # Their timers would be far in the future once the clock is put back.
    finally:
        del loop.time


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_survives_cuts_and_resumes(server, kind, ranges):
    read, data, records = sample(kind, 200)
    server.ranges = ranges
    dataset = read(server.add("a", data))
    server.faults += [cut(100), 503, cut(333)]
    assert list(dataset) == records
    for count in (77, 200):
        assert outcomes(dataset, state_after(dataset, count)) == records[count:]


def test_a_file_costs_one_request(server):
    assert list(ap.read_text(server.add("a b é.gz", COMPRESS["gzip"](DATA)))) == LINES
    assert list(ap.read_text(server.add("empty", b""))) == []
    assert len(server.requests) == 2


def test_a_cut_body_is_continued_from_its_byte_however_often(server):
    server.faults += [cut(500)] * 19
    assert list(ap.read_text(server.add("a", DATA), storage_options={"max_retries": 1})) == LINES
    assert server.offsets() == list(range(0, 10_000, 500))


def test_restoring_asks_for_the_rest_only(server):
    dataset = ap.read_text(server.add("a", DATA * 200)).skip(199_000)
    state = state_after(dataset, 1)
    server.requests.clear()
    assert outcomes(dataset, state) == LINES[1:]
    (offset,) = server.offsets()
    assert offset > 1_500_000


@pytest.mark.parametrize("status", [202, 408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524])
def test_a_transient_status_is_retried(server, status):
    server.faults += [status] * 3
    assert list(ap.read_text(server.add("a", DATA))) == LINES


@pytest.mark.parametrize(("header", "pause"), [("7", 7), ("86400", 120)])
def test_retry_after_is_obeyed_up_to_two_minutes(server, retry_pauses, header, pause):
    async def busy(request, response, data):
        return web.Response(status=429, headers={"Retry-After": header})

    server.faults.append(busy)
    assert list(ap.read_text(server.add("a", DATA))) == LINES
    assert retry_pauses == [pause]


@pytest.mark.parametrize(
    ("status", "error"),
    [(404, FileNotFoundError), (403, PermissionError), (400, OSError), (203, OSError), (204, OSError)],
)
def test_a_permanent_status_is_not_retried(server, status, error):
    server.faults.append(status)
    urls = [server.add("a", DATA), server.add("b", b"next\n")]
    assert with_error_types(outcomes(ap.read_text(urls))) == [error, "next"]


def test_an_outage_is_an_error_and_the_state_tries_again(server):
    dataset = ap.read_text(server.add("a", DATA), storage_options={"max_retries": 2})
    server.faults += [cut(55), 503, 503]
    with dataset.open() as iterator:
        assert [next(iterator) for _ in range(5)] == LINES[:5]
        with pytest.raises(ConnectionError, match="/a, byte 55: the server answered 503.*3 attempts"):
            next(iterator)
        state = iterator.save()
    assert outcomes(dataset, state) == LINES[5:]


@pytest.mark.parametrize(
    ("new", "tags", "ranges"),
    [(DATA.upper(), True, True), (DATA + b"more\n", False, True), (DATA.upper(), False, False), (b"", False, True)],
    ids=["tag", "size", "contents", "shorter"],
)
def test_an_object_that_changes_in_mid_read(server, new, tags, ranges):
    server.tags = tags
    server.ranges = ranges
    server.faults.append(cut(55, then=lambda: server.add("a", new)))
    found = outcomes(ap.read_text(server.add("a", DATA)))
    assert with_error_types(found) == [*LINES[:5], ap.DataError]
    assert "changed" in str(found[-1])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("new", [DATA + b"more\n", b"less\n"], ids=["longer", "shorter"])
def test_an_object_of_another_size_is_refused_on_restore(server, new, shuffled):
    dataset = ap.read_text([server.add("first", b"a\nb\n"), server.add("second", DATA)])
    dataset = dataset.shuffle(50, seed=0) if shuffled else dataset
    state = state_after(dataset, 10)
    server.add("second", new)
    with pytest.raises(ap.CheckpointError, match="/second"):
        outcomes(dataset, state)


def test_a_server_that_gives_short_ranges(server):
    async def short(request, response, data):
        start = len(DATA) - len(data)
        headers = {"Content-Range": f"bytes {start}-{start + 99}/{len(DATA)}"}
        return web.Response(status=206, body=data[:100], headers=headers)

    server.faults += [cut(10), short, short]
    assert list(ap.read_text(server.add("a", DATA))) == LINES
    assert server.offsets() == [0, 10, 110, 210]


def test_a_cut_chunked_body_is_no_short_read(server):
    async def chunked(request, response, data):
        response.content_length = None
        await cut(55)(request, response, data)

    server.faults.append(chunked)
    assert list(ap.read_text(server.add("a", DATA))) == LINES


def test_a_content_encoding_is_a_compression(server):
    async def encoded(request, response, data):
        response.headers["Content-Encoding"] = "gzip"
        await cut(len(data) // 2)(request, response, data)

    server.faults += [encoded, encoded]
    assert list(ap.read_text(server.add("a.txt", COMPRESS["gzip"](DATA)))) == LINES


def encoded_as(coding):
    async def encoded(request, response, data):
        response.headers["Content-Encoding"] = coding
        await send(request, response, data)

    return encoded


@pytest.mark.parametrize(
    ("name", "coding", "pack", "compression"),
    [
        ("a", "gzip", GZIP, None),
        ("a.gz", "GZIP", GZIP, "auto"),
        ("a.gz", "x-gzip", GZIP, "gzip"),
        ("a.gz", "gzip", lambda data: GZIP(GZIP(data)), "auto"),
        ("a.gz", "gzip", lambda data: GZIP(GZIP(data)), "gzip"),
        ("a", "gzip", lambda data: GZIP(COMPRESS["xz"](data)), "xz"),
        ("a", "deflate, zstd", lambda data: COMPRESS["zstd"](COMPRESS["zlib"](data)), None),
        ("a", "gzip", bytes, None),
        ("a", "utf-8", bytes, "auto"),
    ],
)
def test_a_content_encoding_is_undone_whatever_compression_says(server, name, coding, pack, compression):
    data = bytes(range(1, 251)) * 2000
    server.faults += [encoded_as(coding)] * 9
    dataset = ap.read_fixed_length(server.add(name, pack(data)), 1000, compression=compression)
    assert b"".join(dataset) == data
    assert b"".join(outcomes(dataset, state_after(dataset, 400))) == data[400_000:]


@pytest.mark.parametrize(("read", "coding"), [(ap.read_text, "br"), (ap.read_parquet, "gzip")])
def test_a_content_encoding_that_cannot_be_undone_is_named(server, read, coding):
    server.faults.append(encoded_as(coding))
    with pytest.raises(ap.DataError, match="Content-Encoding"):
        list(read(server.add("a", GZIP(DATA))))


def test_a_partial_response_of_unknown_total_size_is_not_taken_for_the_whole_file(server):
    async def part(request, response, data):
        return web.Response(status=206, body=data[:100], headers={"Content-Range": "bytes 0-99/*"})

    server.faults.append(part)
    assert list(ap.read_text(server.add("a", DATA))) == LINES


@pytest.mark.parametrize(
    ("location", "sent"),
    [("/a?n=UTF-8%27%27a&k=a%2Fb%7e", "/a?n=UTF-8%27%27a&k=a%2Fb%7e"), ("/a?é b", "/a?%C3%A9%20b")],
)
def test_a_redirect_is_followed_as_it_was_written(server, location, sent):
    async def redirect(request, response, data):
        return web.Response(status=302, headers={"Location": location})

    server.add("a", DATA)
    server.faults.append(redirect)
    assert list(ap.read_text(server.add("first", b""))) == LINES
    assert server.requests[-1].raw_path == sent


@pytest.mark.parametrize("bypass", [None, "no_proxy", "trust_env"])
def test_the_proxy_variables_are_obeyed_and_netrc_is_not_read(server, monkeypatch, write, bypass):
    proxy = Server()
    try:
        proxy.add("a", b"by proxy")
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ann:pw@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if bypass == "no_proxy" else "")
        monkeypatch.setenv("NETRC", str(write("default login bo password secret")))
        options = {"client_kwargs": {"trust_env": False}} if bypass == "trust_env" else {}
        assert list(ap.read_text(server.add("a", b"direct"), storage_options=options)) == [
            "direct" if bypass else "by proxy"
        ]
    finally:
        proxy.close()
    (request,) = server.requests + proxy.requests
    assert "Authorization" not in request.headers
    assert request.headers.get("Proxy-Authorization") == (None if bypass else "Basic YW5uOnB3")


def test_a_slow_download_does_not_time_out(server, advance_io_clock):
    acknowledgements = asyncio.Queue()

    async def line_by_line(request, response, data):
        await response.prepare(request)
        for line in data.splitlines(keepends=True):
            await response.write(line)
            await acknowledgements.get()

    server.faults.append(line_by_line)
    lines = []
    for line in ap.read_text(server.add("a", DATA[:100]), storage_options=TIMEOUT_OPTIONS):
        lines.append(line)
        advance_io_clock(0.6 * IDLE_TIMEOUT)
        server.run(acknowledgements.put(None))
    assert lines == LINES[:10]


def test_silence_times_out(server, advance_io_clock):
    server.faults.append(stall(25))
    with ap.read_text(server.add("a", DATA), storage_options=TIMEOUT_OPTIONS).open() as lines:
        assert [next(lines), next(lines)] == LINES[:2]
        advance_io_clock(IDLE_TIMEOUT)
        with pytest.raises(TimeoutError, match="went silent"):
            next(lines)
        assert list(lines) == []


def test_a_consumer_may_pause_and_the_download_pauses_too(server, advance_io_clock, monkeypatch):
    mebibyte = 1 << 20
    sent = []
    full_queues = set()
    put = transfer._ReadAheadQueue.put

    async def counted(request, response, data):
        await response.prepare(request)
        for at in range(0, len(data), mebibyte):
            await response.write(data[at : at + mebibyte])
            sent.append(at)

    async def watched_put(queue, piece):
        # `put` suspends only while the queue is full, so only then can another task see the queue in the set.
        full_queues.add(queue)
        await put(queue, piece)
        full_queues.remove(queue)

    monkeypatch.setattr(transfer._ReadAheadQueue, "put", watched_put)
    server.faults.append(counted)
    url = server.add("a", bytes(96 * mebibyte))
    with ap.read_fixed_length(url, mebibyte, storage_options=TIMEOUT_OPTIONS).open() as blocks:
        next(blocks)
        advance_io_clock(2 * IDLE_TIMEOUT, when=lambda: full_queues)
        assert len(sent) < 64  # The sockets' buffers hold several mebibytes too.
        assert sum(1 for _ in blocks) == 95


async def test_lines_come_as_they_arrive_and_closing_hangs_up(server):
    disconnected = threading.Event()
    server.faults.append(stall(25, disconnected))
    async with ap.read_text(server.add("a", DATA)).open() as lines:
        assert [await anext(lines), await anext(lines)] == LINES[:2]
    await until(disconnected.is_set, HANG_TIMEOUT)


def test_a_long_cycle_has_all_its_requests_open_at_once(server):
    all_requests = asyncio.Barrier(120)

    async def together(request, response, data):
        await all_requests.wait()
        await send(request, response, data)

    server.faults += [together] * 120
    urls = [server.add(f"{number}", b"%d\n" % number) for number in range(120)]
    lines = ap.from_items(urls).interleave(ap.read_text, 120, num_parallel_calls=120)
    assert list(lines) == list(map(str, range(120)))


def test_listing(server):
    urls = [server.add(f"data/{name}", name.encode()) for name in ("s-09.txt", "s-10.txt", "t.csv")]
    assert list(ap.list_files(f"{server.url}/data/s-{{09..10}}.txt")) == urls[:2]
    assert list(ap.list_files(f"{urls[2]}?v=1")) == [f"{urls[2]}?v=1"]
    server.faults.append(503)
    assert list(ap.list_files(f"{server.url}/data/*.txt")) == urls[:2]
    assert list(ap.read_text(f"{server.url}/data/s-{{09..10}}.txt?v=1")) == ["s-09.txt", "s-10.txt"]
    for pattern in ("data/s-{09..11}.txt", "data/*.no", "no/*"):
        with pytest.raises(FileNotFoundError):
            list(ap.list_files(f"{server.url}/{pattern}"))


def test_a_listed_object_of_another_size_is_refused_on_restore(server):
    files = ap.list_files([server.add("a", b"1\n"), server.add("b", b"2\n")])
    state = state_after(files, 1)
    server.add("b", b"2\n3\n")
    with pytest.raises(ap.CheckpointError, match="/b has another size"):
        outcomes(files, state)


def test_credentials_reach_the_server(server):
    url = server.add("a", b"x\n")
    list(ap.read_text(url + "?sig=a%2Fb%3D", storage_options={"headers": {"Authorization": "Bearer t"}}))
    list(ap.read_text(url.replace("//", "//ann:pw@")))
    assert server.requests[0].raw_path == "/a?sig=a%2Fb%3D"
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer t", "Basic YW5uOnB3"]


@pytest.mark.parametrize("fault", [403, 404, 503, "circle", "not http", "bad line"])
def test_credentials_reach_nothing_else(server, fault):
    async def misbehave(request, response, data):
        if fault == "circle":
            return web.Response(status=302, headers={"Location": request.raw_path})
        if fault == "not http":
            request.transport.write(request.raw_path.encode() + b" SECRET3\r\n\r\n")
            return request.transport.close()
        return await send(request, response, data)

    url = server.add("a", b"x\n\xff\n").replace("//", "//ann:SECRET1@") + "?token=SECRET2"
    options = {"headers": {"X-Key": "SECRET3"}, "max_retries": 0}
    server.faults += [fault if isinstance(fault, int) else misbehave] * 20
    dataset = ap.read_text(url, storage_options=options)
    with dataset.open() as iterator:
        with pytest.raises((OSError, ap.DataError)) as raised:
            list(iterator)
        error = raised.value
        visible = [traceback.format_exception(error), error, error.__context__, dataset, iterator.stats()]
        visible.append(unseal(iterator.save()))
    assert "/a" in str(error)
    assert "SECRET" not in repr(visible)


def test_credentials_stay_out_of_the_stages_around_a_reader(server):
    url = server.add("a", b"1\nx\n").replace("//", "//ann:SECRET1@") + "?token=SECRET2"
    options = {"headers": {"X-Key": "SECRET3"}}
    inner = functools.partial(ap.read_text, storage_options=options)
    for dataset in (inner(url).map(int), ap.list_files(url, storage_options=options).interleave(inner, 2).map(int)):
        with dataset.open() as iterator:
            assert next(iterator) == 1
            state = unseal(iterator.save())
            with pytest.raises(ValueError, match="invalid literal") as raised:
                next(iterator)
        assert "SECRET" not in repr([dataset, state, raised.value.__notes__, iterator.stats()])


def test_a_program_that_ends_in_mid_download_prints_nothing(server):
    server.faults.append(stall(25))
    code = "import asyncpipe, sys; lines = iter(asyncpipe.read_text(sys.argv[1])); print(next(lines))"
    command = [sys.executable, "-X", "dev", "-c", code, server.add("a", DATA)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG_TIMEOUT)
    assert (result.returncode, result.stdout, result.stderr) == (0, LINES[0] + "\n", "")
