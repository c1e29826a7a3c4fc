"""Where a module comes from: whether it is installed or the user's own, and whether another process can import it.

Worker processes import this module, so it must not import the rest of asyncpipe, asyncio or NumPy.
"""

import contextlib
import enum
import functools
import os
import site
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_STANDARD_LOADER_MODULES = {"_frozen_importlib_external", "importlib._bootstrap_external", "zipimport"}
_PACKAGE_FOLDER_NAMES = {"site-packages", "dist-packages"}
_MAX_REMEMBERED_FILES = 1 << 15  # more than a large program imports, since each pass asks about them all
_PORTABLE_MODULE_NAME = "_asyncpipe_portable"
_portable_module = sys.modules.setdefault(_PORTABLE_MODULE_NAME, types.ModuleType(_PORTABLE_MODULE_NAME))


def is_installed(file: str) -> bool:
    """Whether `file` belongs to the standard library or to an installed package, and so is not the user's own.

    A package need not be in this interpreter's environment: `PYTHONPATH` or a `.pth` file may lead to it. An editable
    install leaves its files where the user edits them, so they do not count.
    """
    if file.startswith(_environment_folders()):
        return True
    return _is_installed_on_path(file, tuple(entry for entry in sys.path if type(entry) is str))


@functools.cache
def _environment_folders() -> tuple[str, ...]:
    """The folders of this interpreter's standard library and packages, each with a trailing separator."""
    folders = [os.path.dirname(types.__file__), *site.getsitepackages(), site.getusersitepackages()]
    # On Windows, `site` lists the environment's root too, and the user's project may lie under that.
    return tuple(os.path.join(folder, "") for folder in folders if folder and folder != sys.prefix)


@functools.lru_cache(_MAX_REMEMBERED_FILES)
def _is_installed_on_path(file: str, import_path: tuple[str, ...]) -> bool:
    for entry in import_path:
        try:
            folder = os.path.abspath(entry)
        except OSError:  # it is relative, and the working folder has been deleted
            continue
        start, inside, name = os.path.normpath(file).partition(os.path.join(folder, ""))
        if start or not inside:
            continue
        # The folder's name is enough, since some system packagers delete the records.
        if os.path.basename(folder) in _PACKAGE_FOLDER_NAMES or name.replace(os.sep, "/") in _recorded_files(folder):
            return True
    return False


@functools.cache
def _recorded_files(folder: str) -> frozenset[str]:
    """The paths, from `folder`, of the files that an installer has put there. The user's own may lie beside them.

    `importlib.metadata` would not do: it takes the sources of an editable install for installed files.
    """
    files: set[str] = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info"):
                with contextlib.suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
                    files.update(os.fsdecode(line.partition(b",")[0]) for line in record)
    return frozenset(files)


class Origin(enum.Enum):
    """What another process would get if it imported a module by name."""

    INSTALLED = enum.auto()  # the standard library, an installed package, or asyncpipe
    LOCAL = enum.auto()  # the user's own, and importable
    HOOKED = enum.auto()  # the user's own and importable, but loaded by an import hook, as pytest loads tests
    UNREACHABLE = enum.auto()  # `__main__`, made in memory, or loaded from a file that the import path does not lead to


def origin_of(name: str) -> Origin:
    """Classify the module that `sys.modules` holds under `name`, without importing anything."""
    module = sys.modules.get(name)
    top_level = name.partition(".")[0]
    if module is None or top_level in ("__main__", "__mp_main__"):
        return Origin.UNREACHABLE
    if top_level in ("asyncpipe", _PORTABLE_MODULE_NAME):
        return Origin.INSTALLED

    attributes = getattr(module, "__dict__", {})  # asking a lazy module for an attribute would make it load
    file = attributes.get("__file__")
    if not isinstance(file, str):
        if top_level in sys.stdlib_module_names or top_level in sys.builtin_module_names:
            return Origin.INSTALLED
        # Extension packages create submodules that have no file.
        if top_level != name and origin_of(top_level) is Origin.INSTALLED:
            return Origin.INSTALLED
        return Origin.LOCAL if _find_spec(name) else Origin.UNREACHABLE

    # A compiled extension counts as installed wherever it lies, since it can only be pickled by name.
    if is_installed(file) or not file.endswith((".py", ".pyc")):
        return Origin.INSTALLED
    spec = _find_spec(name)
    if spec is None or spec.origin is None or os.path.realpath(spec.origin) != os.path.realpath(file):
        return Origin.UNREACHABLE
    loader_class = type(attributes.get("__loader__"))
    return Origin.LOCAL if loader_class.__module__ in _STANDARD_LOADER_MODULES else Origin.HOOKED


def _find_spec(name: str) -> ModuleSpec | None:
    """What a fresh import would find. `importlib.util.find_spec` would answer from `sys.modules` instead."""
    package_name = name.rpartition(".")[0]
    try:
        search_path = None
        if package_name:
            package = _find_spec(package_name)
            if package is None or package.submodule_search_locations is None:
                return None
            search_path = list(package.submodule_search_locations)
        for finder in sys.meta_path:
            if spec := finder.find_spec(name, search_path):
                return spec
    except Exception:  # a third party's finder may raise anything
        return None
    return None


def portable(fn: F) -> F:
    """Make pickles refer to `fn` through a synthetic top-level module. Its name must be unique among such functions.

    Unpickling a reference to `asyncpipe.x.y` imports the whole of `asyncpipe`, which a worker process avoids. The
    receiver must have imported the module that defines `fn`.
    """
    fn.__module__ = _PORTABLE_MODULE_NAME
    setattr(_portable_module, fn.__name__, fn)
    return fn
