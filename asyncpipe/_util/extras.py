"""Optional packages, imported on first use."""

import importlib
import shlex
import subprocess
import sys
from typing import Any


def require(module: str, purpose: str, *packages: str) -> Any:
    """Import `module`, or say how to install `packages` (by default, the one named like the module).

    >>> require("not_installed", "reading runes")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ModuleNotFoundError: reading runes needs not_installed; install it with: ... -m pip install not_installed
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # it is there, and one of its own imports is broken
            raise
    packages = packages or (module.partition(".")[0],)
    words = [sys.executable or "python", "-m", "pip", "install", *packages]
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    raise ModuleNotFoundError(f"{purpose} needs {' and '.join(packages)}; install it with: {command}", name=module)
