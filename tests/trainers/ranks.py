"""Runs a function on several ranks, which gloo joins on 127.0.0.1."""

import logging
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch

import asyncpipe as ap
from asyncpipe._executors.process import stop_idle_workers

SECONDS = 280

# The frameworks take many seconds to import, so one process does that, and the ranks are forked from it.
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["lightning", "transformers.trainer", "torch._dynamo", "asyncpipe.torch"])


def on_ranks(size, fn, *args):
    """What `fn(*args)` returns on each rank, or None if one has called `kill_job`.

    One rank has no process group. A `PipelineWarning` is an error.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=_run, args=(folder, size, rank, fn, args)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            waiting = {process.sentinel: process for process in ranks}
            while waiting and not any(process.exitcode for process in ranks):
                ended = multiprocessing.connection.wait(waiting, SECONDS)
                assert ended, "the ranks wait for each other"
                for sentinel in ended:
                    waiting.pop(sentinel).join()
        finally:
            for process in ranks:
                process.kill()
                process.join()
        if Path(folder, "killed").exists():
            return None
        assert not (errors := [path.read_text() for path in sorted(Path(folder).glob("*.error"))]), "\n".join(errors)
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(size)]


def _run(folder, size, rank, fn, args):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", ap.PipelineWarning)
    os.chdir(folder)
    os.environ["RANKS_FOLDER"] = folder
    try:
        if size > 1:
            numbers = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": 1}
            os.environ.update({name: str(number) for name, number in numbers.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
            torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=size, rank=rank)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(fn(*args)))
        barrier()
        stop_idle_workers()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"on rank {rank}:\n{traceback.format_exc()}")
        sys.exit(1)


def world():
    """The number of ranks, and this one."""
    distributed = torch.distributed
    return (distributed.get_world_size(), distributed.get_rank()) if distributed.is_initialized() else (1, 0)


def barrier():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def kill_job():
    """All ranks call it, and die as in a crash."""
    Path(os.environ["RANKS_FOLDER"], "killed").touch()
    barrier()
    os.kill(os.getpid(), signal.SIGKILL)
