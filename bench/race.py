"""Race Rabbet against ONNX Runtime and OpenVINO on the CPU, in one interleaved run.

    python bench/race.py --models build/models                  the five models of the suite
    python bench/race.py --models build/models minilm:8x128     one of them, at another shape

Any MODEL.onnx with a MODEL.inputs.npz beside it can race. Results are checked against
MODEL.outputs.npz, or else against ONNX Runtime with its optimisations off.
"""

import functools
import json
import statistics
import sys
from pathlib import Path

import engines
import numpy as np
import suite

PEERS = ("onnxruntime", "openvino")
OTHER_CASES = ("minilm:8x128", "minilm:1x16")


def load_case(folder, case, threads):
    """The path, inputs and expected outputs of `MODEL` or `MODEL:SHAPE`."""
    name, _, shape = case.partition(":")
    path = suite.model_path(folder, name)
    inputs = dict(np.load(folder / f"{name}.inputs.npz"))
    recorded = folder / f"{name}.outputs.npz"
    if shape:
        extents = tuple(map(int, shape.split("x")))
        inputs = {key: np.resize(array, extents) for key, array in inputs.items()}
    elif recorded.exists():
        return path, inputs, list(np.load(recorded).values())
    return path, inputs, engines.onnxruntime(path, threads, optimise=False)(inputs)


def race(case, arguments, error_of=engines.relative_error):
    path, inputs, expected = load_case(arguments.models, case, arguments.threads)
    runners = {"rabbet": engines.rabbet(path, arguments.threads)}
    for peer in arguments.peers:
        shapes = {key: array.shape for key, array in inputs.items()}
        options = {"shapes": shapes} if peer != "onnxruntime" else {}
        try:
            runners[peer] = getattr(engines, peer)(path, arguments.threads, **options)
        except Exception as error:
            reason = " ".join(str(error).split())[:200]
            print(f"{peer} cannot load {case}: {reason}", file=sys.stderr)
    errors = {name: error_of(run(inputs), expected) for name, run in runners.items()}
    calls = {name: functools.partial(run, inputs) for name, run in runners.items()}
    times = engines.interleave(calls, arguments.rounds)
    fastest_peer = min((times[peer] for peer in PEERS if peer in times), default=np.nan)
    return {"seconds": times, "errors": errors, "speed": fastest_peer / times["rabbet"]}


def main():
    parser = suite.argument_parser(__doc__, suite.NAMES + OTHER_CASES)
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    parser.add_argument(
        "--peer",
        action="append",
        dest="peers",
        choices=(*PEERS, "iree"),
        help="default: onnxruntime and openvino; iree needs iree-base-compiler and -runtime",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args()
    arguments.peers = arguments.peers or PEERS

    machine = f"{suite.describe_machine(arguments.threads)}; {engines.versions(*arguments.peers)}"
    print(f"{machine}\nMedian ms. Speed is the faster of {' and '.join(PEERS)}, over Rabbet.")
    columns = ("rabbet", *arguments.peers)
    suite.print_heading("model", *columns, "speed", "rabbet's error")
    results = {}
    for case in arguments.names:
        result = results[case] = race(case, arguments)
        times = [f"{result['seconds'].get(name, np.nan) * 1e3:.2f}" for name in columns]
        suite.print_row(case, *times, f"{result['speed']:.2f}", f"{result['errors']['rabbet']:.1e}")

    own_shapes = [case for case in results if ":" not in case]
    speeds = [result["speed"] for case, result in results.items() if case in own_shapes]
    if len(speeds) > 1:
        mean = statistics.geometric_mean(speeds)
        print(f"\nGeometric mean over {len(speeds)} models at their own shapes: {mean:.2f}")
    if arguments.json:
        arguments.json.write_text(json.dumps({"machine": machine, "models": results}, indent=2))
    wrong = [
        (name, case)
        for case, result in results.items()
        for name, error in result["errors"].items()
        if not error <= engines.TOLERANCE
    ]
    for name, case in wrong:
        print(f"{name} is not within {engines.TOLERANCE} on {case}", file=sys.stderr)
    return int(any(name == "rabbet" for name, _ in wrong))


if __name__ == "__main__":
    sys.exit(main())
