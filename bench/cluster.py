"""A pure-Python map on a two-worker Dask cluster, against two local processes.

    python bench/cluster.py [--elements N] [--rounds N]

The two run in turns, warm, and every output is checked. The cluster's scheduler runs in this process, so the driver's
cost per chunk includes the scheduler's.
"""

import argparse
import statistics
import time

from distributed import Client, LocalCluster

import asyncpipe as ap
from asyncpipe._executors.external import chunk_seconds
from asyncpipe.dask import DaskExecutor

WORKERS, BATCH, STEPS, MODULUS = 2, 64, 3_500, 65_521


def work(x):
    for i in range(STEPS):
        x = (x * 31 + i) % MODULUS
    return x


class Counting(DaskExecutor):
    chunks = 0

    def submit(self, fn, /, *args, **kwargs):
        self.chunks += 1
        return super().submit(fn, *args, **kwargs)


def measure(executor, elements):
    """Wall seconds, and this process's CPU seconds."""
    dataset = ap.range(elements).map(work, WORKERS, executor=executor).batch(BATCH)
    started, cpu_started = time.perf_counter(), time.process_time()
    batches = list(dataset)
    seconds = time.perf_counter() - started, time.process_time() - cpu_started
    offset, slope = work(0), pow(31, STEPS, MODULUS)  # `work` is affine
    if [x for batch in batches for x in batch.tolist()] != [(slope * x + offset) % MODULUS for x in range(elements)]:
        raise SystemExit(f"wrong output from {executor}")
    return seconds


def cost_per_chunk(client, chunks):
    """With calls that do nothing and one element in a chunk, all the CPU time is the chunks' own."""
    executor = Counting(client)
    dataset = ap.range(chunks).map(abs, WORKERS, executor=executor).with_options(max_run_length=1)
    started = time.process_time()
    if list(dataset) != list(range(chunks)):
        raise SystemExit("wrong output from the cluster")
    return (time.process_time() - started) / executor.chunks


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--elements", type=int, default=65_536)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        worker_dashboard_address=None,
    )
    with cluster, Client(cluster) as client:
        executors = {'executor="process"': "process", "DaskExecutor": DaskExecutor(client)}
        runs = {name: [] for name in executors}
        for executor in executors.values():
            measure(executor, min(args.elements, 512))
        for _ in range(args.rounds):
            for name, executor in executors.items():
                runs[name].append(measure(executor, args.elements))
        cost = cost_per_chunk(client, min(args.elements, 300))
        chunk = chunk_seconds(executors["DaskExecutor"])
    medians = {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}
    local = medians['executor="process"'][0]
    print("| Executor | Elements a second | Share of local processes | Driver CPU per element |\n|---|---|---|---|")
    for name, (wall, cpu) in medians.items():
        print(f"| `{name}` | {args.elements / wall:,.0f} | {local / wall:.0%} | {cpu / args.elements * 1e6:.1f} µs |")
    print(
        f"\nA chunk costs the driver and the scheduler {cost * 1e3:.1f} ms of CPU and holds {chunk * 1e3:.0f} ms of "
        f"work, so one driver can feed at most about {chunk / cost:.0f} worker threads."
    )


if __name__ == "__main__":
    main()
