"""Runs a recipe of `docs/databases.md`. Its arguments are `tasks POSTGRES_URL`, or `stream POSTGRES_URL REDIS_URL`."""

import asyncio
import random
import sys

import psycopg
import redis.asyncio

import asyncpipe as ap
from tests.test_docs import ROOT, blocks

RECIPES = {"ap": ap}
for block in blocks(ROOT / "docs" / "databases.md"):
    if "sqlite3" not in block:
        exec(block, RECIPES)


async def shout(row):
    await asyncio.sleep(0.5 if random.random() < 0.005 else random.uniform(0, 0.1))
    return row[0], row[1].upper()


async def copy_stream(postgres_url, redis_url):
    async with (
        await psycopg.AsyncConnection.connect(postgres_url) as db,
        redis.asyncio.from_url(redis_url, decode_responses=True) as client,
    ):
        messages = RECIPES["messages"](client, "events", "group", "one")
        rows = messages.map(lambda fields: (int(fields["id"]), fields["text"])).map(shout, 32, sloppy=True)
        await rows.write(RECIPES["Results"](db, "stream"), commit_interval=0.1)


if __name__ == "__main__":
    name, *urls = sys.argv[1:]
    asyncio.run(RECIPES["do_tasks"](*urls, shout) if name == "tasks" else copy_stream(*urls))
