"""`rabbet export`: build a C library of a model, which needs no Python."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from rabbet._cli import flags, text
from rabbet._driver.formats import is_saved_program
from rabbet_lowering.errors import OptionError
from rabbet_lowering.settings import target_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="where the files go")
    add("--name", help="of the files, and the start of each function's; default: the model's")


def main(arguments: argparse.Namespace) -> int:
    from rabbet._export.library import check_name, export

    if arguments.threads is not None:
        raise OptionError("a library's threads are chosen when it runs: pass them to its _create")
    default = re.sub(r"\W", "_", arguments.model.stem)
    check_name(name := default if arguments.name is None else arguments.name)
    is_for_gpu = arguments.device is not None or target_for(arguments.arch) == "cuda"
    if arguments.target == "auto" and not is_for_gpu and not is_saved_program(arguments.model):
        arguments.target = "cpu"  # also where there is a GPU
    for path in export(flags.single_program(arguments, "to export"), arguments.output, name):
        print(f"{path}: {text.quantity(path.stat().st_size, 'B')}")
    return 0
