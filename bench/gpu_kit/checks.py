"""Rabbet's programs against their references: NumPy, or ONNX Runtime for a real file."""

import functools
import time

import formats
import numpy as np
from cases import CASES

# The runtime launches directly, then records a CUDA graph, then replays it.
CALLS = 3


def in_session(model, first, *state):
    """One step from `state`: its output, and then the new state."""
    name, *names = (spec.name for spec in model.inputs)
    session = model.session(dict(zip(names, state, strict=True)))
    outputs, new_state = session.run({name: first}), session.state()
    return (*outputs.values(), *map(new_state.get, names))


def check(kit, name):
    case, program = CASES[name], kit.program(name)
    calls = case.checked_calls(kit)
    start = time.perf_counter()
    model = kit.load(program)
    loading = time.perf_counter() - start

    call = functools.partial(in_session, model) if case.state else model
    results = [formats.as_tuple(call(*inputs)) for inputs, _ in calls]
    errors = list(map(formats.worst_error, results, (expected for _, expected in calls)))
    row = formats.judged(float(np.max(errors)), case.tolerance)
    row |= {"errors": errors, "loading_seconds": loading}
    again = (formats.as_tuple(call(*calls[0][0])) for _ in range(CALLS - 1))
    if "failure" not in row and not all(all(map(np.array_equal, results[0], r)) for r in again):
        row["failure"] = "the values change from call to call"
    return row
