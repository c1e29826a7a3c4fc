"""The files of an index, damaged, or with a page or an entry that was changed and then given a good checksum."""

import contextlib
import shutil
import zlib

import msgpack

import asyncpipe as ap
from asyncpipe._index import layout
from tests.fuzz.mutations import drain, split, spoil_bytes, spoil_value
from tests.support import corpora


def forged_contents(data, dice):
    packs = msgpack.unpackb(zlib.decompress(data[12:]))
    entries = packs[dice.choice(sorted(packs))]
    if dice.random() < 0.4:
        spans = entries[0][7]
        at = dice.randrange(len(spans))
        entries[0][7] = spans[:at] + bytes([dice.choice([0, 1, 7, 255])]) + spans[at + 1 :]
    else:
        entries[0], _ = spoil_value(entries[0], dice)
    try:
        return data[:4] + layout._seal(msgpack.packb(packs), layout.VERSION)
    except (TypeError, ValueError, OverflowError):  # msgpack has no such value.
        return data


def forged_page(data, dice):
    """The pack's first page is replaced by one at its end."""
    entry = layout.read_entries(lambda start, stop: data[start:stop], len(data))[0]
    if not entry.directory:
        return data
    stop = int.from_bytes(data[entry.directory + 8 : entry.directory + 16], "little")
    page = layout._seal(spoil_bytes(zlib.decompress(data[8:stop]), dice), entry.salt)
    extent = len(data).to_bytes(8, "little") + (len(data) + len(page)).to_bytes(8, "little")
    return data[: entry.directory] + extent + data[entry.directory + 16 :] + page


@contextlib.asynccontextmanager
async def cases(folder):
    built = []
    for number, (format, compression) in enumerate(corpora.LAYOUTS):
        dataset = corpora.on_disk(folder / str(number), format, [150, 30], 300, compression)
        built.append((folder / str(number), dataset, list(dataset)))
        (folder / str(number) / "index").rename(folder / str(number) / "sound")

    async def case(dice):
        root, dataset, records = dice.choice(built)
        shutil.rmtree(root / "index", ignore_errors=True)
        index = shutil.copytree(root / "sound", root / "index")
        contents, pack = index / layout.CONTENTS_NAME, dice.choice(sorted(index.glob("*.pack")))
        path, spoil = dice.choice(
            [(contents, spoil_bytes), (pack, spoil_bytes), (contents, forged_contents), (pack, forged_page)]
        )
        path.write_bytes(spoil(path.read_bytes(), dice))
        if spoil is spoil_bytes and dice.random() < 0.3:
            contents.unlink()
        is_shuffled = dice.random() < 0.3
        # A forged entry may claim a huge length, and be right as far as anybody can tell without reading.
        chosen = (dataset.block_shuffle(seed=0) if is_shuffled else dataset).take(1000)
        good, refused = split(await drain(chosen, ap.DataError))
        assert all(record in records for record in good), "a wrong record"
        if spoil is spoil_bytes:
            assert not refused, "damage is not mended"
            assert (sorted(good, key=corpora.number_of) if is_shuffled else good) == records
        return "refused" if refused else "read"

    yield case
