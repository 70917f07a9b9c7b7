"""`rabbet tune`: measure schedules on this hardware, and keep the fastest in a file."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from rabbet._cli import flags, inputs, text
from rabbet._driver.formats import is_saved_program
from rabbet._driver.model import serving
from rabbet._driver.samples import usual_calls
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_lowering.errors import OptionError, restoring_interrupts
from rabbet_runtime import Model
from rabbet_runtime.errors import InputError

if TYPE_CHECKING:
    from rabbet._driver.tuning.records import Record
    from rabbet._driver.tuning.trials import Calls, Inputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    description = "how long to take, compiling included; default: 60"
    parser.add_argument("--seconds", type=float, default=60, metavar="N", help=description)


def main(arguments: argparse.Namespace) -> int:
    from rabbet._driver.progress import showing_tuning
    from rabbet._driver.tuning import choices, records

    start = time.monotonic()
    if arguments.tuning is None:
        raise OptionError("give --tuning FILE, which keeps the choices")
    if not 0 < arguments.seconds < math.inf:
        raise OptionError(f"--seconds must be more than 0, not {arguments.seconds:g}")
    if is_saved_program(arguments.model):
        advice = "tune the file that it was compiled from"
        raise OptionError(f"{arguments.model} is compiled already: {advice}")
    builder = flags.builder(arguments, tune=arguments.seconds)
    tuning = builder.tuning
    assert tuning and tuning.path
    known = records.read(tuning.path, to_write=True)

    def tune(variant: Variant, calls: Calls) -> bool:
        tunable = builder.tunable(variant)
        if isinstance(tunable, Obstacle):
            return False
        with restoring_interrupts(), showing_tuning(start, tuning.seconds, or_lines=True) as show:
            record = choices.measured(tunable, tuning, known, calls, start, show)
        _print(record, tunable.untuned)
        return True

    def asked_for(model: Model) -> Sequence[Inputs]:
        if arguments.inputs or arguments.size:
            return [inputs.with_inputs(model, arguments, model.run)[0]]
        return usual_calls(model)

    try:
        with suppress(InputError):  # A variant may accept them. If not, it is raised again.
            if tune(Variant(), asked_for):
                return 0
        untuned = flags.open_model(argparse.Namespace(**vars(arguments) | {"tuning": None}))
        given, variant = inputs.with_inputs(untuned, arguments, lambda x: serving(untuned, x)[1])
        tune(variant, lambda _: [given])
    except KeyboardInterrupt:
        kept = f"{tuning.path} has what each finished trial found"
        print(f"Interrupted: {kept if tuning.path.exists() else 'no trial ran'}.", file=sys.stderr)
        raise
    return 0


def _print(record: Record, untuned: dict[str, str]) -> None:
    print(text.printable(f"{record.model} on {record.hardware}"))
    for call in record.sizes:
        shapes = [f"{name} {shape}" for name, shape in call.items()]
        print(text.printable(f"Measured at {text.sources(shapes, show_all=False) or 'no inputs'}"))
    rows = [
        (kernel, len(choice.tried), f"{choice.speedup:.2f}", choice.schedule)
        if choice.schedule != untuned[kernel]
        else (kernel, len(choice.tried), "", "as the cost model chose")
        for kernel, choice in record.kernels.items()
    ]
    heading = ("kernel", "tried", "speedup", "schedule")
    text.section("Kernels", text.table(heading, rows, "<>><") if rows else [])
    if record.speedup > 1:
        print(f"The model's kernels together are {record.speedup:.3f} times as fast.")
    elif record.confirmed:
        print("No change won beyond the noise.")
