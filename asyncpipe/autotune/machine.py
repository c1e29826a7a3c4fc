"""The machine's memory, for `executors.processes.arena`."""

from asyncpipe.machine import available_memory

__all__ = ["available_memory"]
