"""How a map's calls are made. None of it changes the elements."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from asyncpipe import _checks as checks
from asyncpipe._engine.calls import is_async
from asyncpipe._engine.limits import AUTOTUNE, Autotune
from asyncpipe._executors.retry import Retry


@dataclass(frozen=True)
class Settings:
    parallelism: int | Autotune | None = None  # None: one call at a time, and only on demand
    executor: str | Executor | None = None
    buffer_size: int | Autotune | None = None
    retry: Retry | None = None
    timeout: float | None = None
    keyed: bool = False  # the arguments are (element, key) pairs, made for `random_map`

    @property
    def simple(self) -> bool:
        """Whether plain calls on the loop, one after another, are all that is asked."""
        return self.parallelism is None and self.retry is None and self.timeout is None


def checked_settings(
    fn: Callable[..., Any], num_parallel_calls: Any, executor: Any, buffer_size: Any, retries: Any, timeout: Any
) -> Settings:
    parallelism = checks.tunable("num_parallel_calls", num_parallel_calls, 1)
    buffer_size = checks.tunable("buffer_size", buffer_size, 0)
    timeout = None if timeout is None else checks.seconds("timeout", timeout)
    retry = (
        retries if isinstance(retries, Retry) else Retry(checks.integer("retries", retries, 0, "a count or a Retry"))
    )
    if not isinstance(executor, Executor):
        if executor is not None and not isinstance(executor, str):
            raise TypeError(f"executor must be a name or a concurrent.futures.Executor, not {executor!r}")
        checks.choice("executor", executor, ("inline", "thread", "process", "auto", None))
    if is_async(fn):
        if executor not in (None, "inline", "auto"):
            raise TypeError(f"executor={executor!r} cannot run a coroutine function; leave executor out")
    elif executor == "inline" and timeout is not None:
        raise ValueError('timeout cannot interrupt a plain function with executor="inline"; use "thread" or "process"')
    if parallelism is None and executor is not None and (executor != "inline" or is_async(fn)):
        parallelism = AUTOTUNE
    return Settings(parallelism, executor, buffer_size, retry if retry.retries else None, timeout)
