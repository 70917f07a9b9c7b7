"""The `rabbet` command. Each subcommand is a module with `add_arguments` and `main`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from rabbet import __version__
from rabbet._cli import bench, compare, compile, export, flags, inspect, run, tune
from rabbet._cli.exits import exit_status
from rabbet._cli.plugins import load_plugin

_COMMANDS = {
    "run": run,
    "compile": compile,
    "inspect": inspect,
    "bench": bench,
    "compare": compare,
    "tune": tune,
    "export": export,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run `rabbet`, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="rabbet", description="Compile tensor programs to NVIDIA GPUs and to CPUs."
    )
    parser.add_argument("--version", action="version", version=f"rabbet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition(": ")[2].splitlines()[:1]
        command = commands.add_parser(name, help="".join(summary), allow_abbrev=False)
        module.add_arguments(command)
        flags.add_model_arguments(command)
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_args(compile.spelled_out(words) if words[:1] == ["compile"] else words)
    return exit_status("rabbet", lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    for plugin in arguments.plugin:
        load_plugin(plugin)
    status: int = _COMMANDS[arguments.command].main(arguments)
    return status
