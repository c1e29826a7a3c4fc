"""Programs and stored data of each release work with today's package. If this fails, today's code is wrong.

Each release is taken from git, and runs in a process of its own.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

RELEASES = {"0.1.0": "309b03e"}
HERE = Path(__file__).parent
ROOT = HERE.parent.parent

pytestmark = pytest.mark.timeout(600)


class Release(NamedTuple):
    package: Path  # the folder that holds its `asyncpipe`
    rest: Path  # its manual and its tests


def export(commit, repository=ROOT):
    command = ["git", "-c", "safe.directory=*", "archive", commit]
    try:
        return subprocess.run(command, cwd=repository, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"this clone lacks the released commit {commit}; fetch the whole history with git fetch --unshallow")


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    release = Release(tmp_path_factory.mktemp("package"), tmp_path_factory.mktemp("rest"))
    with tarfile.open(fileobj=io.BytesIO(export(RELEASES[request.param]))) as archive:
        archive.extractall(release.rest, filter="data")
    (release.rest / "asyncpipe").rename(release.package / "asyncpipe")
    return release


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """Today's package alone, so that it does not bring today's tests along."""
    folder = tmp_path_factory.mktemp("today")
    shutil.copytree(ROOT / "asyncpipe", folder / "asyncpipe")
    return folder


def environment(*paths):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return {**kept, "PYTHONPATH": os.pathsep.join(map(str, paths))}


def python(*arguments, paths, cwd):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment(*paths), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_what_it_stored_opens_and_nothing_is_computed_again(release, today, tmp_path):
    program = shutil.copy(HERE / "program.py", tmp_path)
    where = python("-c", "import asyncpipe; print(asyncpipe.__file__)", paths=[release.package], cwd=tmp_path)
    assert where.startswith(str(release.package))
    python(program, "write", paths=[release.package, release.rest], cwd=tmp_path)
    report = json.loads(python(program, "check", paths=[today, release.rest], cwd=tmp_path))
    assert report["package"].startswith(str(today))
    assert report["cases"] > 80
    assert {kind: names for kind, names in report["problems"].items() if names} == {}


def test_its_manual_runs(release, today):
    """The architecture page is left out: it shows private names, and says so."""
    selection = ["tests/test_docs.py::test_snippets_run", "-k", "not architecture"]
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-W", "ignore"]
    assert " passed" in python("-m", "pytest", *options, *selection, paths=[today], cwd=release.rest)


@pytest.mark.parametrize("released", ["client", "server"])
def test_its_service_talks_to_todays(release, today, tmp_path, released):
    client, server = (release.package, today) if released == "client" else (today, release.package)
    program = shutil.copy(HERE / "service.py", tmp_path)
    targets = [f"{program}:{name}" for name in ("rows", "sloppy", "broken")]
    command = [sys.executable, "-m", "asyncpipe", "serve", *targets, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(server), stdout=subprocess.PIPE, text=True) as process:
        try:
            base = process.stdout.readline().split()[-1]
            found = json.loads(python(program, f"{base}datasets/", paths=[client], cwd=tmp_path))
        finally:
            process.kill()
    remote, local = found.pop("sloppy")
    assert sorted(remote) == sorted(local) == sorted(map(str, range(60)))
    assert {name: len(remote) for name, (remote, _) in found.items()} == {"rows": 30, "a shard": 10, "broken": 4}
    assert [name for name, (remote, local) in found.items() if remote != local] == []


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
def test_a_missing_commit_is_skipped_but_never_in_ci(tmp_path, monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(outcome, match="lacks the released commit"):
        export("0" * 40, tmp_path)


def test_its_pickles_of_public_values_load(release, today, tmp_path):
    values = "[ap.AUTOTUNE, ap.Retry(3, on=OSError), ap.StageStats('take(1)', 1, 0, 8, 0.5, 0.25, *[None] * 5)]"
    imports = "import pickle, pathlib, asyncpipe as ap; path = pathlib.Path('values')"
    python("-c", f"{imports}; path.write_bytes(pickle.dumps({values}))", paths=[release.package], cwd=tmp_path)
    same = python("-c", f"{imports}; print(pickle.loads(path.read_bytes()) == {values})", paths=[today], cwd=tmp_path)
    assert same == "True\n"
