import asyncio
import re
import runpy
import subprocess
import sys
from pathlib import Path

from aiohttp import test_utils

SCRIPT = Path(__file__).parents[2] / "examples" / "batching_endpoint.py"


def endpoint(sizes, **options):
    def first_pixel(batch):
        sizes.append(len(batch))
        if (batch < 0).any():
            raise ValueError("the model's own failure")
        return batch[:, 0].astype(int)

    app = runpy.run_path(str(SCRIPT))["make_app"](first_pixel, **options)
    return test_utils.TestClient(test_utils.TestServer(app))


async def ask(client, pixels):
    async with client.post("/predict", json={"pixels": pixels}) as reply:
        return (await reply.json())["digit"] if reply.ok else f"status {reply.status}"


async def test_full_batches_do_not_wait_and_each_request_gets_its_own_answer():
    sizes = []
    async with endpoint(sizes, batch_size=8, wait=3600) as client:
        answers = await asyncio.gather(ask(client, [1, 2]), *(ask(client, [i] * 64) for i in range(24)))
    assert (answers, sizes) == (["status 400", *range(24)], [8, 8, 8])


async def test_a_lone_request_is_answered_and_a_failed_batch_is_not_the_end():
    sizes = []
    async with endpoint(sizes, batch_size=8, wait=0.01) as client:
        assert [await ask(client, [i] * 64) for i in (5, -1, 7)] == [5, "status 500", 7]
    assert sizes == [1, 1, 1]


def test_the_demonstration():
    result = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    requests, calls, accuracy = map(float, re.findall(r"[\d.]+", result.stdout))
    assert calls < requests == 300 and accuracy > 0.9
