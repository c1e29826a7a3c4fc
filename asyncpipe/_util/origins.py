"""Whether another process that imports a module by name gets the module that this process has."""

import enum
import functools
import os
import site
import sys
import types
from importlib.machinery import ModuleSpec

from asyncpipe._util import portable

_STANDARD_LOADERS = {"_frozen_importlib_external", "importlib._bootstrap_external", "zipimport"}


class Origin(enum.Enum):
    INSTALLED = enum.auto()  # the standard library, an installed package, or asyncpipe
    LOCAL = enum.auto()  # the user's own, and importable
    HOOKED = enum.auto()  # the user's own and importable, but loaded by an import hook, as pytest loads tests
    UNREACHABLE = enum.auto()  # `__main__`, made in memory, or loaded from a file that the import path does not lead to


def origin_of(name: str) -> Origin:
    module = sys.modules.get(name)
    top = name.partition(".")[0]
    if module is None or top in ("__main__", "__mp_main__"):
        return Origin.UNREACHABLE
    if top in ("asyncpipe", portable.NAME):
        return Origin.INSTALLED
    attributes = getattr(module, "__dict__", {})  # `getattr` of the names themselves would wake a lazy module
    file = attributes.get("__file__")
    if not isinstance(file, str):
        if top in sys.stdlib_module_names or top in sys.builtin_module_names:
            return Origin.INSTALLED
        if top != name and origin_of(top) is Origin.INSTALLED:  # made by its package, as extensions do
            return Origin.INSTALLED
        return Origin.LOCAL if _find(name) else Origin.UNREACHABLE
    if file.startswith(installed_folders()) or not file.endswith((".py", ".pyc")):
        return Origin.INSTALLED
    found = _find(name)
    if found is None or found.origin is None or os.path.realpath(found.origin) != os.path.realpath(file):
        return Origin.UNREACHABLE
    return Origin.LOCAL if type(attributes.get("__loader__")).__module__ in _STANDARD_LOADERS else Origin.HOOKED


@functools.cache
def installed_folders() -> tuple[str, ...]:
    folders = [os.path.dirname(types.__file__), *site.getsitepackages(), site.getusersitepackages()]
    # On Windows the list holds the environment's root too, and a project may lie under that.
    return tuple(os.path.join(folder, "") for folder in folders if folder and folder != sys.prefix)


def _find(name: str) -> ModuleSpec | None:
    """What a fresh import would find. `importlib.util.find_spec` would answer from `sys.modules`."""
    parent = name.rpartition(".")[0]
    try:
        path = None
        if parent:
            package = _find(parent)
            if package is None or package.submodule_search_locations is None:
                return None
            path = list(package.submodule_search_locations)
        return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)
    except Exception:  # finders are anybody's code
        return None
