"""Rabbet's programs against their references: NumPy, or ONNX Runtime for a real file."""

import time

import formats
import numpy as np
from cases import CASES

# The runtime launches directly, then records a CUDA graph, then replays it.
CALLS = 3


def check(kit, name):
    case, program = CASES[name], kit.program(name)
    calls = case.checked_calls(kit)
    start = time.perf_counter()
    model = kit.load(program)
    loading = time.perf_counter() - start

    results = [formats.as_tuple(model(*inputs)) for inputs, _ in calls]
    errors = list(map(formats.worst_error, results, (expected for _, expected in calls)))
    row = formats.judged(float(np.max(errors)), case.tolerance)
    row |= {"errors": errors, "loading_seconds": loading}
    again = (formats.as_tuple(model(*calls[0][0])) for _ in range(CALLS - 1))
    if "failure" not in row and not all(all(map(np.array_equal, results[0], r)) for r in again):
        row["failure"] = "the values change from call to call"
    return row
