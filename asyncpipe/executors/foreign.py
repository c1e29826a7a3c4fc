"""Workers on any `concurrent.futures.Executor`."""

from concurrent.futures import Executor

from asyncpipe.executors.board import Board, Workers


def ForeignWorkers(board: Board, executor: Executor) -> Workers:
    from asyncpipe.executors.guests.calls import Guests

    return Guests(board, executor)
