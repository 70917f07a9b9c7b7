"""Rabbet and its peers behind one interface, and a fair way to time them against each other.

An engine takes a model's path and a number of threads. It returns a function from a dict of
inputs to the list of outputs.
"""

import importlib.metadata
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import suite  # noqa: F401  Turns telemetry off.

TOLERANCE = 1e-4
# Idle thread pools spin for a while, which would slow whichever engine runs next.
PAUSE_SECONDS = 0.3
IREE_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-opt-data-tiling",
    "--iree-llvmcpu-stack-allocation-limit=1048576",
)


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


def iree(path, threads, shapes):
    """Compiled for these `shapes` and this CPU, once: the result is kept beside the model."""
    import iree.runtime

    sizes = "-".join("x".join(map(str, shape)) for shape in shapes.values())
    compiled = path.with_suffix(f".{sizes}.vmfb")
    if not compiled.exists():
        _compile_with_iree(path, shapes, compiled)
    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    module = iree.runtime.load_vm_flatbuffer_file(str(compiled), driver="local-task")

    def run(inputs):
        results = module["main"](*(inputs[name] for name in shapes))
        return [x.to_host() for x in (results if isinstance(results, tuple) else [results])]

    return run


def _compile_with_iree(path, shapes, compiled):
    import onnx

    model = onnx.load(path)
    model.graph.name = "main"
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes[value.name], strict=True):
            dim.dim_value = size
    del model.graph.value_info[:]  # These still name the free dimensions.
    if model.opset_import[0].version < 17:
        model = onnx.version_converter.convert_version(model, 17)
    tools = Path(sysconfig.get_path("scripts"))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, f"{folder}/model.onnx")
        for tool, *arguments in (
            ("iree-import-onnx", "model.onnx", "-o", "model.mlir"),
            ("iree-compile", "model.mlir", *IREE_FLAGS, "-o", compiled.resolve()),
        ):
            done = subprocess.run([tools / tool, *arguments], cwd=folder, capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr[:500].decode(errors="replace"))


def versions(*names):
    packages = {name: "iree-base-compiler" if name == "iree" else name for name in names}
    return ", ".join(f"{name} {importlib.metadata.version(packages[name])}" for name in names)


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


def interleave(calls, rounds, block_seconds=0.5, pause_seconds=PAUSE_SECONDS):
    """The median seconds of each of `calls`, a dict of functions.

    A shared machine's speed drifts, so the calls take turns, in blocks, and in a rotating order.
    """
    names = list(calls)
    samples = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(pause_seconds)
            calls[name]()  # Wakes its threads, and refills the caches.
            block = []
            while len(block) < 2 or sum(block) < block_seconds:
                block.append(seconds(calls[name]))
            samples[name] += block
    return {name: statistics.median(times) for name, times in samples.items()}
