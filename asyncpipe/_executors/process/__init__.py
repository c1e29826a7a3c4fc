"""Makes the calls of a `WorkQueue` in worker processes (`executor="process"`).

    pool              `ProcessPool`, the workers of one pass: feeds them, and handles stalls, timeouts and deaths
    lazy_pool         stands in for a pool while its code is imported
    numbered          a pool of one process for each number, for functions that must know their worker
    launcher          gets workers for one pool
    sharing           the `Dispatcher`, which decides which pool has which worker, and how many there are
    registry          keeps idle workers for the next pass, and ends workers
    spawn             starts one
    function_payload  what a worker needs before its first call: the pickled function and the parent's environment
    worker_process    the parent's end of one worker
    transport         packs chunks and unpacks their outcomes
    arguments         pickles a chunk's arguments
    large_pickles     unpickles a large result without holding the GIL for long
    background        the thread on which large values are packed and unpacked
    shared_memory     the arena for large arrays, and the buffers set aside in it for results
    results           turns a worker's outcome back into a value or a `Failure`
    external_chunks   the same chunks and pickling, for the processes of a user's own executor
    worker/           the code that runs in a worker, and the formats that both sides share

`import asyncpipe` loads none of these modules but `lazy_pool`, which is small.

Starting
--------
A worker is a fresh interpreter, not a fork, and it never runs the user's main script. When a pool has calls and too few
workers, its `Launcher` pickles the function on a thread. The dispatcher then gives the pool idle workers or new ones,
and sends each a LOAD message. When the pool closes, its workers become idle for a minute with the function still
loaded, so that the next pass starts at once.

Sharing
-------
A worker has the calls of one pool at a time, so a death or a timeout concerns that pool alone. Each pool has a `Claim`
that says how many workers it could use. An idle worker goes to any claim, and the bounds concern only starting one:

- Tuned pools together get one worker for each core of the budget, or as many as the largest of their limits.
- A pool with a fixed limit gets workers of its own, until the set reaches its *ceiling*.

A claim that gets no worker that way waits in line, and the dispatcher asks other pools for theirs: at once for a spare
one, and after a *turn* for one of a pool that has more. That pool stops feeding the worker and releases it once it is
free. The worker keeps the functions of all open pools, so a change costs one short LOAD. The workers of an interleave
are *exclusive*, and are never asked for, because they hold its open inputs.

Calls may be stuck, or wait for each other, and a pool's loop may be blocked. So a claim that makes no progress for some
time gets workers beyond the bounds. That is what rules out a deadlock.

The path of one chunk
---------------------
A *chunk* is a list of calls that travels as one message, because a message costs far more than a cheap call does.

1. The stage appends calls to `WorkQueue.todo` and calls `ProcessPool.wake`.
2. `ProcessPool._feed` has the `Chunker` take about 25 ms of work, going by how long earlier calls took. A worker gets
   one chunk to run, and a second to wait in its socket.
3. `Transport.send` pickles the arguments. `WorkerProcess.send_chunk` numbers the calls, records them as *pending*, and
   writes a CHUNK message. The socket never blocks the event loop; what does not fit is written later.
4. In the worker, `ChunkRunner.run` makes the calls in order. It encodes each result or exception as an *outcome*, and
   sends the outcomes in a RESULTS message.
5. The event loop sees the socket become readable and calls `ProcessPool._on_readable`. `Transport.receive` pairs the
   outcomes with the oldest pending calls, decodes them, appends them to `WorkQueue.done` and notifies the stage.

If a chunk cannot be pickled or unpickled, its calls are *isolated*: each is sent again alone, so that only the one at
fault fails.

Shared memory
-------------
Arrays of 32 KiB or more do not go through the socket. All workers map one region, the `Arena`, in which only the parent
allocates. It copies the arguments' arrays there. It also sets a buffer aside for each result, sized by earlier results,
and the worker writes the result's arrays into that. The arrays that the consumer gets are views of the buffer, which is
reused once they have been freed. If the results go straight into batches, each buffer is the call's row of its batch,
so that stacking copies nothing. Whatever does not fit goes through the socket, so a shortage only costs speed.

Large values
------------
No step on the loop handles more than a few megabytes. The socket is read and written in turns, and pickles travel as
attachments, which are not copied. The rest of the work on a large value is done on a thread, and in short steps or
without the GIL, since one long call of C code on any thread would hold the loop just as well.

Stalls and timeouts
-------------------
Each worker writes the number and the start time of its running call to a small shared *status page*, which
`ProcessPool._check_progress` reads on a timer. If a call has run for longer than the timeout, the worker is killed. If
a worker has merely been silent for too long, the pool *recalls* the calls that wait behind the slow one. A second
thread in the worker answers with the outcomes that are ready, and gives up the calls that have not started.

A worker's death
----------------
The socket reports end-of-file, and `ProcessPool._reap` waits on a thread until the process has gone. Only then may its
calls go to other workers, since until then it could write to their buffers. `ProcessPool._on_exit` reads the status
page and fails the call that was running, with a `WorkerError`, or a `TimeoutError` if it was killed for that. The other
pending calls are sent again, even those that had finished without being reported, and a new worker is started. If
workers keep dying outside any call, the pass ends with an error. If the parent dies, its workers are killed.
"""


def stop_idle_workers() -> None:
    """End the workers that wait for another pass, and free their shared memory. Returns once they are gone."""
    from asyncpipe._executors.process.registry import registry

    registry.stop_idle_workers()
