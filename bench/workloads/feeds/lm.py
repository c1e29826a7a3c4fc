"""LM: gzipped JSON lines over HTTP -> GPT-2's tokenizer -> rows of 2,048 -> batch(8)

The JSONL feed's documents in files of 8,000, from a server on 127.0.0.1 whose CPU time is not counted. An element is a
token; padding is not counted. All use the same tokenizer on groups of 256 documents. A pass that reads one file at a
time must give the very tokens in order, and any other the same tokens. The start of workers is on the clock.

`datasets` maps Arrow batches. It and the Grain cases that say "NumPy" pad the last row of each group, and give no
segment ids or positions. Grain has no reader of JSON lines, so it is given a generator over the standard library; the
row marked *aside* has one that is written with isal and msgspec. GPT-2's tokenizer.json is fetched once, from the Hub.
"""

import contextlib
import functools
import gzip
import json
import os
import shutil
import urllib.request
from dataclasses import replace

import numpy as np

from harness.spec import BEST_PEER, Panel, Target, scratch
from harness.turns import NO_TELEMETRY
from workloads.common import batched, check, import_grain
from workloads.feeds import data, passes, peers
from workloads.feeds.fingerprint import Order, mixed
from workloads.feeds.passes import RATE, Feed, Passes
from workloads.loaders import CORES

ROUNDS = 3
LENGTH, BATCH, GROUP, BLOCKS_IN_FILE = 2048, 8, 256, 4
END_OF_TEXT, PADDING = "<|endoftext|>", 50_257
TOKENIZER = scratch("gpt2") / "tokenizer.json"


def fetch_tokenizer():
    if not TOKENIZER.exists():
        os.environ.update(NO_TELEMETRY)  # The client reads these when it is imported.
        from huggingface_hub import hf_hub_download

        fetched = hf_hub_download("openai-community/gpt2", "tokenizer.json", token=False, cache_dir=scratch("hub"))
        os.replace(shutil.copyfile(fetched, TOKENIZER.with_suffix(".draft")), TOKENIZER)


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_file(TOKENIZER).compile()


def encode(texts):
    encodings = tokenizer().encode_batch([text + END_OF_TEXT for text in texts])
    return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]


def tokenize(documents):
    return encode(document["text"] for document in documents)


def padded_rows(sequences):
    padding = np.full(-sum(map(len, sequences)) % LENGTH, PADDING)
    return np.concatenate([*sequences, padding]).reshape(-1, LENGTH)


def write(folder, blocks):
    folder.mkdir(exist_ok=True)
    for number, group in enumerate(batched(blocks, BLOCKS_IN_FILE)):
        (folder / f"{number:03}.jsonl.gz").write_bytes(gzip.compress(b"".join(map(data.json_lines, group)), 6))


def token_hashes(tokens):
    return mixed(tokens[tokens != PADDING].astype(np.uint64))


def batch_hashes(batch):
    rows = np.asarray(batch["values"])
    check(rows.ndim == 2 and len(rows) <= BATCH and rows.shape[1] == LENGTH, f"a batch of shape {rows.shape}")
    return token_hashes(rows)


def count_tokens(batch):
    return np.count_nonzero(np.asarray(batch["values"]) != PADDING)


CORPUS = data.Corpus("corpus", 32, data.documents, lambda block: token_hashes(np.concatenate(tokenize(block))), write)
FEED = Feed(CORPUS, count=count_tokens, hashes=batch_hashes)
UNORDERED = replace(FEED, order=Order.ANY)
measure = passes.measure


@contextlib.contextmanager
def served():
    from workloads.shard_server import serving

    fetch_tokenizer()
    with serving(CORPUS.path.parent, latency=0) as url:
        yield {"BENCH_CORPORA": url}


@contextlib.contextmanager
def prepared(quick):
    with served() as environment:
        CORPUS.prepare(quick)
        yield environment


def urls_of(corpus):
    return [f"{os.environ['BENCH_CORPORA']}/{corpus.path.name}/{path.name}" for path in sorted(corpus.path.iterdir())]


def asyncpipe_(corpus):
    import asyncpipe as ap

    sequences = ap.read_jsonl(urls_of(corpus)).map_batches(tokenize, GROUP, ap.AUTOTUNE)
    return sequences.pack(LENGTH, method="concatenate", padding_value=PADDING).batch(BATCH).prefetch()


def tokenize_on_one_thread():
    """For workers, which already fill the cores."""
    import tokenizers

    tokenizers.set_max_threads(1)


def datasets_(corpus, workers):
    import pyarrow as pa
    from datasets import Features, List, Value
    from torch.utils.data import DataLoader

    def to_rows(table):
        rows = padded_rows(encode(table["text"].to_pylist()))
        return pa.table({"values": pa.FixedSizeListArray.from_arrays(rows.ravel(), LENGTH)})

    if workers:
        peers.single_threaded_arrow()
        tokenize_on_one_thread()
    tokenizer()  # Forked workers inherit it.
    documents = peers.streaming_dataset("json", urls_of(corpus), features=peers.document_features())
    features = Features({"values": List(Value("int64"), LENGTH)})
    rows = documents.with_format("arrow").map(to_rows, batched=True, batch_size=GROUP, features=features)
    return DataLoader(rows.with_format("numpy"), BATCH, num_workers=min(workers, documents.num_shards))


def standard_documents(url):
    with urllib.request.urlopen(url) as response:
        yield from map(json.loads, gzip.decompress(response.read()).splitlines())


def fast_documents(url):
    import msgspec
    from isal import igzip

    with urllib.request.urlopen(url) as response:
        yield from msgspec.json.Decoder().decode_lines(igzip.decompress(response.read()))


def grain_(corpus, read=standard_documents, own_packer=False, workers=0):
    """Each file is read and tokenized in a thread of its own. With several open, the files' rows are interleaved."""
    grain = import_grain()
    experimental, urls = grain.experimental, urls_of(corpus)
    workers = min(workers, len(urls))

    def packed(documents):
        return {"values": padded_rows(tokenize(documents))}

    def file(url):
        if workers:
            tokenize_on_one_thread()
        groups = grain.MapDataset.source(list(batched(read(url), GROUP)))
        return groups.map(tokenize if own_packer else packed).to_iter_dataset(grain.ReadOptions(0, 0))

    class Sequences(experimental.FlatMapTransform):
        max_fan_out = GROUP

        def flat_map(self, sequences):
            return [{"values": sequence} for sequence in sequences]

    def padded(row):
        return {**row, "values": np.where(row["values_segment_ids"], row["values"], PADDING)}

    def batches():
        files = grain.MapDataset.source(urls).map(file)
        ds = experimental.InterleaveIterDataset(files, cycle_length=1 if workers else CORES, iter_buffer_size=4)
        if own_packer:
            ds = experimental.FlatMapIterDataset(ds, Sequences())
            ds = experimental.ConcatThenSplitIterDataset(ds, length_struct={"values": LENGTH}).batch(BATCH).map(padded)
        else:
            ds = experimental.RebatchIterDataset(ds, BATCH)
        if workers:
            ds = ds.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=16))
        with contextlib.closing(iter(ds)) as iterator:
            yield from iterator

    return Passes(batches)


CASES = [
    OURS := FEED.case("asyncpipe", "map_batches, AUTOTUNE", asyncpipe_),
    FEED.case("datasets", "streaming, DataLoader without workers", datasets_, workers=0),
    UNORDERED.case("datasets", f"streaming, DataLoader with {CORES} workers", datasets_, workers=CORES),
    UNORDERED.case("Grain", f"{CORES} threads, packed in NumPy", grain_),
    UNORDERED.case("Grain", f"{CORES} workers, packed in NumPy", grain_, workers=CORES).but(most_rounds=2),
    UNORDERED.case("Grain", f"{CORES} threads, ConcatThenSplit", grain_, own_packer=True).but(most_rounds=1),
    FAST := UNORDERED.case("Grain", "isal and msgspec, packed in NumPy", grain_, read=fast_documents).but(aside=True),
]
TARGETS = [
    Target(f"The whole language-model feed, over {peer}: {what}", OURS, metric, ">", 1, BEST_PEER, among=peer)
    for peer in ("datasets", "Grain")
    for what, metric in (("rate", "elements/s"), ("rate for each CPU second", RATE))
]
TARGETS += [Target("Over Grain with a reader on isal and msgspec: rate", OURS, "elements/s", ">", None, FAST, None)]
PANELS = [Panel("Language-model feed", "elements/s", job=OURS)]
