"""Runs a chunk of calls in a process that belongs to somebody else's executor."""

import os
import pickle
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from asyncpipe._executors.process.worker import classes, outcomes
from asyncpipe._executors.process.worker.pickling import WorkerPickler
from asyncpipe._executors.process.worker.program import KEPT, Program, reseed

_lock = threading.Lock()
_programs: dict[bytes, Program] = {}
_last_pass = b""
_reseeded = b""  # the process that was, for a forked one starts with its parent's generators


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _programs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def run_chunk(
    token: bytes, key: bytes, function: bytes | None, count: int, data: bytes, budget: float, timeout: float | None
) -> tuple[list[Any], float, float] | str | None:
    """The outcomes of as many calls as `budget` seconds allow, with their seconds and CPU seconds.

    None asks for the function, and a string says why it cannot be loaded. `token` starts with the pass's own bytes.
    """
    try:
        program = _load(token[:8], key, function)
    except Exception as error:
        return "".join(traceback.format_exception(error, limit=-3)).strip()
    if program is None:
        return None
    try:
        arguments = pickle.loads(data)
    except Exception as error:
        return [outcomes.unreadable(error) if count == 1 else (outcomes.UNREAD,)], 0.0, 0.0
    packer, results = WorkerPickler(peer=program.parent, trust_hooks=True), []
    started, cpu_started, cpu_elsewhere = time.perf_counter(), time.thread_time(), 0.0
    for argument in arguments:
        if timeout is None:
            outcome = _call(program.fn, argument, packer)
        else:
            outcome, cpu = _call_within(timeout, program, argument)
            cpu_elsewhere += cpu
        results.append(outcome)
        if time.perf_counter() - started > budget:
            break
    return results, time.perf_counter() - started, time.thread_time() - cpu_started + cpu_elsewhere


def _load(this_pass: bytes, key: bytes, function: bytes | None) -> Program | None:
    global _last_pass, _reseeded
    with _lock:
        program = _programs.pop(key, None) or (None if function is None else Program(function))
        if program is None:
            return None
        _programs[key] = program
        if len(_programs) > KEPT:
            del _programs[next(iter(_programs))]
        if this_pass != _last_pass:
            _last_pass = this_pass
            program.activate()
        if classes.process_uid() not in (_reseeded, program.parent):
            _reseeded = classes.process_uid()
            reseed()
        return program


def _call(fn: Callable[[Any], Any], argument: Any, packer: WorkerPickler) -> Any:
    try:
        result = fn(argument)
    except BaseException as error:
        return outcomes.encode_error(packer, error)
    return outcomes.encode_result(packer, result)


def _call_within(timeout: float, program: Program, argument: Any) -> tuple[Any, float]:
    """The process is not ours to kill, so a call that takes too long is left to itself on a thread."""
    finished: list[tuple[Any, float]] = []

    def call() -> None:
        finished.append(
            (_call(program.fn, argument, WorkerPickler(peer=program.parent, trust_hooks=True)), time.thread_time())
        )

    thread = threading.Thread(target=call, name="asyncpipe-call", daemon=True)
    thread.start()
    thread.join(timeout)
    return finished[0] if finished else ((outcomes.OVERDUE,), 0.0)
