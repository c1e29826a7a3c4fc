"""Worker processes. The machinery is loaded on first use, so that importing asyncpipe stays quick."""

import sys

from asyncpipe.executors.board import Board, Workers


def ProcessWorkers(board: Board) -> Workers:
    from asyncpipe.executors.processes.crew import Crew

    return Crew(board)


def stop_idle_workers() -> None:
    """End the workers that wait for another pass, and free their shared memory. Returns once they are gone."""
    if reserve := sys.modules.get(f"{__name__}.reserve"):
        reserve.stop_idle()
