"""What a worker takes over from this process at the start of each pass."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from asyncpipe._util.origins import installed_folders

# There is a worker for each core already. A value that the user has set is left alone.
_THREAD_POOLS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")
_ONE_THREAD = {
    **{f"{name}_NUM_THREADS": "1" for name in _THREAD_POOLS},
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
}


@dataclass(frozen=True)
class ParentEnvironment:
    folder: str | None
    path: list[str]
    argv: list[str]
    environment: dict[str, str]
    modules: dict[str, Any]  # the specs of the user's own modules; reloading a module gives it a new one

    @classmethod
    def now(cls) -> "ParentEnvironment":
        try:
            folder = os.getcwd()
        except OSError:
            folder = None
        installed, modules = installed_folders(), {}
        for name, module in sys.modules.copy().items():
            try:
                spec = object.__getattribute__(module, "__spec__")  # plain `getattr` would wake a lazy module
                if spec.has_location and not spec.origin.startswith(installed):
                    modules[name] = spec
            except AttributeError:
                continue
        path = [entry for entry in sys.path if type(entry) is str]
        return cls(folder, path, list(map(str, sys.argv)), {**_ONE_THREAD, **os.environ}, modules)

    def outdates(self, modules: dict[str, Any]) -> bool:
        """Whether a worker that was used beside `modules` may hold code that this process has replaced."""
        return any(self.modules.get(name, spec) is not spec for name, spec in modules.items())

    def changes_since(self, environment: dict[str, str]) -> dict[str, str | None]:
        names = self.environment.keys() | environment.keys()
        return {name: value for name in names if (value := self.environment.get(name)) != environment.get(name)}
