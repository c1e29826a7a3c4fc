"""Generated data, which is written once to the scratch folder with the fingerprint that a pass must have."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from harness.spec import data_scale, scratch
from workloads.feeds.fingerprint import Fingerprint

VERSION = 1  # Raise it when any generated data changes, so that kept files are not used.
NUMERIC_BLOCK, DOCUMENT_BLOCK = 49 * 1024, 2_000
NUMERIC_TYPES = {
    **{f"dense{i}": np.float32 for i in range(10)},
    **{f"amount{i}": np.float64 for i in range(4)},
    **{f"category{i}": np.int32 for i in range(5)},
    "user": np.int64,
    "label": np.int64,
}
FOREIGN_WORDS = "café naïve Zürich São señor — “so” it’s 12 € данные λόγος 東京 データ 🙂".split()  # noqa: SIM905


@dataclass(frozen=True)
class Corpus:
    """Data in `blocks` parts, of which each is made from its own seed, so that no size needs much memory."""

    name: str
    blocks: int
    block: Callable  # (rng) -> the elements of one block
    hashes: Callable  # (block) -> an array with a hash for each element
    write: Callable  # (path, blocks)

    def sized(self, quick, times=1):
        return replace(self, blocks=1 if quick else max(1, round(self.blocks * data_scale() * times)))

    @property
    def path(self):
        return scratch(f"feeds-{VERSION}") / f"{self.blocks}-{self.name}"

    @property
    def fingerprint(self):
        return Fingerprint(*json.loads(self._fingerprint_path.read_text()))

    @property
    def _fingerprint_path(self):
        return self.path.with_name(f"{self.path.name}.fingerprint")

    def generated(self):
        return (self.block(np.random.default_rng(seed)) for seed in range(self.blocks))

    def prepare(self, quick, times=1):
        """Also writes the tiny size, on which each process warms up."""
        self.sized(quick=True)._ensure_written()
        self.sized(quick, times)._ensure_written()

    @contextlib.contextmanager
    def prepared(self, quick):
        self.prepare(quick)
        yield

    def _ensure_written(self):
        """The fingerprint is written last, and shows that the data is whole."""
        if self._fingerprint_path.exists():
            return
        print(f"Writing {self.path}", file=sys.stderr, flush=True)
        self.write(self.path, self.generated())
        self._fingerprint_path.write_text(json.dumps(Fingerprint.of(map(self.hashes, self.generated()))))


def numeric_columns(rng):
    """The 21 columns of a click log: measurements, prices, categories of 10 to 100,000 values, an id and a label."""
    rows = NUMERIC_BLOCK
    columns = {f"dense{i}": rng.normal(size=rows) for i in range(10)}
    columns |= {f"amount{i}": rng.lognormal(3, 1, rows).round(2) for i in range(4)}
    columns |= {f"category{i}": rng.integers(10 ** (i + 1), size=rows) for i in range(5)}
    columns |= {"user": rng.integers(10**12, size=rows), "label": rng.integers(2, size=rows)}
    return {name: column.astype(NUMERIC_TYPES[name]) for name, column in columns.items()}


def token_ids(rng, size):
    """Ids in GPT-2's range, of which the small ones are the common ones."""
    return (50_257 ** rng.random(size)).astype(np.int32)


def lengths_around(rng, mean, count):
    """Lengths as documents have them: most are short, and a few are many times the mean."""
    return (mean * rng.lognormal(-0.32, 0.8, count)).astype(int) + 1


@functools.cache
def english_words():
    """The words of Python's language reference, with their punctuation, as often as they occur there."""
    from pydoc_data.topics import topics

    return np.array(re.findall(r"\"?[A-Za-z]{2,}\"?[,.]?(?:\n\n)?", " ".join(topics.values())), dtype=object)


def documents(rng):
    """Web pages that take 1.6 kB each as JSON, with line ends and quotes. Half have a few words outside ASCII."""
    pages = []
    for length in lengths_around(rng, 225, DOCUMENT_BLOCK):
        words = rng.choice(english_words(), length)
        if rng.random() < 0.5:
            words[rng.integers(length, size=3)] = [FOREIGN_WORDS[i] for i in rng.integers(len(FOREIGN_WORDS), size=3)]
        number = int(rng.integers(10**12))
        meta = {"language": "en", "score": round(rng.random(), 4), "words": int(length), "tags": ["web", "crawl-7"]}
        pages.append({"id": number, "url": f"https://example.org/{number:x}", "text": " ".join(words), "meta": meta})
    return pages


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def write_parquet(path, tables):
    """A row group for each table, with pyarrow's defaults."""
    import pyarrow.parquet as pq

    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
