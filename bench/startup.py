"""Time from process start to first result, and peak memory, against ONNX Runtime.

Each measurement is a new process. This one imports nothing large, because a child's peak memory
counts its parent's.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import suite

PROLOGUE = """
import sys, time
import numpy as np
path, inputs_path, saved, threads = sys.argv[1:]
inputs, threads = dict(np.load(inputs_path)), int(threads)
"""
ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = threads, 3
onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)
"""
COMPILE = """
import rabbet
rabbet.compile(path, target="cpu", threads=threads).run(inputs)
"""
SAVE = """
import rabbet
rabbet.compile(path, target="cpu").save(saved)
"""
LOAD = """
import rabbet_runtime
rabbet_runtime.load(saved, threads=threads).run(inputs)
"""


def measure(script, arguments, cache):
    """Seconds until `script` has its result, and the most megabytes that any process held."""
    command = [sys.executable, "-c", f"{PROLOGUE}{script}print(time.monotonic())", *arguments]
    environment = {**os.environ, "RABBET_CACHE_DIR": str(cache)}
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        raise SystemExit(f"this failed on {arguments[0]}:{script}")
    return float(output) - start, usage.ru_maxrss * 1024 / 1e6


def measure_model(path, threads, rounds):
    """The median seconds and megabytes of each way to start."""
    samples = {"onnxruntime": [], "cold": [], "warm": [], "saved": []}
    scripts = {"onnxruntime": ONNXRUNTIME, "cold": COMPILE, "warm": COMPILE, "saved": LOAD}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            saved, cache = Path(folder, "saved.rabbet"), Path(folder, "cache")
            arguments = [path, path.with_suffix(".inputs.npz"), saved, str(threads)]
            for name, script in scripts.items():
                if name == "saved":
                    measure(SAVE, arguments, cache)
                samples[name].append(measure(script, arguments, cache))
    return {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in samples.items()
    }


def main():
    parser = suite.argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    paths = {name: suite.model_path(arguments.models, name) for name in arguments.names}

    print(suite.describe_machine(arguments.threads))
    suite.print_heading("seconds to first result", "onnxruntime", "empty cache", "warm", "saved")
    results = {}
    for name, path in paths.items():
        results[name] = measure_model(path, arguments.threads, arguments.rounds)
        peer, *ours = (seconds for seconds, _ in results[name].values())
        suite.print_row(name, f"{peer:.2f}", *(f"{t:.2f} ({t / peer:.2f}x)" for t in ours))

    suite.print_heading("peak MB", "model's size", "onnxruntime", "empty cache", "warm", "saved")
    for name, path in paths.items():
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
        suite.print_row(name, f"{size:.0f}", *(f"{mb:.0f}" for _, mb in results[name].values()))


if __name__ == "__main__":
    main()
