"""The table, the page, the trace and `asyncpipe profile`."""

import asyncio
import json
import os
import subprocess
import sys
from collections import defaultdict
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path

import pytest

import asyncpipe as ap

NAME = '<script>alert(1)</script>"&\x1b[31m\n'


async def wait(x):
    await asyncio.sleep(0.02)
    return x


class Parts(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(machine):
    return machine.measure(ap.count().map(wait, ap.AUTOTUNE, name=NAME).map(wait, 4).prefetch()).report


def test_the_table_shows_stages_settings_and_reasons_and_no_control_characters(report):
    lines = str(report).splitlines()
    assert [line.split()[1] for line in lines if line.startswith(">")] == ["map(wait)"]
    assert "  map(wait): num_parallel_calls=4 (fixed)" in lines
    assert all(line.isprintable() for line in lines)
    assert sum("<script>" in line for line in lines) == 3  # the stage, and its two settings


@pytest.mark.parametrize("method", ["to_html", "_repr_html_"])
def test_the_page_is_self_contained_and_names_stay_text(report, method):
    parts = Parts(getattr(report, method)())
    assert {"table", "svg"} <= parts.tags
    assert not parts.tags & {"script", "link", "img", "iframe"}
    assert not parts.attributes & {"src", "href"}
    assert '<script>alert(1)</script>"&' in parts.text
    assert "num_parallel_calls" in parts.text


def test_the_dict_is_json(report):
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert [stage["name"] for stage in data["stages"]][1:3] == [NAME, "map(wait)"]
    assert data["advice"] == report.advice


async def test_the_trace_has_each_stages_reads_on_tracks_where_none_overlap(tmp_path):
    path = tmp_path / "new" / "trace.json"
    dataset = ap.range(4).parallel_interleave(lambda _: ap.range(3).map(wait, name=NAME), 4).prefetch()
    assert len(await dataset.with_options(trace=path).to_list()) == 12
    events, tracks = json.loads(path.read_text())["traceEvents"], defaultdict(list)
    for span in (event for event in events if event["ph"] == "X"):
        tracks[span["tid"]].append(span)
    assert sum(span["args"]["elements"] for spans in tracks.values() for span in spans if span["name"] == NAME) == 12
    assert all(a["ts"] + a["dur"] <= b["ts"] for spans in tracks.values() for a, b in pairwise(spans))
    assert set(tracks) == {event["tid"] for event in events if event["name"] == "thread_name"}
    assert any(event["ph"] == "C" for event in events)


async def test_a_trace_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(ap.PipelineWarning, match="the trace could not be written"):
        assert await ap.range(3).with_options(trace=tmp_path / "file" / "trace.json").to_list() == [0, 1, 2]


MODULE = """
import asyncio
import asyncpipe as ap
from asyncpipe._util import clock
from tests.tuner.virtual import Machine

# The command runs on virtual time, so that a stall of the real machine changes neither its report nor its warnings.
machine = Machine(setattr)
asyncio.events.new_event_loop = machine.new_loop
clock.stopwatch = machine.clock

async def fetch(x):
    assert asyncio.get_running_loop().time() == machine.now
    print("noise")
    await asyncio.sleep(0.02)

endless = ap.count().map(fetch, 2)
failing = ap.range(3).map(lambda x: 1 / x)
number = 3

def short():
    return ap.range(5)
"""


@pytest.fixture
def profile(tmp_path):
    (tmp_path / "train.py").write_text(MODULE)
    command = [sys.executable, "-m", "asyncpipe", "profile"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    return lambda *words: subprocess.run([*command, *words], cwd=tmp_path, env=env, capture_output=True, text=True)


def test_profile_prints_the_report_and_writes_the_files(profile, tmp_path):
    done = profile("train:endless", "--seconds", "0.5", "--html", "a.html", "--json", "a.json", "--trace", "t.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Bottleneck: map(fetch)" in done.stdout
    assert "Bottleneck: map(fetch)" in Parts((tmp_path / "a.html").read_text()).text
    assert json.loads((tmp_path / "a.json").read_text())["bottleneck"] == "map(fetch)"
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_json_alone_is_all_that_is_printed(profile):
    assert (
        json.loads(profile("train:endless", "--seconds", "0.2", "--json").stdout)["stages"][1]["name"] == "map(fetch)"
    )
    assert json.loads(profile("train.py:short", "--json").stdout)["elements"] == 5


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["train:failing"], 1, "ZeroDivisionError"),
        (["train"], 2, "MODULE:DATASET"),
        (["trian:endless"], 2, "no module 'trian'"),
        (["train:endles"], 2, "its datasets are: endless, failing"),
        (["train:number"], 2, "is int, not a Dataset"),
        (["train:short", "--seconds", "0"], 2, "positive number"),
        (["train:short", "--html", "missing/a.html"], 2, "does not exist"),
    ],
)
def test_profile_says_what_is_wrong(profile, words, status, message):
    done = profile(*words)
    assert done.returncode == status
    assert message in done.stderr
    assert "Traceback" not in done.stderr
