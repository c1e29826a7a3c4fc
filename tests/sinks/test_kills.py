"""Real kills, and a real limit on the disk. `killed.py` has the job and the checks."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = [pytest.mark.usefixtures("user_cache"), pytest.mark.timeout(900)]


def python(*arguments):
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("mode", ["steps", "overwrite"])
def test_a_job_is_killed_at_every_step(mode, tmp_path):
    assert int(python("-m", "tests.sinks.killed", mode, tmp_path)) > 50


@pytest.mark.keeps_resources
def test_a_job_on_s3_is_killed_at_every_step(bucket):
    assert int(python("-m", "tests.sinks.killed", "steps", "s3://data/kills", json.dumps(bucket[1]))) > 12


def test_jobs_are_killed_200_times_at_random(tmp_path):
    assert int(python("-m", "tests.sinks.killed", "random", tmp_path)) == 200


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_disk_that_takes_no_more_names_the_element_and_the_job_goes_on(kind, tmp_path):
    program = f"""
import asyncio, resource, sys
import asyncpipe as ap

rows = ap.range(30_000).map(lambda n: {{"n": n, "text": f"{{n:200}}"}})
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, most))
try:
    asyncio.run(rows.write_{kind}(sys.argv[1]))
except OSError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
asyncio.run(rows.write_{kind}(sys.argv[1]))
assert list(ap.read_{kind}(sys.argv[1] + "/*")) == list(rows)
"""
    said = python("-W", "ignore:map", "-c", program, tmp_path)
    assert f"write_{kind}: element " in said and "File too large" in said
