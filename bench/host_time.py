"""What a GPU call costs the host, over a driver that does nothing: Rabbet's own Python alone.

    python bench/host_time.py --models build/models

Times are the thread's CPU time, at new sizes. It exits with 1 if a steady row's median is over the
bound, or if that row allocates. The other rows include growing, and recording graphs.
"""

import contextlib
import gc
import itertools
import statistics
import sys
import time
from collections import Counter
from unittest import mock

import numpy as np
import suite

import rabbet
from rabbet_runtime.program import NO_BAD_INDEX

BOUND_SECONDS = 0.2e-3
TARGETS = [("sm_80", "float32"), ("sm_90a", "float16")]
LONGEST_SENTENCE, PROMPT, STEPS, LONG_RUN = 256, 2048, 500, 2000


class IdleDriver:
    """A `Driver` that counts its calls. Its pinned memory says that every index was in range."""

    name, compute_capability, sm_count = "no GPU", (9, 0), 132

    def __init__(self):
        self.calls, self._pinned = Counter(), {}
        self._handles = itertools.count(1 << 40, 1 << 40)

    def current(self):
        return contextlib.nullcontext()

    def allocate_pinned(self, size):
        self.calls["allocate"] += 1
        memory = np.full(size // 8 + 1, NO_BAD_INDEX)
        self._pinned[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free_pinned(self, address):
        del self._pinned[address]

    def encode_tensor_map(self, tensor_map):
        self.calls["encode_tensor_map"] += 1
        return bytes(128)

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            return next(self._handles)

        setattr(self, name, call)
        return call


def measure(label, driver, run, calls, *, is_steady):
    """Print a row, and return whether it meets the bound."""
    gc.collect()  # or the models of earlier rows would be freed during this one
    driver.calls.clear()
    times = []
    for inputs in calls:
        start = time.thread_time()
        run(inputs)
        times.append(time.thread_time() - start)
    median, allocations = statistics.median(times), driver.calls["allocate"]
    is_met = not is_steady or (median < BOUND_SECONDS and not allocations)
    suite.print_row(
        label,
        len(times),
        *(f"{seconds * 1e3:.3f}" for seconds in (median, statistics.mean(times))),
        f"{driver.calls.total() / len(times):.1f}",
        allocations,
        driver.calls["end_capture"],
        ("met" if is_met else "MISSED") if is_steady else "",
    )
    return is_met


def sentences(lengths):
    names = ("input_ids", "attention_mask", "token_type_ids")
    return [dict.fromkeys(names, np.ones((1, length), np.int64)) for length in lengths]


def tokens(*counts):
    return [{"input_ids": np.ones((1, count), np.int64)} for count in counts]


def minilm(path, driver, options):
    lengths = np.random.default_rng(0).permutation(np.arange(3, LONGEST_SENTENCE))
    # Results on the device come in powers of two, each with a graph of its own.
    warming = [1, *[LONGEST_SENTENCE * 2 // 3 >> shift for shift in range(7)] * 2]
    for method in ("run", "run_on_device"):
        run = getattr(rabbet.compile(path, **options), method)
        for inputs in sentences([2, LONGEST_SENTENCE, LONGEST_SENTENCE, *warming]):
            run(inputs)
        yield measure(f"MiniLM {method}", driver, run, sentences(lengths), is_steady=True)
    run = rabbet.compile(path, **options).run
    yield measure("MiniLM, growing", driver, run, sentences(range(1, 513)), is_steady=False)


def decoding(path, driver, options):
    model = rabbet.compile(path, state="auto", **options)
    for method in ("run", "run_on_device"):
        run = getattr(model.session(), method)
        for inputs in tokens(PROMPT, *[1] * 4):
            run(inputs)
        yield measure(f"decode {method}", driver, run, tokens(1) * STEPS, is_steady=True)
    run = rabbet.compile(path, state="auto", **options).session().run
    yield measure("decode, from empty", driver, run, tokens(1) * LONG_RUN, is_steady=False)


def main():
    folder = suite.argument_parser(__doc__, names=()).parse_args().models
    encoder = suite.model_path(folder, "minilm")
    decoder = folder / "smollm2_cached.onnx"
    if not decoder.exists():
        raise SystemExit(f"{decoder} does not exist: run `bench/export_smollm2.py {folder}`")
    print(suite.describe_machine(1))
    driver, verdicts = IdleDriver(), []
    with mock.patch("rabbet_runtime.cuda.nvidia.NvidiaDriver", return_value=driver):
        for arch, precision in TARGETS:
            columns = "median ms", "mean ms", "driver calls", "allocations", "graphs", "bound"
            suite.print_heading(f"{arch} {precision}", "calls", *columns)
            options = {"arch": arch, "precision": precision, "device": 0}
            verdicts += [*minilm(encoder, driver, options), *decoding(decoder, driver, options)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
