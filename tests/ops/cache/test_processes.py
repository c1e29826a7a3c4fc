"""A cache on disk among several processes, some of which are killed."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")

# The program never runs a pipeline itself, so it has no threads and can fork a warm writer in a millisecond.
PRELUDE = """
import json, os, pathlib, random, signal, sys, time, traceback, warnings
import numpy as np
import asyncpipe as ap
from asyncpipe._util import clock

clock.stopwatch = lambda: 0.0  # A stall of a busy machine must not bring a warning.
warnings.simplefilter("error", ap.PipelineWarning)
folder = pathlib.Path(sys.argv[1])

def spawn(work):
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)

def outcome(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def log(name, value):
    with open(folder / name, "a") as file:
        file.write(json.dumps(value) + "\\n")

def logged(name):
    path = folder / name
    return list(map(json.loads, path.read_text().split("\\n")[:-1])) if path.exists() else []
"""


def program(source, folder, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source), str(folder)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def test_a_writer_killed_fifty_times_computes_again_only_what_it_had_not_committed(tmp_path):
    lives, whole, last_calls = program(
        """
        from asyncpipe._ops.cache.store import SIZES
        SIZES.min_segment_seconds = 0.002  # Many kills then land in a commit.
        rnd = random.Random(0)

        def work(x):
            log(os.environ["LIFE"], x)
            time.sleep(0.0005)
            return x, np.full(20_000 if x % 7 == 0 else 2, x % 256, np.uint8)

        def write(linger):
            found = []
            for x, array in ap.range(3000).shuffle().map(work).cache(folder / "cache").take(linger):
                assert (array == x % 256).all()
                found.append(x)
            log("passes", found)

        def committed():
            return max([sum(map(int, path.name.split("-")[:2])) for path in folder.rglob("*.segment")], default=0)

        lives = []
        for life in range(50):
            os.environ["LIFE"] = name = f"life-{life}"
            before = committed()
            pid = spawn(lambda: write(2900) or time.sleep(60))
            while life % 10 and not logged(name) and not logged("passes"):  # Every tenth dies while it starts.
                assert os.waitpid(pid, os.WNOHANG) == (0, 0)
                time.sleep(0.002)
            while life % 5 == 1 and committed() == before and not logged("passes"):  # Some commit, however slowly.
                assert os.waitpid(pid, os.WNOHANG) == (0, 0)
                time.sleep(0.002)
            time.sleep(rnd.uniform(0, 0.025))
            os.kill(pid, signal.SIGKILL)
            assert outcome(pid) == -signal.SIGKILL
            lives.append((before, logged(name)))
        os.environ["LIFE"], before = "finisher", committed()
        assert outcome(spawn(lambda: write(-1))) == 0
        lives.append((before, logged("finisher")))
        os.environ["LIFE"] = "reader"
        assert outcome(spawn(lambda: write(-1))) == 0
        assert logged("passes")[-1] == logged("passes")[-2]
        print(json.dumps([lives, logged("passes")[-1], logged("reader")]))
        """,
        tmp_path,
    )
    assert (sorted(whole), last_calls) == (list(range(3000)), [])
    starts = [start for start, _ in lives]
    assert starts == sorted(starts) and len(set(starts)) > 5
    for start, calls in lives:
        assert not start or calls == whole[start : start + len(calls)]
    assert not list(tmp_path.rglob("*.partial"))


def test_writers_in_several_processes_all_get_right_data(tmp_path):
    passes, stored = program(
        """
        def work(x):
            if x == 100:  # Nobody finishes before all have begun.
                log("begun", os.getpid())
                while len(logged("begun")) < 3:
                    time.sleep(0.005)
            time.sleep(0.0002)
            return x

        def write():
            dataset = ap.range(400).map(work, executor="thread").shuffle(150).cache(folder / "cache")
            log("passes", list(dataset))

        assert [outcome(pid) for pid in [spawn(write) for _ in range(3)]] == [0, 0, 0]
        assert outcome(spawn(write)) == 0 and len(logged("begun")) == 3
        print(json.dumps([logged("passes"), sum(int(path.name.split("-")[1]) for path in folder.rglob("*.segment"))]))
        """,
        tmp_path,
    )
    assert [sorted(found) for found in passes] == [list(range(400))] * 4
    assert passes[3] in passes[:3] and stored == 400
    assert not list(tmp_path.rglob("*.partial"))


def test_another_process_with_another_hash_seed_reads_it_and_resumes_in_it(tmp_path):
    source = """
        import dataclasses

        STOP = {"the", "a", "of", "and", frozenset({"x", "y"})}

        @dataclasses.dataclass
        class Token:
            word: str

        class Tokenizer:
            def __init__(self):
                self.kinds = {str, bytes}

            def __call__(self, word):
                log("calls", word)
                return Token(word) if word not in STOP and word not in {"to", "be", "or"} else None

        dataset = ap.from_items("to be a bee of note".split()).map(Tokenizer()).cache(folder / "cache")
        state = folder / "state"
        with dataset.open(state=state.read_bytes() if state.exists() else None) as iterator:
            head = [next(iterator) for _ in range(2)]
            state.write_bytes(iterator.save())
            print(json.dumps([[token and token.word for token in [*head, *iterator]], len(logged("calls"))]))
    """
    words = [None, None, None, "bee", None, "note"]
    assert program(source, tmp_path, PYTHONHASHSEED="1") == [words, 6]
    assert program(source, tmp_path, PYTHONHASHSEED="2") == [words[2:], 6]
