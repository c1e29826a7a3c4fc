"""Compressed files: detection, several members, damage, and bounded memory."""

import gzip
import random
import zlib

import pytest

import asyncpipe as ap
from asyncpipe._io import inflate
from asyncpipe._io.byte_reader import ByteReader, CancelToken, LocalFile
from asyncpipe._io.compression import DecompressedSource
from tests.support.sample_files import (
    COMPRESS,
    STREAMED,
    outcomes,
    peak_memory,
    sample,
    with_error_messages,
    with_error_types,
    zstd,
)


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("kind", STREAMED)
def test_detected_without_a_suffix_or_named(write, kind, compression):
    read, data, records = sample(kind, 30)
    path = write(COMPRESS[compression](data))
    assert list(read(path)) == list(read(path, compression=compression)) == records


@pytest.mark.parametrize("most", [1, 1 << 20])
@pytest.mark.parametrize("compression", COMPRESS)
def test_several_members_and_padding(write, trickle, compression, most):
    trickle(most)
    data = b"".join(map(COMPRESS[compression], [b"one\ntw", b"", b"o\nthree\n"])) + bytes(8)
    assert list(ap.read_text(write(data))) == ["one", "two", "three"]


@pytest.mark.parametrize("compression", COMPRESS)
def test_every_truncation_is_an_error(write, compression):
    suffix = {"gzip": "gz", "zlib": "zz", "zstd": "zst", "bzip2": "bz2", "xz": "xz"}[compression]
    data = COMPRESS[compression](b"one\ntwo\nthree")
    for length in range(1, len(data)):
        *lines, error = outcomes(ap.read_text(write(data[:length], f"{length}.{suffix}")))
        assert lines == ["one", "two"][: len(lines)]
        assert "truncated" in str(error)


def test_all_lines_before_a_wrong_checksum_are_given(write):
    lines = [f"line {number}" for number in range(3000)]
    data = bytearray(COMPRESS["gzip"]("".join(line + "\n" for line in lines).encode()))
    data[-6] ^= 1
    assert with_error_types(outcomes(ap.read_text(write(data)))) == [*lines, ap.DataError]


@pytest.mark.parametrize("compression", COMPRESS)
def test_other_bytes_after_the_data_are_an_error(write, compression):
    path = write(COMPRESS[compression](b"a\n") + b"these bytes are not compressed")
    assert with_error_types(outcomes(ap.read_text(path))) == ["a", ap.DataError]


# The next three tests show why the libraries' own file objects are not used: each test fails with some of them.
@pytest.mark.parametrize("compression", COMPRESS)
def test_a_later_member_with_a_damaged_start_is_an_error(write, compression):
    member = COMPRESS[compression](b"a\n")
    assert with_error_types(outcomes(ap.read_text(write(member + b"?" + member[1:])))) == ["a", ap.DataError]


@pytest.mark.parametrize("compression", COMPRESS)
def test_members_after_padding_are_read(write, compression):
    member = COMPRESS[compression](b"a\n")
    assert list(ap.read_text(write(member + bytes(10_000) + member))) == ["a", "a"]


@pytest.mark.parametrize("compression", COMPRESS)
def test_the_records_before_damage_do_not_depend_on_the_size_of_reads(write, trickle, compression):
    rng = random.Random(0)
    data = bytearray(COMPRESS[compression](b"".join(b"%d\n" % rng.getrandbits(40) for _ in range(3000))))
    middle = len(data) // 2
    data[middle : middle + 40] = b"\xff" * 40
    dataset = ap.read_text(write(data), encoding="bytes")
    with_long_reads = outcomes(dataset)
    assert isinstance(with_long_reads[-1], ap.DataError)
    trickle(100)
    assert with_error_messages(outcomes(dataset)) == with_error_messages(with_long_reads)


@pytest.mark.parametrize("text", ["x^2 + y^2", "x^", "BZh9 is a name", "HK", "(S)", "80 days", "hbar"])
def test_text_that_begins_like_a_compressed_file(write, text):
    assert list(ap.read_text(write(text + "\n"))) == [text]
    assert list(ap.read_text(write((text + "\n") * 2000))) == [text] * 2000


def test_a_suffix_matters_only_if_the_signature_is_damaged(write):
    assert list(ap.read_text(write("unpacked\n", "a.gz"))) == ["unpacked"]
    assert list(ap.read_text(write(COMPRESS["xz"](b"a\n"), "b.gz"))) == ["a"]
    assert list(ap.read_text(write(b"", "c.gz"))) == list(ap.read_text(write(b""), compression="gzip")) == []
    damaged = b"\x00" + COMPRESS["gzip"](b"a\n")[1:]
    assert with_error_types(outcomes(ap.read_text(write(damaged, "d.gz"), encoding="bytes"))) == [ap.DataError]


def test_the_argument_overrides_detection(write):
    data = COMPRESS["gzip"](b"a")
    assert list(ap.read_fixed_length(write(data), len(data), compression=None)) == [data]
    with pytest.raises(ap.DataError, match="compression=None"):
        list(ap.read_text(write("plain\n"), compression="GZIP"))


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("read", [ap.read_text, ap.read_csv])
def test_a_bomb_is_refused_in_little_memory(write, read, compression):
    pack = COMPRESS[compression]
    path = write(pack(b"a,b\n") + pack(b"x" * (16 << 20)) + pack(b"\n1,2\n"))
    with peak_memory() as peak:
        *_, error, last = outcomes(read(path, max_record_bytes=100_000))
    assert "line 2" in str(error)
    assert last in ("1,2", {"a": "1", "b": "2"})
    assert peak() < 8 << 20


def test_a_long_zstd_window_is_read_and_a_longer_one_names_the_limit(write):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = bytearray(packer.compress(b"a\nb\n") + packer.flush())
    assert list(ap.read_text(write(bytes(data)))) == ["a", "b"]
    data[5] += 1  # This byte gives the window's size, which now grows by an eighth.
    (error,) = outcomes(ap.read_text(write(bytes(data))))
    assert isinstance(error, ap.DataError) and "2 GiB" in str(error)


def test_a_long_xz_window_is_read_and_a_longer_one_names_the_limit(write):
    def with_window(code):
        data = bytearray(COMPRESS["xz"](b"a\n"))
        data[16] = code  # In the header of the first block, whose checksum follows.
        data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
        return outcomes(ap.read_text(write(bytes(data))))

    assert with_window(36) == ["a"]
    (error,) = with_window(37)
    assert isinstance(error, ap.DataError) and "1 GiB" in str(error)


needs_isal = pytest.mark.skipif(inflate._igzip() is None, reason="this machine has no ISA-L")


@pytest.fixture(scope="module")
def prose():
    """Text that takes about 300 kB, in several deflate blocks, when it is compressed."""
    rng = random.Random(0)
    words = [rng.randbytes(rng.randint(1, 5)).hex() for _ in range(5000)]
    return " ".join(rng.choices(words, k=110_000)).encode()


def decompressed(path, compression, read_bytes, *, isal=True, offset=0):
    """The output from `offset` on, and the message of the error that ends it."""
    output = bytearray()
    with pytest.MonkeyPatch.context() as patch:
        if not isal:
            patch.setattr(inflate, "_igzip", lambda: None)
        source = DecompressedSource(ByteReader(LocalFile(path), "file", 1 << 16, CancelToken(), print), compression)
        try:
            source.seek(offset)
            while data := source.read(read_bytes):
                assert len(data) <= read_bytes
                output += data
        except (ap.DataError, OSError) as error:
            return bytes(output), str(error)
        finally:
            source.close()
    return bytes(output), None


@needs_isal
@pytest.mark.parametrize("most", [700, 1 << 20])
@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_sound_members_never_need_zlib(write, trickle, monkeypatch, prose, compression, most):
    parts = [prose, b"", b"a", bytes(3 << 20), *(prose[:length] for length in range(40))]
    path = write(b"".join(COMPRESS[compression](part) + bytes(len(part) % 3) for part in parts))
    monkeypatch.delattr(zlib, "decompressobj")
    trickle(most)
    assert decompressed(path, compression, 50_000) == (b"".join(parts), None)
    assert decompressed(path, compression, 1 << 20, offset=400_000) == (b"".join(parts)[400_000:], None)


@needs_isal
@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_damage_gives_the_same_bytes_and_error_with_isal(write, prose, compression):
    packer = zlib.compressobj(wbits=31 if compression == "gzip" else 15)
    first = COMPRESS[compression](b"first member")
    start = first + packer.compress(prose[:300_000]) + packer.flush(zlib.Z_SYNC_FLUSH)  # A block's header follows.
    data = start + packer.compress(prose[300_000:]) + packer.flush()
    rng = random.Random(0)
    places = [len(first) + 1, len(first) + 3, len(data) - 1, len(data) - 6, rng.randrange(len(data))]
    files = [data[:-1], data[:200_000], data + b"junk"]
    for place in [*places, *rng.sample(range(len(start), len(start) + 40), 8)]:
        files.append(data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :])
    for path in map(write, files):
        assert decompressed(path, compression, 30_000) == decompressed(path, compression, 1 << 20, isal=False)


@needs_isal
def test_headers_that_only_isal_would_accept(write, prose):
    with_reserved_flag = b"\x1f\x8b\x08\x80" + gzip.compress(prose, 1)[4:]
    assert "unknown header flags" in decompressed(write(with_reserved_flag), "gzip", 1 << 20)[1]
    with_window_too_large = b"\x88\x1c" + zlib.compress(prose, 1)[2:]
    assert "invalid window size" in decompressed(write(with_window_too_large), "zlib", 1 << 20)[1]


@needs_isal
def test_output_that_was_held_back_comes_before_a_failed_read(write, monkeypatch, prose):
    data = gzip.compress(prose, 1)
    read = LocalFile.read

    def read_or_fail(file, count):
        if file._offset >= 1 << 17:
            raise OSError("the disk failed")
        return read(file, count)

    monkeypatch.setattr(LocalFile, "read", read_or_fail)
    output, error = decompressed(write(data), "gzip", 1 << 20)
    assert error == "the disk failed" and prose.startswith(output)
    assert len(output) > len(zlib.decompressobj(31).decompress(data[: (1 << 17) - 16]))
