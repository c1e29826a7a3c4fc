"""Telling installed packages from the user's own modules, wherever the import path leads."""

import importlib
import sys

import pytest

from asyncpipe._executors.process.function_payload import ParentEnvironment, pickle_function
from asyncpipe._util.origins import Origin, origin_of

SOURCE = "SCALE = 1\ndef scaled(x): return SCALE * x\n"
RECORD = "shelf/__init__.py,sha256=abc,0\nshelf/tools.py,sha256=abc,40\nshelf-1.dist-info/RECORD,,\n"
LAYOUTS = {
    "pip's target folder": ("libs", {"shelf-1.dist-info/RECORD": RECORD}, Origin.INSTALLED),
    "another environment": ("env/site-packages", {}, Origin.INSTALLED),
    "a system's packages": ("usr/dist-packages", {"shelf-1.egg-info/PKG-INFO": ""}, Origin.INSTALLED),
    "a plain folder": ("src", {}, Origin.LOCAL),
    "a project below a folder of packages": ("site-packages/project", {}, Origin.LOCAL),
    "beside an installed package": ("job", {"other-1.dist-info/RECORD": "other/tools.py,,\n"}, Origin.LOCAL),
    "in an installed package's namespace": ("job", {"shelf-1.dist-info/RECORD": "shelf/more.py,,\n"}, Origin.LOCAL),
    "an editable install": ("src", {"shelf-1.dist-info/RECORD": "__editable__.shelf-1.pth,,\n"}, Origin.LOCAL),
    "an older editable install": ("src", {"shelf.egg-info/SOURCES.txt": "shelf/tools.py\n"}, Origin.LOCAL),
    "metadata without a record": ("src", {"shelf-1.dist-info/METADATA": ""}, Origin.LOCAL),
}


@pytest.fixture
def import_tools(write, tmp_path, monkeypatch):
    def import_tools(folder, files):
        for name, text in {"shelf/__init__.py": "", "shelf/tools.py": SOURCE, **files}.items():
            write(text, f"{folder}/{name}")
        monkeypatch.syspath_prepend(f"{tmp_path}/{folder}/")
        return importlib.import_module("shelf.tools")

    yield import_tools
    del sys.modules["shelf"], sys.modules["shelf.tools"]


@pytest.mark.parametrize(("folder", "files", "origin"), LAYOUTS.values(), ids=LAYOUTS)
def test_only_the_users_own_modules_are_searched_for_constants(import_tools, folder, files, origin):
    tools = import_tools(folder, files)
    assert origin_of("shelf.tools") is origin
    is_own = origin is Origin.LOCAL
    assert (b"SCALE" in pickle_function("map", tools.scaled).data) == is_own
    assert ("shelf.tools" in ParentEnvironment.capture().module_specs) == is_own


def test_a_package_that_has_left_the_import_path_cannot_be_imported_by_a_worker(import_tools):
    import_tools("env/site-packages", {})
    assert origin_of("shelf.tools") is Origin.INSTALLED
    del sys.path[0]
    assert origin_of("shelf.tools") is Origin.UNREACHABLE
