"""The script that a worker process starts with. Its settings arrive on standard input."""

import marshal
import os
import sys
import types


def boot() -> None:
    path, handles = marshal.load(sys.stdin.buffer)
    sys.path[:] = path
    # Empty stand-ins for the packages above this one, which take far longer to import than a worker needs to start.
    name, folder = "asyncpipe._executors.process", os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    stand_ins = []
    while name and name not in sys.modules:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [folder]
        stand_ins.append(name)
        name, folder = name.rpartition(".")[0], os.path.dirname(folder)
    from asyncpipe._executors.process.worker.main import main

    for name in stand_ins:
        del sys.modules[name]
    main(*handles)


if __name__ == "__main__":
    boot()
