"""Where a pool gets its workers."""

from collections.abc import Callable
from functools import partial

from asyncpipe._executors.process.function_payload import FunctionPayload, ParentEnvironment, pickle_function
from asyncpipe._executors.process.registry import registry
from asyncpipe._executors.process.sharing import Claim, Job, Needs, dispatcher
from asyncpipe._executors.process.worker_process import WorkerProcess
from asyncpipe._executors.work_queue import WorkQueue
from asyncpipe._util.tasks import call_unless_closed
from asyncpipe.errors import WorkerError


class Launcher:
    """Gets workers for one pool from the set that all pools share, each with the queue's function on its way to it.

    Its methods are called on the queue's loop, and none blocks. `on_change` is called there when a worker has arrived,
    when one is wanted elsewhere, and when there is an `error`. Every worker is either handed out by `take_worker` or,
    after `close`, released to the registry.
    """

    def __init__(
        self,
        queue: WorkQueue,
        needs: Needs,
        on_change: Callable[[], None],
        make_payload: Callable[[], FunctionPayload] | None,
    ) -> None:
        """`make_payload` is called on a thread, in place of pickling the queue's function."""
        self._make_payload = make_payload or partial(pickle_function, queue.name, queue.fn, same_machine=True)
        self._queue = queue
        self._claim = Claim(queue.limit, needs, partial(call_unless_closed, queue.loop, on_change))
        self._has_begun = False
        dispatcher.add(self._claim)

    @property
    def error(self) -> BaseException | None:
        """Why no more workers will come."""
        return self._claim.error

    @property
    def has_worker(self) -> bool:
        """Whether any worker has been given to the pool, or is on its way, and has not been let go of."""
        return bool(self._claim.workers)

    @property
    def wanted_elsewhere(self) -> frozenset[WorkerProcess]:
        """The workers that should get no more calls, and be released once they are free."""
        return self._claim.wanted_elsewhere

    def want(self, count: int) -> None:
        """Say how many workers the pool could use now, with those that it has."""
        dispatcher.want(self._claim, count)
        if count and not self._has_begun:
            self._has_begun = True
            self._queue.owner.wait_at_close(registry.run_on_thread(self._prepare_job))

    def take_worker(self) -> WorkerProcess | None:
        """A worker that has been sent the function, though it may still be loading it; or None."""
        return self._claim.take_arrival()

    def release(self, worker: WorkerProcess) -> None:
        """Give back a worker that is not busy."""
        self.forget(worker)
        registry.release(worker)

    def forget(self, worker: WorkerProcess) -> None:
        """Take note that a worker is no longer the pool's."""
        dispatcher.forget(self._claim, worker)

    def take_error(self) -> BaseException:
        """Return `error` and forget it, because its traceback refers to this object."""
        error = self._claim.error
        assert error is not None
        self._claim.error = None
        if not isinstance(error, OSError):
            return error
        explained = WorkerError(f"{self._queue.name}: a worker process cannot be started: {error}")
        explained.__cause__ = error
        return explained

    def close(self) -> None:
        """The workers that have been handed out are then the pool's to release."""
        dispatcher.remove(self._claim)

    def _prepare_job(self) -> None:
        """On a thread, and only once, so that all the workers of a pass get the same function and environment."""
        queue = self._queue
        try:
            job = Job(self._make_payload(), ParentEnvironment.capture(), has_timeout=queue.timeout is not None)
            dispatcher.begin(self._claim, job)
        except BaseException as error:
            self._claim.error = error
            self._claim.notify()
