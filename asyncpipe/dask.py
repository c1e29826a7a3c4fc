"""Runs `map` and `interleave` on a Dask cluster."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, ParamSpec, TypeVar

from asyncpipe._executors.external import ClusterExecutor
from asyncpipe._util.extras import require
from asyncpipe._util.tasks import mark_error_as_read

__all__ = ["DaskExecutor"]

P = ParamSpec("P")
T = TypeVar("T")

_RECOUNT_SECONDS = 2.0  # how often the cluster's threads are counted again, since it may grow or shrink
_WORKER_CHECK_SECONDS = 0.5  # how often a task that is pinned to a worker checks that the worker is still there


class DaskExecutor(ClusterExecutor):
    """A `concurrent.futures.Executor` over a `distributed.Client`, plain or asynchronous.

    Pass it as `executor=` to `map`, which sends elements in chunks, or to `interleave`, which runs each inner dataset
    on one worker. Work that is lost with a worker is done again. The scheduler and the workers need asyncpipe
    installed. The client stays the caller's to close. Tasks may be submitted from any thread.

    Args:
        client: A connected client.
        **options: Passed on to `Client.submit`, such as `resources=` or `priority=`.

    >>> from distributed import Client, LocalCluster
    >>> local = dict(host="127.0.0.1", protocol="tcp://", scheduler_port=0, dashboard_address="127.0.0.1:0")
    >>> quiet = dict(scheduler_kwargs={"dashboard": False}, worker_dashboard_address=None)
    >>> with LocalCluster(n_workers=1, processes=False, **local, **quiet) as cluster, Client(cluster) as client:
    ...     list(ap.range(4).map(lambda x: x * x, executor=DaskExecutor(client)))
    [0, 1, 4, 9]
    """

    def __init__(self, client: Any, **options: Any) -> None:
        distributed = require("distributed", "DaskExecutor", "dask[distributed]")
        if not isinstance(client, distributed.Client):
            raise TypeError(f"client must be a distributed.Client, not {type(client).__name__}")
        if reserved := sorted(options.keys() & {"key", "pure", "actor", "actors"}):
            raise TypeError(f"DaskExecutor sets {reserved[0]} itself; leave it out")
        self._client = client
        self._options = options
        self._check_client()
        self._futures: set[concurrent.futures.Future[Any]] = set()  # those that are not done
        self._is_shut_down = False
        info = client.scheduler_info()
        threads = info.get("total_threads") or sum(worker["nthreads"] for worker in info.get("workers", {}).values())
        # The standard executors keep their size under this name, and so that is where a parallel stage looks for it.
        self._max_workers: int = max(1, threads)
        self._threads_counted_at = monotonic()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        return self._submit_to(None, functools.partial(fn, *args, **kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work. The client is left open."""
        self._is_shut_down = True
        if cancel_futures:
            for future in self._futures.copy():
                future.cancel()
        if wait and not self._client.asynchronous:  # waiting on the client's own loop would deadlock
            concurrent.futures.wait([future for future in self._futures.copy() if not future.done()])

    @staticmethod
    def _current_worker() -> str | None:
        address: str = require("distributed", "DaskExecutor").get_worker().address
        return address

    def _submit_to(self, worker: str | None, task: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        if self._is_shut_down:
            raise RuntimeError("this DaskExecutor has been shut down")
        self._check_client()
        future = asyncio.run_coroutine_threadsafe(self._run(worker, task), self._client.loop.asyncio_loop)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def _check_client(self) -> None:
        if self._client.status not in ("running", "connecting"):
            raise RuntimeError(f"the Dask client is {self._client.status}; DaskExecutor needs a connected one")

    async def _run(self, worker: str | None, task: Callable[[], Any]) -> Any:
        """Run `task` on `worker`, or on any worker if that is None or has gone, and return its result.

        This runs on the client's loop, so that neither pickling nor fetching the result holds up the pipeline's loop.
        """
        client = self._client
        options = self._options
        if monotonic() - self._threads_counted_at > _RECOUNT_SECONDS:
            self._threads_counted_at = monotonic()
            self._max_workers = max(1, sum((await client.nthreads(asynchronous=True)).values()))
        if worker is not None:
            # With `allow_other_workers`, Dask would also hand the task to another worker while this one is only busy.
            with self._submitted(task, {**options, "workers": [worker], "allow_other_workers": False}) as fetch:
                while True:
                    await asyncio.wait([fetch], timeout=_WORKER_CHECK_SECONDS)
                    if fetch.done():
                        return fetch.result()
                    if worker not in await client.nthreads(asynchronous=True):
                        break
        with self._submitted(task, options) as fetch:
            await asyncio.wait([fetch])
            return fetch.result()

    @contextlib.contextmanager
    def _submitted(self, task: Callable[[], Any], options: dict[str, Any]) -> Iterator[asyncio.Task[Any]]:
        """Submit `task` to Dask, and give the asyncio task that fetches its result. Leaving frees it on the cluster.

        The fetch must never be cancelled, so wait for it with `asyncio.wait` and not with a plain `await`. A client's
        fetches share one request, and once that has been cancelled, every later fetch of the client may fail. Freeing
        the task ends a fetch that is still waiting.
        """
        future = self._client.submit(task, key=f"asyncpipe-{os.urandom(16).hex()}", pure=False, **options)
        fetch: asyncio.Task[Any] = asyncio.ensure_future(self._client.gather(future, asynchronous=True))
        fetch.add_done_callback(mark_error_as_read)
        try:
            yield fetch
        finally:
            future.release()
