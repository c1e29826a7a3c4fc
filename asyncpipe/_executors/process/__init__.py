"""Worker processes. The machinery is loaded on first use, so that importing asyncpipe stays quick."""

import sys

from asyncpipe._executors.work_queue import Workers, WorkQueue


def ProcessWorkers(board: WorkQueue) -> Workers:
    from asyncpipe._executors.process.pool import ProcessPool

    return ProcessPool(board)


def stop_idle_workers() -> None:
    """End the workers that wait for another pass, and free their shared memory. Returns once they are gone."""
    if reserve := sys.modules.get(f"{__name__}.idle_workers"):
        reserve.stop_idle()
