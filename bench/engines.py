"""Rabbet and its peers behind one interface, and a fair way to time them against each other.

An engine takes a model's path and a number of threads. It returns a function from a dict of
inputs to the list of outputs.
"""

import importlib.metadata
import statistics
import sys
import time

import numpy as np
import suite  # noqa: F401  Turns telemetry off.

TOLERANCE = 1e-4
# Idle thread pools spin for a while, which would slow whichever engine runs next.
PAUSE_SECONDS = 0.3


def rabbet(path, threads, **options):
    import rabbet

    model = rabbet.compile(path, target="cpu", threads=threads, **options)
    return lambda inputs: list(model.run(inputs).values())


def onnxruntime(path, threads, optimise=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino(path, threads, shapes=None):
    """With `shapes`, by input name, the model is fixed to them, which is OpenVINO at its best."""
    # OpenVINO falls back to a stub if this cannot be imported.
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: list(shape) for name, shape in shapes.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True).to_tuple())


def versions(*names):
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def relative_error(outputs, expected):
    """The largest error over the largest expected value, in the worst output."""
    errors = []
    for output, reference in zip(outputs, expected, strict=True):
        if output.shape != reference.shape:
            return np.inf
        reference = reference.astype(np.float64)
        errors.append(np.abs(output - reference).max() / (np.abs(reference).max() or 1))
    return np.max(errors)


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def interleave(calls, rounds, block_seconds=0.5):
    """The median seconds of each of `calls`, a dict of functions.

    A shared machine's speed drifts, so the calls take turns, in blocks, and in a rotating order.
    """
    names = list(calls)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(PAUSE_SECONDS)
            calls[name]()  # Wakes its threads, and refills the caches.
            block = []
            while len(block) < 2 or sum(block) < block_seconds:
                block.append(seconds(calls[name]))
            samples[name] += block
    return {name: statistics.median(times) for name, times in samples.items()}
