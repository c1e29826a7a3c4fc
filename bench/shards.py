"""Training from shards: how `block_shuffle` mixes, what it fetches and how fast it is, alone and beside its peers.

The files are served on 127.0.0.1 with 30 ms of latency. Every pass is checked to give each record once.
"""

import argparse
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from harness.spec import scratch
from harness.turns import ENVIRONMENT
from sharded import billion, data, mixing, trials
from sharded.feeds import Feed, HuggingFace, LitData, Ours, ShuffledLitData, WebDataset
from sharded.server import serving, take_traffic
from sharded.trials import run

RANKS = 8
MB = 1e6


class Bench:
    """The measurements, each of which prints a table. An index is built once, and serves them all."""

    def __init__(self, url, folder, arguments):
        self.url, self.folder, self.arguments = url, folder, arguments

    def ours(self, corpus, way, **options):
        feed = Ours(self.url, corpus, self.folder / corpus, way, **options)
        if not feed.folder.exists():
            run(trials.preparation, feed)
        return feed

    def in_turns(self, jobs):
        """The results of each job over the rounds."""
        results = defaultdict(list)
        for _ in range(self.arguments.rounds):
            for name, job in jobs.items():
                results[name].append(run(*job))
        return results

    def traffic(self, trial, feed, *arguments):
        take_traffic(self.url)
        result = run(trial, feed, *arguments)
        traffic = take_traffic(self.url)
        return result, traffic["bytes"] / feed.stored_bytes(), traffic["requests"]

    def mixing(self):
        orders = {
            "a full shuffle": np.random.default_rng(0).permutation(data.RECORDS),
            "block_shuffle": run(trials.epoch, self.ours("tfrecord", "tenth"))["order"],
            "shuffled files and a buffer": run(trials.epoch, self.ours("tfrecord", "recipe"))["order"],
        }
        curves = {name: (mixing.classes_in_batches(order), mixing.accuracies(order)) for name, order in orders.items()}
        best_classes, best_scores = curves["a full shuffle"]
        header("Order", "Classes in a batch", "Accuracy after one epoch")
        for name, (classes, scores) in curves.items():
            share = classes.mean() / best_classes.mean()
            row(name, f"{classes.mean():.1f} ({share:.0%})", f"{scores[-1]:.3f} ({scores[-1] / best_scores[-1]:.0%})")
        mixing.draw(curves, self.arguments.out / "shuffles.png")

    def fetching(self):
        header("Files", f"{RANKS} ranks fetch", "Requests", "With download_dir", "Its second epoch")
        for corpus in self.arguments.corpora:
            _, fetched, requests = self.traffic(trials.ranks_in_turn, self.ours(corpus, "default"), RANKS)
            keeping = self.ours(corpus, "default", download_dir=self.folder / "copies")
            epochs = [self.traffic(trials.ranks_in_turn, keeping, RANKS) for _ in range(2)]
            assert [share for share, _, _ in epochs] == [1, 1]
            shutil.rmtree(self.folder / "copies")
            row(corpus, f"{fetched:.3f}", requests, f"{epochs[0][1]:.3f}", f"{epochs[1][1]:g} in {epochs[1][2]} HEADs")

    def speed(self):
        header("Files", "Way", "Records a second", "Over sequential", "For each CPU second", "First batch", "Memory")
        for corpus in self.arguments.corpora:
            ways = "sequential", "interleaved", "indexed", "default", "tenth"
            results = self.in_turns({way: (trials.epoch, self.ours(corpus, way)) for way in ways})
            if corpus in ("tar", "photos"):
                results |= self.in_turns({"shuffle": (trials.epoch, self.ours(corpus, "shuffle"), 16)})
            for way, found in results.items():
                pairs = list(zip(found, results["sequential"], strict=True))
                ratios = [
                    f"{median(own[key] / floor[key] for own, floor in pairs):.2f}" for key in ("rate", "cpu rate")
                ]
                rate, first, memory = (median(result[key] for result in found) for key in ("rate", "first", "memory"))
                name = f"{corpus} ({data.bytes_of(corpus) / MB:.0f} MB)"
                row(name, way, f"{rate:,.0f}", *ratios, f"{first:.2f} s", f"{memory / MB:.0f} MB")

    def restoring(self):
        header("Files", "State", "Restore at 10%", "At 50%", "At 90%")
        for corpus in self.arguments.corpora:
            feed = self.ours(corpus, "tenth")
            states = {share: run(trials.state_at, feed, share)[0] for share in (0.1, 0.5, 0.9)}
            results = self.in_turns({share: (trials.resume, feed, state) for share, state in states.items()})
            times = [f"{median(seconds for seconds, _ in found):.2f} s" for found in results.values()]
            row(corpus, f"{max(map(len, states.values()))} bytes", *times)

    def billion(self):
        feed = Ours(self.url, "tar", scratch("billion"), None)
        billion.write_missing(feed.folder)
        (found,) = self.in_turns({"open": (trials.open_billion, feed)}).values()
        header("A billion records", "Time", "Memory")
        for name, figures in zip(["len", "shuffle()", "block_shuffle()"], np.median(found, axis=0), strict=True):
            row(name, f"{figures[0]:.2f} s", f"{figures[1] / MB:.0f} MB")

    def peers(self):
        def variants(cls, corpus):
            return [cls(self.url, corpus, self.folder / cls.__name__, workers) for workers in (0, 2)]

        feeds = {
            "asyncpipe, tar": [Ours(self.url, "tar", self.folder / "new tar", "tenth")],
            "webdataset, tar": variants(WebDataset, "tar"),
            "asyncpipe, Parquet": [Ours(self.url, "parquet", self.folder / "new parquet", "tenth")],
            "datasets, Parquet": variants(HuggingFace, "parquet"),
            "litData": variants(LitData, "parquet"),
            "litData, shuffled when converted": variants(ShuffledLitData, "parquet"),
        }
        prepares = {name: type(feed).prepare is not Feed.prepare for name, (feed, *_) in feeds.items()}
        prepared = {name: run(trials.preparation, feed) for name, (feed, *_) in feeds.items() if prepares[name]}
        epochs = self.in_turns({(name, feed.workers): (trials.epoch, feed) for name in feeds for feed in feeds[name]})
        states = {name: run(trials.state_at, feed, 0.5) for name, (feed, *_) in feeds.items()}
        resumes = self.in_turns({name: (trials.resume, feed, states[name][0]) for name, (feed, *_) in feeds.items()})
        header(
            "Feed", "Records a second", f"{RANKS} ranks fetch", "Classes", "Accuracy", "Preparation", "Resume", "Lost"
        )
        for name, (feed, *others) in feeds.items():
            by_workers = {other.workers: epochs[name, other.workers] for other in (feed, *others)}
            rates = {workers: median(result["rate"] for result in found) for workers, found in by_workers.items()}
            orders = [found[0]["order"] for found in by_workers.values()]
            share, fetched, _ = self.traffic(trials.ranks_in_turn, feed, RANKS)
            row(
                name,
                " or ".join(f"{rate:,.0f} ({workers} workers)" for workers, rate in rates.items()),
                f"{fetched:.2f}" + (f" for {share:.1%} of the records" if share < 1 else ""),
                f"{max(mixing.classes_in_batches(order).mean() for order in orders):.0f}",
                f"{max(mixing.accuracies(order)[-1] for order in orders):.2f}",
                f"{prepared[name]:.1f} s" if prepares[name] else "none",
                f"{median(seconds for seconds, _ in resumes[name]):.2f} s",
                f"{run(trials.resume, feed, *states[name])[1]:,}",
            )


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


PARTS = ["mixing", "fetching", "speed", "restoring", "billion", "peers"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--corpora", nargs="+", choices=data.CORPORA, default=list(data.CORPORA))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=scratch("results"), help="the folder for the chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    os.environ.update(ENVIRONMENT, LITDATA_DISABLE_VERSION_CHECK="1", LITDATA_CHECK_UPDATES="0")
    data.write_missing()
    with serving(data.ROOT) as url, tempfile.TemporaryDirectory(dir=scratch()) as folder:
        os.environ.update(
            DATA_OPTIMIZER_CACHE_FOLDER=f"{folder}/chunks", DATA_OPTIMIZER_DATA_CACHE_FOLDER=f"{folder}/in"
        )
        bench = Bench(url, Path(folder), arguments)
        for part in arguments.parts or PARTS:
            getattr(bench, part)()
