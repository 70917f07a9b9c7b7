"""`rabbet compile`: save a model as a .rabbet file, or print one phase of its compilation."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from rabbet._cli import flags, text
from rabbet._driver.compile import phase_text
from rabbet._frontend.specialise import Obstacle
from rabbet_lowering.errors import OptionError
from rabbet_lowering.phases import ALL_PHASES
from rabbet_runtime import artifact
from rabbet_runtime.program import CudaCode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="the .rabbet file, or the text of --emit")
    add("--emit", choices=ALL_PHASES, metavar="PHASE", help=f"one of {', '.join(ALL_PHASES)}")
    description = "whether --emit prints the weights; default: if they come to 4 MB or less"
    add("--print-weights", action=argparse.BooleanOptionalAction, help=description)


def spelled_out(words: Sequence[str]) -> list[str]:
    """`--no-weights`, and `--weights` with no format after it, stand for `--print-weights`."""
    spellings = {"--weights": "--print-weights", "--no-weights": "--no-print-weights"}
    return [
        word
        if word == "--weights" and after.startswith("int") and after[3:].isdecimal()
        else spellings.get(word, word)
        for word, after in zip(words, [*words[1:], ""], strict=True)
    ]


def main(arguments: argparse.Namespace) -> int:
    output: Path | None = None if arguments.output == Path("-") else arguments.output
    flags.check_output(output, arguments)
    if arguments.emit and output:
        output.write_text(_phase(arguments), encoding="utf-8")
    elif arguments.emit:
        sys.stdout.write(_phase(arguments))
    elif output:
        _save(arguments, output)
    else:
        raise OptionError("give -o OUT.rabbet to save the program, or --emit PHASE to print it")
    return 0


def _phase(arguments: argparse.Namespace) -> str:
    saved = flags.saved_program(arguments)
    if saved is None:
        options = flags.options(arguments)
        lowered = phase_text(arguments.model, arguments.emit, arguments.print_weights, options)
        if isinstance(lowered, Obstacle):
            raise lowered.error("to print", as_flags=True)
        return lowered
    if arguments.emit == "ptx" and isinstance(saved.code, CudaCode):
        flags.check_one_arch(saved.archs, "--emit")
        return saved.code.ptx
    raise OptionError(
        f"{arguments.model} is compiled already, and has no {arguments.emit} phase: "
        "give the file that it was compiled from"
    )


def _save(arguments: argparse.Namespace, output: Path) -> None:
    program = flags.single_program(arguments, "to save")
    artifact.write(program, output)
    size = text.quantity(output.stat().st_size, "B")
    print(f"{output}: {len(program.kernels)} kernels for {program.archs}, {size}")
