"""Where a module comes from: whether it is installed or the user's own, and whether another process can import it.

Worker processes import this module, so it must not import the rest of asyncpipe, asyncio or NumPy.
"""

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
_PORTABLE_MODULE_NAME = "_asyncpipe_portable"
_portable_module = sys.modules.setdefault(_PORTABLE_MODULE_NAME, types.ModuleType(_PORTABLE_MODULE_NAME))


@functools.cache
def installed_folders(*, broad: bool = False) -> tuple[str, ...]:
    """The folders of the standard library and of installed packages, each with a trailing separator.

    The broad list adds asyncpipe's own folder, the installation paths that `sysconfig` names and, on Windows, the
    root of the environment. Fingerprints use that list, so the identities of stored caches depend on it.
    """
    site_folders = [*site.getsitepackages(), site.getusersitepackages()]
    if broad:
        import sysconfig  # here, because worker processes do not need it and should start quickly

        folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
        folders += site_folders
        folders.append(os.path.dirname(os.path.dirname(__file__)))
    else:
        # On Windows, `site` lists the environment's root too, and the user's project may lie under that.
        candidates = [os.path.dirname(types.__file__), *site_folders]
        folders = [folder for folder in candidates if folder and folder != sys.prefix]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_installed(file: str, *, broad: bool = False) -> bool:
    """Whether `file` lies inside one of the `installed_folders`. A file that does not is the user's own."""
    return file.startswith(installed_folders(broad=broad))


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
