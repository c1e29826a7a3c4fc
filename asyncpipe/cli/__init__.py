"""The `asyncpipe` command. Each subcommand is a module with `configure(parser)` and `run(arguments)`."""

import argparse
from collections.abc import Sequence

from asyncpipe import __version__
from asyncpipe.cli import profile, serve
from asyncpipe.cli.targets import TargetError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="asyncpipe", description="Profile or serve asyncpipe datasets.")
    parser.add_argument("--version", action="version", version=f"asyncpipe {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in {"profile": profile, "serve": serve}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, parser=command)
        module.configure(command)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except TargetError as error:
        arguments.parser.error(str(error))
        raise
