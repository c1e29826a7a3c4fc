"""What outlasts the cases: a folder, a server on loopback, foreign executors, and the count of what is open."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
from aiohttp import web
from tqdm import tqdm

from asyncpipe._engine.limits import DEFAULT_BUDGET
from asyncpipe._executors import process as processes
from asyncpipe._io.remote import client, retry
from asyncpipe._util import threads as pool
from asyncpipe.service import make_app
from tests.chaos import sources
from tests.chaos.plans import served_plans
from tests.ops.cache.support import small_caches
from tests.support.pipelines import Speed
from tests.support.processes import worker_statistics

PATIENCE = 10
_THREADS = 3
_DESCRIPTORS_OF_A_WORKER = 3


class Lab:
    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(small_caches())
            stack.enter_context(
                mock.patch.dict(os.environ, ASYNCPIPE_SERVICE_KEY="chaos", XDG_CACHE_HOME=str(self.root))
            )
            stack.enter_context(mock.patch.object(retry.TIMING, "client_linger", 0.001))
            stack.enter_context(mock.patch.object(tqdm, "monitor_interval", 0))
            stack.callback(processes.stop_idle_workers)
            self.threads = stack.enter_context(ThreadPoolExecutor(_THREADS))
            self.processes = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            self._loop = stack.enter_context(_background_loop())
            runner = self._run(self._serve())
            stack.callback(lambda: self._run(runner.cleanup()))
            self.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            self._warm_up()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def check_nothing_is_left(self):
        deadline = time.monotonic() + PATIENCE
        while left := self._open() - self._usual:
            assert time.monotonic() < deadline, f"left behind: {dict(left)}"
            time.sleep(0.0005)

    def forgive(self):
        """Put up with whatever a failed case has left, so that the next one is not blamed for it."""
        gc.collect()
        time.sleep(0.5)
        self._usual = self._open()

    def _open(self):
        workers, process = worker_statistics(), psutil.Process()
        held = _DESCRIPTORS_OF_A_WORKER * workers.workers + workers.arenas
        threads = sum(thread.name.startswith("asyncpipe") for thread in threading.enumerate())
        counts = {
            "threads": threads - len(pool._idle) - workers.reaper_threads,
            "descriptors": process.num_fds() - held if hasattr(process, "num_fds") else 0,
            "busy workers": workers.busy,
            "shared blocks": workers.leased_blocks,
            "generators": len(sources.STARTED) - len(sources.FINISHED),
            "bytes of the budget": DEFAULT_BUDGET.claimed + DEFAULT_BUDGET.reservations,
            "tasks of the server": len(asyncio.all_tasks(self._loop)),
        }
        return +Counter(counts)

    def _warm_up(self):
        """Have the libraries start the threads, and open the descriptors, that they keep."""
        barrier = threading.Barrier(_THREADS)
        list(self.threads.map(barrier.wait, [PATIENCE] * _THREADS))
        self.processes.submit(int).result()
        client.run_on_io_loop(asyncio.sleep(0)).result()
        tqdm.get_lock()
        self._usual = self._open()

    async def _serve(self):
        datasets = {name: plan.build(Speed(0)) for name, plan in served_plans().items()}
        app = web.Application()
        app.router.add_static("/files", self.root)
        app.add_subapp("/service", make_app(datasets, max_streams=1000))
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return runner

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)


@contextlib.contextmanager
def _background_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
