"""The `asyncpipe` command. Only `main` is public.

Each subcommand is a module with a `SUMMARY`, `add_arguments(parser)`, and `run(arguments)`, which returns the exit
status. `targets` loads the datasets that they are given.
"""

import argparse
from collections.abc import Sequence

from asyncpipe import __version__
from asyncpipe.cli import index, profile, serve
from asyncpipe.cli.targets import UsageError

_COMMANDS = {"index": index, "profile": profile, "serve": serve}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status. A mistake in `argv` exits with status 2."""
    parser = argparse.ArgumentParser(prog="asyncpipe", description="Index, profile or serve asyncpipe datasets.")
    parser.add_argument("--version", action="version", version=f"asyncpipe {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY)
        command.set_defaults(run=module.run, parser=command)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except UsageError as error:
        chosen: argparse.ArgumentParser = arguments.parser
        chosen.error(str(error))
