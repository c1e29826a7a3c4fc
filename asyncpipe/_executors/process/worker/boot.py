"""The script that a worker process starts with. The parent writes its import path and handles to standard input."""

import marshal
import os
import sys
import types


def boot() -> None:
    import_path, handles = marshal.load(sys.stdin.buffer)
    sys.path[:] = import_path
    placeholders = _install_placeholder_packages()
    from asyncpipe._executors.process.worker.main import main

    # The user's function may import asyncpipe, and must then get the real packages.
    for name in placeholders:
        del sys.modules[name]
    main(*handles)


def _install_placeholder_packages() -> list[str]:
    """Put empty packages in the place of those above this one, and return their names.

    Importing the real `asyncpipe` takes far longer than all the rest of a worker's start.
    """
    name = "asyncpipe._executors.process"
    folder = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    installed = []
    while name and name not in sys.modules:
        package = types.ModuleType(name)
        package.__path__ = [folder]
        sys.modules[name] = package
        installed.append(name)
        name = name.rpartition(".")[0]
        folder = os.path.dirname(folder)
    return installed


if __name__ == "__main__":
    boot()
