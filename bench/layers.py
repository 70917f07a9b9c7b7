"""Race single layers against ONNX Runtime on the CPU, each beside its roofline.

    python bench/layers.py                  all of them, in about three minutes
    python bench/layers.py pool LSTM        those with one of these in their name

Exits with 1 if a result is wrong, or a layer is slower than 0.8 of ONNX Runtime.
"""

import functools
import re
import statistics
import sys

import engines
import numpy as np
import onnx
import suite
from layer_cases import LAYERS, Given, Indices, Weight

import rabbet
from rabbet._cli import peak
from rabbet._cli.work import work_of
from rabbet._driver.model import general_program

LEAST_SPEED = 0.8
ROUNDS, BLOCK_SECONDS, PAUSE_SECONDS = 3, 0.04, 0.1


def model_of(layer):
    """The ONNX file's bytes, and inputs for it."""
    rng, inputs, constants = np.random.default_rng(0), {}, {}
    for name, operand in layer.operands.items():
        match operand:
            case Weight():
                constants[name] = rng.standard_normal(operand, np.float32) / 32
            case tuple():
                inputs[name] = rng.standard_normal(operand, np.float32)
            case Indices():
                inputs[name] = rng.integers(0, operand.stop, operand.shape)
            case Given():
                inputs[name] = operand.array
            case _:
                constants[name] = np.asarray(operand)
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", layer.body)))
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} layer () => ({outputs}) {{ {layer.body} }}")
    for name, array in inputs.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in constants.items())
    return onnx.shape_inference.infer_shapes(model).SerializeToString(), inputs


def roofline(model, best):
    """Seconds for the launches' arithmetic or bytes, whichever takes longer. A loop counts once."""
    program = general_program(model)
    works = [work_of(launch, program, {}) for launch in program.launches]
    flops, size = (sum(getattr(work, x) or 0 for work in works) for x in ("flops", "bytes"))
    return max(flops / best.flops, size / best.bytes)


def race(name, threads, best):
    """Print the layer's row. Returns its speed, and whether it is right."""
    source, inputs = model_of(LAYERS[name])
    model = rabbet.compile(source, target="cpu", threads=threads, cache=False)
    runners = {"rabbet": model.run, "peer": engines.onnxruntime(source, threads)}
    # On several threads, ONNX Runtime loses some of the updates that a scatter adds to one row.
    error = engines.relative_error(
        model.run(inputs).values(), engines.onnxruntime(source, 1)(inputs)
    )
    calls = {engine: functools.partial(run, inputs) for engine, run in runners.items()}
    ours, peer = map(engines.interleave(calls, ROUNDS, BLOCK_SECONDS, PAUSE_SECONDS).get, calls)
    times = (f"{seconds * 1e6:,.0f}" for seconds in (ours, peer, roofline(model, best)))
    suite.print_row(name, *times, f"{peer / ours:.2f}", f"{error:.0e}")
    return peer / ours, error <= engines.TOLERANCE


def main():
    parser = suite.argument_parser(__doc__, names=())
    parser.add_argument("words", nargs="*", metavar="TEXT", help="default: every layer")
    arguments = parser.parse_args()
    names = [name for name in LAYERS if any(word in name for word in arguments.words or [""])]
    if not names:
        parser.error("no layer has such a name")
    print(f"{suite.describe_machine(arguments.threads)}; {engines.versions('onnxruntime')}")
    print("Median microseconds. The roofline is main memory's, which a small layer can beat.")
    suite.print_heading("layer", "rabbet", "onnxruntime", "roofline", "speed", "error")
    best = peak.measure(arguments.threads)
    results = {name: race(name, arguments.threads, best) for name in names}

    speeds = {name: speed for name, (speed, _) in results.items()}
    slow = sorted((name for name in names if speeds[name] < LEAST_SPEED), key=speeds.get)
    wrong = [name for name, (_, is_right) in results.items() if not is_right]
    print(f"\nGeometric mean of {len(names)}: {statistics.geometric_mean(speeds.values()):.2f}")
    print(f"Under {LEAST_SPEED}:", "; ".join(f"{x} {speeds[x]:.2f}" for x in slow) or "none")
    if wrong:
        print(f"Not within {engines.TOLERANCE}: {'; '.join(wrong)}", file=sys.stderr)
    return int(bool(slow or wrong))


if __name__ == "__main__":
    sys.exit(main())
