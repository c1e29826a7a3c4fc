"""Two servers that take jobs over HTTP, work on them in a pipeline, and drain it when they are stopped.

`python -m tests.servers.workers KIND` prints its port, and at its end the jobs that it stored and those still queued.
"""

import asyncio
import contextlib
import json
import socket
import sys

import uvicorn
from aiohttp import web
from fastapi import FastAPI

import asyncpipe as ap


async def work(job):
    await asyncio.sleep(0.02)
    return job


@contextlib.asynccontextmanager
async def worker(jobs):
    stored = []

    async def store(batches):
        async for batch in batches:
            stored.extend(batch)

    # No batch is ever full or due, so only the drain delivers it.
    async with ap.from_queue(jobs).map(work, 4).batch(10**6, timeout=3600, collate=list).open() as batches:
        storing = asyncio.create_task(store(batches))
        yield
        batches.drain()
        await storing
    print(json.dumps({"stored": stored, "queued": [jobs.get_nowait() for _ in range(jobs.qsize())]}), flush=True)


def main(kind):
    jobs = asyncio.Queue()

    def add(count):
        for job in range(count):
            jobs.put_nowait(job)
        return jobs.qsize()

    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    if kind == "aiohttp":

        async def handler(request):
            return web.json_response(add(int(request.match_info["count"])))

        async def lifetime(_):
            async with worker(jobs):
                yield

        app = web.Application()
        app.router.add_post("/{count}", handler)
        app.cleanup_ctx.append(lifetime)
        web.run_app(app, sock=listener, print=None)
    else:
        api = FastAPI(lifespan=lambda _: worker(jobs))

        @api.post("/{count}")
        async def endpoint(count: int):
            return add(count)

        uvicorn.Server(uvicorn.Config(api, log_level="warning")).run([listener])


if __name__ == "__main__":
    main(sys.argv[1])
