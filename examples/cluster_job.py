"""A job on a Dask cluster, whose workers each write their own files. Needs `dask[distributed]` and pyarrow.

    python examples/cluster_job.py FOLDER

It counts the words of each document in the 64 files of FOLDER/corpus (made up if missing), and writes the counts to
FOLDER/counts as Parquet. Only paths and summaries pass through this process. Kill a worker, and another goes on from
the last commit of its partition. Kill everything and run it again, and no finished partition is computed twice.
"""

import argparse
import asyncio
import random
from collections import Counter
from functools import partial
from pathlib import Path

from distributed import Client, LocalCluster

import asyncpipe as ap
from asyncpipe.dask import DaskExecutor

PARTITIONS = 64
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "scheduler_port": 0,
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "worker_dashboard_address": None,
}


def count_words(document: dict) -> dict:
    counts = Counter(document["text"].split())
    return {"id": document["id"], "words": counts.total(), "distinct": len(counts)}


def write_partition(output: Path, path: str) -> ap.WriteSummary:
    """Runs on a worker. Each partition is a job of its own, under its own prefix."""
    counts = ap.read_jsonl(path).map(count_words, executor="inline")
    return asyncio.run(counts.write_parquet(output, prefix=Path(path).stem))


def run_job(folder: Path, client: Client) -> list[ap.WriteSummary]:
    partitions = ap.list_files(folder / "corpus" / "*.jsonl")
    return list(partitions.map(partial(write_partition, folder / "counts"), executor=DaskExecutor(client), sloppy=True))


async def make_corpus(folder: Path, documents: int) -> None:
    def document(number: int) -> dict:
        return {"id": number, "text": " ".join(random.Random(number).choices("abcdefghij", k=number % 50))}

    for partition in range(PARTITIONS):
        numbers = ap.range(partition * documents, (partition + 1) * documents)
        await numbers.map(document).write_jsonl(folder, prefix=f"{partition:02}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="holds the corpus and the counts")
    parser.add_argument("--documents", type=int, default=2000, help="in each partition (default: %(default)s)")
    arguments = parser.parse_args()
    folder = arguments.folder.absolute()  # It must mean the same on every worker.
    asyncio.run(make_corpus(folder / "corpus", arguments.documents))
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as cluster, Client(cluster) as client:
        summaries = run_job(folder, client)
    print(f"{sum(summary.elements for summary in summaries)} rows from {len(summaries)} partitions")


if __name__ == "__main__":
    main()
