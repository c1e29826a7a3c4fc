"""Pipelines in a real Jupyter kernel, which has a running loop, no importable `__main__` and its own Ctrl-C."""

import pytest
from jupyter_client import KernelManager

PATIENCE = 60

# ipykernel 7 acts on the interrupt of an awaiting cell only when its loop next wakes, even for `asyncio.sleep`.
HEARTBEAT = """
def beat():
    asyncio.get_running_loop().call_later(0.1, beat)

beat()
"""


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, cell):
        """What the cell printed. It must raise nothing and leave stderr empty."""
        printed, error = self._execute(cell, None)
        assert error is None, "\n".join(error["traceback"])
        return printed

    def interrupt(self, cell):
        """Interrupt the cell, once, when it has printed "stuck", and give the name of its error."""
        return self._execute(cell, "stuck")[1]["ename"]

    def _execute(self, cell, cue):
        request = self._client.execute(cell, stop_on_error=False)
        streams, error = {"stdout": "", "stderr": ""}, None
        while True:
            message = self._client.get_iopub_msg(timeout=PATIENCE)
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                streams[content["name"]] += content["text"]
                if cue is not None and cue in streams["stdout"]:
                    cue = None
                    self._manager.interrupt_kernel()
            elif kind == "error":
                error = content
            elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
                assert streams["stderr"] == ""
                return streams["stdout"].strip(), error


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        patch.delenv("PYTEST_CURRENT_TEST", raising=False)  # with it, the kernel does not capture what workers print
        manager = KernelManager(ip="127.0.0.1", connection_file=str(folder / "connection.json"))
        manager.start_kernel(cwd=folder)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(PATIENCE)
        kernel = Kernel(manager, client)
        kernel.run("import asyncio, dataclasses, os, threading, time, psutil\nimport asyncpipe as ap")
        kernel.run(HEARTBEAT)
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_both_loops_work_at_the_top_level(kernel):
    kernel.run("""
async def double(x):
    await asyncio.sleep(0.001)
    return 2 * x

doubled = ap.range(3).map(double, 2).prefetch()
""")
    assert kernel.run("async for x in doubled: print(x)").split() == ["0", "2", "4"]
    assert kernel.run("for x in doubled: print(x)").split() == ["0", "2", "4"]
    assert kernel.run("print(await doubled.to_list(), list(doubled))") == "[0, 2, 4] [0, 2, 4]"
    assert kernel.run("print(repr(doubled))") == "Dataset(range(0, 3).map(double).prefetch())"


def test_an_iterator_is_read_over_several_cells(kernel):
    kernel.run("it = aiter(ap.range(9).prefetch(2))")
    assert [kernel.run("print(await anext(it))") for _ in range(2)] == ["0", "1"]
    assert kernel.run("await it.aclose(); print([x async for x in it])") == "[]"


def test_process_maps_take_what_cells_define_and_redefine(kernel):
    kernel.run("""
@dataclasses.dataclass
class Point:
    x: int
    worker: int

class Odd(Exception):
    pass

class Scale:
    def __call__(self, x):
        return helper(x) * FACTOR

def helper(x):
    return x + 1

def place(x):
    if x % 2:
        raise Odd(x)
    return Point(x, os.getpid())

FACTOR = 2
scaled = ap.range(3).map(Scale(), 1, executor="process")
""")
    assert kernel.run("print(list(scaled))") == "[2, 4, 6]"
    kernel.run("FACTOR = 10\ndef helper(x): return x + 2")
    assert kernel.run("print(await scaled.to_list())") == "[20, 30, 40]"
    cell = """
points = list(ap.range(4).map(place, 1, executor="process").ignore_errors(Odd))
print([(type(point) is Point, point.x, point.worker != os.getpid()) for point in points])
"""
    assert kernel.run(cell) == "[(True, 0, True), (True, 2, True)]"


@pytest.mark.parametrize("prefix", ["", "async "])
def test_interrupting_a_cell_closes_its_pipeline_and_loses_nothing(kernel, prefix):
    kernel.run("""
hang, cleaned, seen = True, [], []

async def fetch(x):
    if x == 3 and hang:
        try:
            print("stuck", flush=True)
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0)
            cleaned.append(x)
    return x

fetched = ap.range(6).map(fetch, 2)
""")
    cell = f"{prefix}with fetched.open() as it:\n    {prefix}for x in it:\n        seen.append(x)"
    assert kernel.interrupt(cell) == ("CancelledError" if prefix else "KeyboardInterrupt")
    cell = "hang = False\nprint(cleaned, seen + list(fetched.open(state=it.save())))"
    assert kernel.run(cell) == "[3] [0, 1, 2, 3, 4, 5]"


@pytest.mark.parametrize("prefix", ["", "async "])
def test_interrupting_a_bare_loop_ends_a_stuck_worker(kernel, prefix):
    kernel.run("""
def stall(x):
    if x:
        time.sleep(600)
    return os.getpid()
""")
    cell = f"""
{prefix}for worker in ap.range(2).map(stall, 1, executor="process").prefetch(2).with_options(max_run_length=1):
    print("stuck", flush=True)
"""
    assert kernel.interrupt(cell) == ("CancelledError" if prefix else "KeyboardInterrupt")
    cell = """
while psutil.pid_exists(worker):
    await asyncio.sleep(0.02)
print(list(ap.range(2).map(lambda x: -x, 1, executor="process")))
"""
    assert kernel.run(cell) == "[0, -1]"
