"""The feeds that are compared. Each gives batches as lists of the records' numbers, on one rank of several."""

import itertools
import os
import pickle
import shutil
import urllib.request
from pathlib import Path

import numpy as np

from sharded import data
from sharded.data import BATCH, CORPORA, RECORDS

HELD = RECORDS // 10  # The records in a peer's shuffle buffer.


def number_of(record):
    if isinstance(record, bytes):
        return int(record[:8])
    return record["id"] if "id" in record else int(record["__key__"])


def numbers_in(records):
    return [number_of(record) for record in records]


class Feed:
    """One way to read a corpus. `folder` is empty at first, and kept from `prepare` to the passes."""

    def __init__(self, url, corpus, folder, workers=0):
        self.url, self.corpus, self.folder, self.workers = url, corpus, Path(folder), workers
        self.urls = [f"{url}/{name}" for name in data.names_of(corpus)]

    def load(self):
        """Import what it needs, which is not timed."""

    def prepare(self):
        """Whatever must be done once before the first epoch."""

    def probe(self):
        """Requests for whole files that it hangs up on at once. They are left out of the count of bytes."""

    def stored_bytes(self):
        return data.bytes_of(self.corpus)

    def batches(self, ranks=1, rank=0, state=None):
        raise NotImplementedError

    def state(self, steps):
        """That of the latest `batches`, of which so many have been taken."""
        raise NotImplementedError


class Ours(Feed):
    """`way` says how the records are read. With "tenth", `block_shuffle`'s buffer is a tenth of the data."""

    def __init__(self, url, corpus, folder, way, download_dir=None):
        super().__init__(url, corpus, folder)
        self.way, self.download_dir = way, download_dir

    def load(self):
        import asyncpipe._io.remote.http
        import asyncpipe._ops.block_shuffle.node
        import asyncpipe._sources.read_indexed  # noqa: F401

        if self.corpus == "parquet":
            import pyarrow.parquet  # noqa: F401

    def prepare(self):
        assert len(self._read(self.urls, index=self.folder)) == data.count_of(self.corpus)

    def batches(self, ranks=1, rank=0, state=None):
        records = self._records(ranks, rank).with_options(download_dir=self.download_dir)
        batches = records.batch(BATCH // ranks, collate=numbers_in)
        with batches.open(state=state, epoch=0) as self._iterator:
            yield from self._iterator

    def state(self, steps):
        return self._iterator.save()

    def _read(self, urls, **options):
        import asyncpipe as ap

        return getattr(ap, f"read_{CORPORA[self.corpus].removesuffix('.gz')}")(urls, **options)

    def _records(self, ranks, rank):
        import asyncpipe as ap

        indexed = self._read(self.urls, index=self.folder)
        files = ap.from_items(self.urls)
        match self.way:
            case "sequential":
                return self._read(self.urls)
            case "interleaved":
                return files.interleave(self._read, 8, 64, num_parallel_calls=8)
            case "indexed":
                return indexed
            case "recipe":
                return files.shuffle(seed=0).interleave(self._read, 8, num_parallel_calls=8).shuffle(HELD, seed=0)
            case "shuffle":
                return indexed.shuffle(seed=0).shard(ranks, rank)
            case "tenth":
                return indexed.block_shuffle(self.stored_bytes() // 10, seed=0).shard(ranks, rank)
            case "default":
                return indexed.block_shuffle(seed=0).shard(ranks, rank)


def _loader(dataset, ranks, workers):
    from torch.utils.data import DataLoader

    return DataLoader(dataset, BATCH // ranks, collate_fn=numbers_in, num_workers=workers)


class WebDataset(Feed):
    """It has no state, so a resume reads the batches again and drops them."""

    def load(self):
        import torch.utils.data  # noqa: F401
        import webdataset  # noqa: F401

    def batches(self, ranks=1, rank=0, state=None):
        import webdataset

        os.environ.update(WORLD_SIZE=str(ranks), RANK=str(rank))
        held = HELD // ranks // max(1, self.workers)
        samples = webdataset.WebDataset(self.urls, shardshuffle=64, seed=0, nodesplitter=webdataset.split_by_node)
        samples = samples.shuffle(held, initial=held, seed=0)
        return itertools.islice(_loader(samples, ranks, self.workers), state or 0, None)

    def state(self, steps):
        return steps


class HuggingFace(Feed):
    """`datasets` with `streaming=True`."""

    _files = None

    def load(self):
        import datasets
        import torch.utils.data  # noqa: F401

        datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # It would sleep for seconds, twice in a pass.

    def probe(self):
        import datasets

        if self._files is None:
            self._files = datasets.load_dataset("parquet", data_files=self.urls, streaming=True, split="train")

    def batches(self, ranks=1, rank=0, state=None):
        import datasets.distributed

        self.probe()
        # Each reader interleaves all its files. By default it would take 10 at once, and mix less.
        readers = ranks * max(1, self.workers)
        stream = self._files.shuffle(seed=0, buffer_size=HELD // readers, max_buffer_input_shards=data.FILES // readers)
        self._stream = datasets.distributed.split_dataset_by_node(stream, rank, ranks)
        if state is not None:
            self._stream.load_state_dict(state)
        if self.workers:
            return iter(_loader(self._stream, ranks, self.workers))
        return (batch["id"] for batch in self._stream.iter(BATCH // ranks))

    def state(self, steps):
        return self._stream.state_dict()


def _converted(path):
    import pyarrow.parquet

    yield from pyarrow.parquet.read_table(path).to_pylist()


def _litdata_over_http():
    """litData reads no HTTP itself, and has this hook for other storage."""
    import asyncio

    from litdata.streaming.downloader import Downloader, register_downloader

    class Http(Downloader):
        def download_file(self, remote_filepath, local_filepath):
            if not os.path.exists(local_filepath):
                temporary = self._temp_download_path(local_filepath)
                with urllib.request.urlopen(remote_filepath) as reply, open(temporary, "wb") as file:
                    shutil.copyfileobj(reply, file, 1 << 20)
                self._publish_file(temporary, local_filepath)

        async def adownload_file(self, remote_filepath, local_filepath):
            await asyncio.to_thread(self.download_file, remote_filepath, local_filepath)

    register_downloader("http://", Http, overwrite=True)


class LitData(Feed):
    """The Parquet files are converted from the local disk, into a chunk for each, which is then served."""

    name = "litdata"

    @property
    def converted(self):
        return data.ROOT / self.name

    def load(self):
        _litdata_over_http()

    def prepare(self):
        import litdata

        shutil.rmtree(self.converted, ignore_errors=True)
        convert, inputs = self.conversion([str(data.ROOT / name) for name in data.names_of("parquet")])
        chunk = RECORDS // data.FILES
        litdata.optimize(convert, inputs, str(self.converted), chunk_size=chunk, num_workers=2, start_method="fork")

    def conversion(self, paths):
        return _converted, paths

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.converted.iterdir())

    def batches(self, ranks=1, rank=0, state=None):
        import litdata
        from litdata.streaming.resolver import Dir
        from litdata.utilities.env import _DistributedEnv

        cache = self.folder / "cache"  # It starts empty, as on a new machine.
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir(parents=True)
        dataset = litdata.StreamingDataset(
            Dir(str(cache), f"{self.url}/{self.name}"), shuffle=True, seed=0, drop_last=False, max_pre_download=8
        )
        dataset.distributed_env = _DistributedEnv(ranks, rank, ranks)
        self._loader = litdata.StreamingDataLoader(
            dataset, batch_size=BATCH // ranks, collate_fn=numbers_in, num_workers=self.workers
        )
        if state is not None:
            self._loader.load_state_dict(pickle.loads(state))
        return iter(self._loader)

    def state(self, steps):
        return pickle.dumps(self._loader.state_dict())


class ShuffledLitData(LitData):
    """It mixes only within a chunk, so here the conversion shuffles all the records, in memory."""

    name = "litdata_shuffled"

    def conversion(self, paths):
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(paths, use_threads=False).combine_chunks()
        parts = np.array_split(np.random.default_rng(0).permutation(RECORDS), data.FILES)

        def rows(part):
            yield from table.take(parts[part]).to_pylist()

        return rows, list(range(data.FILES))
