"""Race exported libraries, in C programs with an empty environment, against the Python runtime.

Fails if a library's bits differ, if it is over 2 MB larger than its weights, or if MiniLM's first
result from process start takes over a quarter of ONNX Runtime's from Python.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import c_program
import engines
import numpy as np
import startup
import suite

import rabbet_runtime
from rabbet_runtime import artifact

FLAGS = {
    "minilm": [],
    "resnet50_quantized_qdq": [],
    "smollm2_cached": ["--state=auto", "--weights=int4"],
}
ROUNDS, BLOCK_SECONDS, STEPS = 9, 0.3, 32


def build(path, folder):
    """The saved program, and the C program that has its library."""
    rabbet, saved = Path(sys.executable).with_name("rabbet"), folder / "net.rabbet"
    compiling = ["compile", path, "--target=cpu", "-o", saved, *FLAGS.get(path.stem, [])]
    for arguments in (compiling, ["export", saved, "-o", folder]):
        subprocess.run([rabbet, *arguments], check=True, stdout=subprocess.DEVNULL)
    return saved, c_program.build(folder)


def calls_for(path, model, has_state):
    """The inputs of one call; or with state, of a prompt and then of decoding steps."""
    if not has_state:
        inputs = np.load(path.with_suffix(".inputs.npz"))
        return [{spec.name: inputs[spec.name] for spec in model.inputs}]
    tokens = np.random.default_rng(0).integers(0, 1000, (1, 8 + STEPS))
    return [{"input_ids": ids} for ids in np.split(tokens, range(8, 8 + STEPS), axis=1)]


def race(path, threads, folder):
    saved, program = build(path, folder)
    described, model = artifact.read(saved), rabbet_runtime.load(saved, threads=threads)
    calls = calls_for(path, model, bool(described.state))
    with c_program.Running(program, threads) as running:

        def in_python():
            runner = model.session() if described.state else model
            return [engines.seconds(runner.run, inputs) for inputs in calls]

        def in_c():
            for step, inputs in enumerate(calls):
                # Python's calls follow each other at once, so its threads never fall asleep.
                running.run(inputs.values(), not step, False, 1 if described.state else 3)
                yield running.seconds

        runner = model.session() if described.state else model
        is_same = all(
            ours.tobytes() == theirs.tobytes()
            for inputs in calls
            for ours, theirs in zip(
                running.run(inputs.values()), runner.run(inputs).values(), strict=True
            )
        )
        samples = {in_python: [], in_c: []}
        for turn in range(ROUNDS):
            for engine in list(samples)[:: (-1) ** turn]:
                time.sleep(engines.PAUSE_SECONDS)
                block = list(engine())
                while sum(block) < BLOCK_SECONDS:
                    block += engine()
                samples[engine] += block[1:]
    python, c = map(statistics.median, samples.values())
    excess = (folder / "libnet.so").stat().st_size - sum(w.size for w in described.weights)
    first, peer = first_results(path, program, calls[0], threads, folder)
    times = (f"{seconds * 1e3:.2f}" for seconds in (python, c))
    starts = f"{first * 1e3:.0f}", f"{first / peer:.2f}"
    cells = *times, f"{python / c:.2f}", "same" if is_same else "DIFFER", f"{excess / 1e6:.2f}"
    suite.print_row(path.stem, *cells, *starts)
    return is_same and excess <= 2e6 and (path.stem != "minilm" or first <= peer / 4)


def first_results(path, program, inputs, threads, folder):
    """The median seconds from process start, of the C program and of ONNX Runtime."""
    ours, peer = [], []
    arguments = [path, path.with_suffix(".inputs.npz"), "", str(threads)]
    for _ in range(3):
        peer.append(startup.measure(startup.ONNXRUNTIME, arguments, folder)[0])
        start = time.monotonic()
        with c_program.Running(program, threads) as running:
            running.run(inputs.values())
            ours.append(time.monotonic() - start)
    return statistics.median(ours), statistics.median(peer)


def main():
    arguments = suite.argument_parser(__doc__, tuple(FLAGS)).parse_args()
    print(f"{suite.describe_machine(arguments.threads)}; {engines.versions('onnxruntime')}")
    columns = "Python, ms", "C, ms", "speed", "bits", "MB over weights", "first, ms", "of the peer"
    suite.print_heading("model", *columns)
    passed = []
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            path = suite.model_path(arguments.models, name)
            passed.append(race(path, arguments.threads, Path(folder)))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
