"""A synthetic index of a billion lines: 1,000 sparse files of 100 MB, with the pages for lines of 99 zeros."""

import os

import numpy as np
import xxhash
from msgspec.structs import replace

from asyncpipe._engine.session import Options, Session
from asyncpipe._index import layout
from asyncpipe._index.builder import Builder, list_files
from asyncpipe._io.byte_reader import CancelToken
from asyncpipe._io.storage import Storage

FILES = 1000
LINES = 10**6
LINE_BYTES = 100


def write_missing(folder):
    import asyncpipe as ap

    index = folder / "index"
    if (index / layout.CONTENTS_NAME).exists():
        return
    index.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        (folder / f"{number:04}.txt").touch()
        os.truncate(folder / f"{number:04}.txt", LINES * LINE_BYTES)
    (reader,) = ap.read_text(folder / "*.txt", encoding="bytes", index=index)._node.readers
    storage = Storage(Session(Options(), 0, 0, {}), {}, CancelToken())
    builder = Builder(reader, storage)
    check = xxhash.xxh3_64_intdigest(bytes(LINE_BYTES - 1)) & layout.CHECK_MASK
    spans = layout.encode_spans([LINES, LINES * (LINE_BYTES - 1), 0, 0])
    packs = {}
    for file in list_files(reader, storage):
        with open(index / "partial", "wb") as stored:
            pack = layout.PackWriter(stored)
            if not packs:  # The files are alike, so the later packs begin with the first one's pages.
                for first in range(0, LINES, layout.PAGE_RECORDS):
                    starts = LINE_BYTES * np.arange(first, min(first + layout.PAGE_RECORDS, LINES))
                    pack.add_page(layout.Page(starts, starts * 0 + LINE_BYTES - 1, starts * 0 + check, {}))
                pack.add_entry(builder._describe(file).blank)
                stored.flush()
                model, pages = pack.entries.pop(), (index / "partial").read_bytes()
            else:
                stored.write(pages)
            blank = builder._describe(file).blank
            pack.add_entry(replace(blank, spans=spans, encoding="bytes", directory=model.directory, salt=model.salt))
            pack.finish()
        (index / "partial").rename(index / pack.name)
        packs[pack.name] = pack.entries
    (index / layout.CONTENTS_NAME).write_bytes(layout.encode_contents(packs))
