"""How programs that were compiled on this machine divide over more threads than it has.

    python bench/cores.py --models build/models

Nothing runs on so many cores. Each kernel is timed on one thread, and its tasks are counted as the
pool would cut them. *Balance* is the share of the threads' time that is then busy, if a kernel's
tasks are equal. It leaves out memory bandwidth, and the work that parts repeat.
"""

import statistics
from collections import Counter

import numpy as np
import suite

import rabbet
from rabbet._driver.model import serving
from rabbet_runtime.cpu import native
from rabbet_runtime.extent import evaluate
from rabbet_runtime.model import executor_of, profile, symbols_of

THREADS = (8, 32, 64)


def divided(launch, sizes, threads):
    """The number of tasks, and the share of one thread's time that they take."""
    tasks, most = (evaluate(extent, sizes) for extent in (launch.grid[0], launch.parts))
    tasks *= native.parts(tasks, most, threads)
    return tasks, -(-tasks // threads) / tasks


def report(path, by_kernel):
    inputs = dict(np.load(path.with_suffix(".inputs.npz")))
    model, _ = serving(rabbet.compile(path, target="cpu", threads=1), inputs)
    kernels, sizes = executor_of(model).program.kernels, symbols_of(model, inputs)
    seconds, launches = Counter(), {}
    for times in zip(*(profile(model, inputs) for _ in range(5)), strict=True):
        name = kernels[times[0].launch.kernel].name
        seconds[name] += statistics.median(each.seconds for each in times)
        launches[name] = times[0].launch
    splits = {name: [divided(x, sizes, n) for n in THREADS] for name, x in launches.items()}

    def cells(names):
        work = sum(seconds[name] for name in names)
        for i, threads in enumerate(THREADS):
            tasks = sum(seconds[name] * splits[name][i][0] for name in names) / work
            elapsed = sum(seconds[name] * splits[name][i][1] for name in names)
            yield f"{tasks:.0f}, {work / threads / elapsed:.0%}"

    suite.print_row(path.stem, "", *cells(seconds))
    for name, spent in seconds.most_common() if by_kernel else ():
        suite.print_row(f"  {name}", f"{spent / seconds.total():.1%}", *cells([name]))


def main():
    parser = suite.argument_parser(__doc__)
    parser.add_argument("--kernels", action="store_true", help="also show each kernel")
    arguments = parser.parse_args()
    print("Tasks to a kernel, weighted by its time; and the balance.")
    suite.print_heading("model", "share of time", *(f"{n} threads" for n in THREADS))
    for name in arguments.names:
        report(suite.model_path(arguments.models, name), arguments.kernels)


if __name__ == "__main__":
    main()
