"""Optional packages, imported on first use."""

import importlib
import shlex
import subprocess
import sys
from typing import Any


def require(module: str, purpose: str, *packages: str) -> Any:
    """Import `module`, or raise an error that says how to install `packages` (by default, the module's own).

    >>> require("not_installed", "reading Avro")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    ModuleNotFoundError: reading Avro needs not_installed; install it with: ... -m pip install not_installed
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # If what is missing is neither the module nor a package above it, then one of its own imports is broken.
        if not f"{module}.".startswith(f"{error.name}."):
            raise
    packages = packages or (module.partition(".")[0],)
    arguments = [sys.executable or "python", "-m", "pip", "install", *packages]
    command = subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)
    raise ModuleNotFoundError(f"{purpose} needs {' and '.join(packages)}; install it with: {command}", name=module)
