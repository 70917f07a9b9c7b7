"""Seconds to build, print, compile, run and free a chain of 10,000 ops, and one of 100,000.

The target is that ten times the ops take at most 15 times as long.
"""

import argparse
import gc
import operator
import sys
import time
from contextlib import contextmanager

import numpy as np

import rabbet

TARGET = 15.0
STEPS = (operator.add, operator.mul, operator.xor)  # no simplification shortens this chain


def chain(x, y, length):
    for position in range(length):
        x = STEPS[position % len(STEPS)](x, y)
    return x


def measure(length, target):
    seconds = {}

    @contextmanager
    def stage(name):
        start = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start

    x, y = np.arange(8, dtype=np.uint32), np.arange(3, 19, 2, dtype=np.uint32)
    with stage("build"):
        g = rabbet.Graph()
        g.output("z", chain(g.input("x", (8,), "uint32"), g.input("y", (8,), "uint32"), length))
    with stage("print"):
        str(g)
    with stage("compile"):
        model = rabbet.compile(g, target=target, cache=False)
    with stage("run"):
        result = model(x, y)
    with stage("free"):
        del g, model
        gc.collect()
    np.testing.assert_array_equal(result, chain(x, y, length))
    return {**seconds, "total": sum(seconds.values())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    target = parser.parse_args().target
    measure(10, target)  # so that imports are not counted
    short, long = measure(10_000, target), measure(100_000, target)
    print(f"{'':10}{'10,000':>10}{'100,000':>10}{'ratio':>8}")
    for name in short:
        print(f"{name:10}{short[name]:10.3f}{long[name]:10.3f}{long[name] / short[name]:8.1f}")
    return 0 if long["total"] <= TARGET * short["total"] else 1


if __name__ == "__main__":
    sys.exit(main())
