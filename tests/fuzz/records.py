"""Files of every format, damaged before or after compression, or given headers that lie under good checksums."""

import contextlib
import struct
import tarfile

import google_crc32c

import asyncpipe as ap
from asyncpipe._formats.parquet import reader
from tests.fuzz.mutations import HUGE, drain, spoil_bytes
from tests.support.sample_files import COMPRESS, KINDS, sample, tar

NUMBERS = [b"0", b"7" * 11, b"-1", b"\x80" + b"\xff" * 11, b"\xff" * 12, b"\x80\0\0\0\0\0\1", b"9", b" ", b"1000"]
PAX = [b"0 a=b\n", b"11 size=-1\n", b"28 size=9999999999999999999\n", b"9 path=\xff\n", b"9" * 5000 + b" a=b\n"]


def lying_tar(dice):
    members = [(f"{'é' * dice.choice([1, 120])}{n}.bin", dice.choice([b"data", *PAX])) for n in range(4)]
    data = bytearray(tar(members, dice.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])))
    at = dice.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    match dice.randrange(4):
        case 0:
            data[at + 124 : at + 136] = dice.choice(NUMBERS).ljust(12, b"\0")
        case 1:
            data[at + 156] = dice.choice(b"01257xgLKSDV\0?")
        case 2:
            data[at + 512 : at + 1024] = spoil_bytes(data[at + 512 : at + 600], dice)[:512].ljust(512, b"\0")
        case _:
            data[at : at + 512] = spoil_bytes(data[at : at + 512], dice)[:512].ljust(512, b"\0")
    data[at + 148 : at + 156] = b" " * 8
    data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
    return bytes(data)


def lying_tfrecord(data, dice):
    length = struct.pack("<Q", dice.choice([0, 1, len(data), (256 << 20) - 1, *HUGE]) % 2**64 or 2**64 - 1)
    crc = google_crc32c.value(length)
    return length + struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) % 2**32) + data[12:]


def read_parquet_unbuffered():
    """With a buffer, pyarrow fills as much memory as a damaged page header asks for, as the manual's limits say."""
    reader._READ_BUFFER_BYTES = 0


@contextlib.asynccontextmanager
async def cases(folder):
    read_parquet_unbuffered()
    samples = {kind: sample(kind, 12) for kind in KINDS}

    async def case(dice):
        kind = dice.choice([*KINDS, "tar", "csv"])
        (read, data, records), options = samples[kind], {}
        name = None if kind == "parquet" else dice.choice([None] * 5 + list(COMPRESS))
        pack, outside = COMPRESS.get(name, bytes), name is not None and dice.random() < 0.5
        if outside:
            spoilt, options["compression"] = spoil_bytes(pack(data), dice), name
        elif kind in ("tar", "tfrecord") and dice.random() < 0.6:
            spoilt = pack(lying_tar(dice) if kind == "tar" else lying_tfrecord(data, dice))
        else:
            spoilt = pack(spoil_bytes(data, dice))
        if dice.random() < 0.2:
            options["max_record_bytes"] = 50
        path = folder / "sample"
        path.write_bytes(spoilt)
        try:
            found = await drain(read(path, **options), ap.DataError)
            errors = [item for item in found if isinstance(item, Exception)]
            assert all(str(path) in str(error) for error in errors), f"the file is not named: {errors}"
            if outside and spoilt and not errors:
                assert found == records, "wrong data under the compressor's checksum"
            if kind == "tfrecord":
                assert all(item in records for item in found if item not in errors), "a wrong record"
        except Exception as error:
            error.add_note(f"in {kind}, {name}")
            raise
        return "refused" if errors else "read"

    yield case
