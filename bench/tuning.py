"""Tune each model for 45 seconds, and time it against its untuned self.

    python bench/tuning.py --models build/models

It fails if tuning takes a third longer than it was given, or makes a model slower or wrong.
"""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import engines
import numpy as np
import race
import suite

MOST_OVERRUN = 4 / 3
SLOWEST = 0.98  # Two loads of one program differ by as much.


def tune(case, arguments, file):
    path, inputs, expected = race.load_case(arguments.models, case, arguments.threads)
    compiled = functools.partial(engines.rabbet, path, arguments.threads, cache=False)
    start = time.monotonic()
    tuned = compiled(tune=arguments.seconds, tuning=file, tune_inputs=inputs)
    took = time.monotonic() - start
    record = json.loads(file.read_bytes())["records"][-1]
    kernels = record["kernels"].values()
    changed = sum(kernel["speedup"] > 1 for kernel in kernels)

    # With no kernel changed, the two are one program, and their ratio shows the noise.
    calls = [functools.partial(run, inputs) for run in (compiled(), tuned)]
    turns = []
    end = time.monotonic() + arguments.race_seconds
    while len(turns) < 6 or time.monotonic() < end:
        order = (0, 1) if len(turns) % 2 else (1, 0)
        seconds = {side: engines.seconds(calls[side]) for side in order}
        turns.append((seconds[0], seconds[1]))
    before, after = np.transpose(turns)
    speedup, error = np.median(before / after), engines.relative_error(tuned(inputs), expected)
    suite.print_row(
        case,
        f"{took:.1f}",
        sum(len(kernel["tried"]) for kernel in kernels),
        f"{changed} of {len(kernels)}",
        f"{np.median(before) * 1e3:.2f}",
        f"{np.median(after) * 1e3:.2f}",
        f"{speedup:.3f}",
    )
    faults = {
        "took too long": took > MOST_OVERRUN * arguments.seconds,
        "made it slower": changed and speedup < SLOWEST,
        "made it wrong": not error <= engines.TOLERANCE,
    }
    return [f"tuning {case} {fault}" for fault, happened in faults.items() if happened]


def main():
    parser = suite.argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=45, help="default: %(default)s")
    parser.add_argument("--race-seconds", type=float, default=8, help="default: %(default)s")
    arguments = parser.parse_args()
    print(suite.describe_machine(arguments.threads))
    print("Median ms. The speedup is the median ratio of calls that take turns.")
    suite.print_heading(
        "model", "took, s", "schedules", "kernels changed", "untuned", "tuned", "speedup"
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tuning.json")
        faults = [fault for case in arguments.names for fault in tune(case, arguments, file)]
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
