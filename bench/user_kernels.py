"""Race the kernels of examples/kernels.py on the CPU, each in one interleaved run.

    python bench/user_kernels.py [matmul] [attention] [scan]

The matmul and the attention meet Rabbet's built-in ones. The selective scan meets ONNX Runtime
and torch.compile, each with the loop over time written in its own way.
"""

import argparse
import functools
import os
import runpy
import sys
import tempfile
from pathlib import Path

import engines
import numpy as np
import suite

import rabbet
from rabbet import ops

EXAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "kernels.py"))
RANDOM = np.random.default_rng(0)
SCAN_LENGTH, SCAN_CHANNELS, SCAN_STATES = 4096, 768, 16
SCAN_CHUNK = 16  # steps that torch.compile unrolls: all 4,096 would take it hours to compile

SCAN_IN_ONNX = """
<ir_version: 8, opset_import: ["" : 18]>
scan (float[l, d] x, float[l, d] delta, float[d, n] a, float[l, n] b, float[l, n] c)
    => (float[l, d] y) <int64[1] last = {1}> {
  shape = Shape(a)
  zeros = ConstantOfShape(shape)
  final, y = Scan<num_scan_inputs = 4, body = step (
      float[d, n] state, float[d] x_t, float[d] delta_t, float[n] b_t, float[n] c_t
  ) => (float[d, n] next, float[d] y_t) {
    steps = Unsqueeze(delta_t, last)
    rates = Mul(steps, a)
    decay = Exp(rates)
    kept = Mul(decay, state)
    scaled = Mul(delta_t, x_t)
    column = Unsqueeze(scaled, last)
    added = Mul(column, b_t)
    next = Add(kept, added)
    y_t = MatMul(next, c_t)
  }>(zeros, x, delta, b, c)
}"""


def sample(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def compiled(function, arrays, threads):
    graph = rabbet.Graph()
    inputs = [graph.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)]
    graph.output("y", function(*inputs))
    assert rabbet.lower(graph, to="kernels", target="cpu").count("rabbet.launch") == 1
    return functools.partial(rabbet.compile(graph, target="cpu", threads=threads), *arrays)


def matmuls(threads):
    for m, k, n in ((512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (1000, 700, 1500)):
        arrays = sample(m, k), sample(k, n)
        own, peer = (compiled(f, arrays, threads) for f in (EXAMPLES["matmul"], ops.matmul))
        yield f"matmul {m}x{k}x{n}", own, {"built-in": peer}


def attentions(threads):
    def built_in(q, k, v):
        return ops.attention(q[None], k[None], v[None], causal=True)[0]

    for shape in ((12, 512, 64), (8, 2048, 64), (8, 1000, 128)):
        arrays = [sample(*shape) for _ in range(3)]
        own, peer = (compiled(f, arrays, threads) for f in (EXAMPLES["flash_attention"], built_in))
        yield "attention " + "x".join(map(str, shape)), own, {"built-in": peer}


def scans(threads):
    length, channels, states = SCAN_LENGTH, SCAN_CHANNELS, SCAN_STATES
    x, delta = sample(length, channels), np.abs(sample(length, channels)) / 10
    a, b, c = -np.abs(sample(channels, states)), sample(length, states), sample(length, states)
    arrays = {"x": x, "delta": delta, "a": a, "b": b, "c": c}
    own = compiled(EXAMPLES["selective_scan"], list(arrays.values()), threads)
    peers = {
        "onnxruntime": scan_in_onnxruntime(arrays, threads),
        "torch.compile": scan_in_torch(arrays, threads),
    }
    yield f"scan {length}x{channels}x{states}", own, peers


def scan_in_onnxruntime(arrays, threads):
    import onnx

    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(SCAN_IN_ONNX), path := f"{folder}/scan.onnx")
        run = engines.onnxruntime(path, threads)
    return lambda: run(arrays)[0]


def scan_in_torch(arrays, threads):
    import torch

    torch.set_num_threads(threads)
    x, delta, a, b, c = map(torch.from_numpy, arrays.values())

    @torch.compile(dynamic=False)
    def chunk(state, x, delta, b, c):
        results = []
        for t in range(SCAN_CHUNK):
            state = torch.exp(delta[t, :, None] * a) * state + (delta[t] * x[t])[:, None] * b[t]
            results.append((state * c[t]).sum(1))
        return state, torch.stack(results)

    def run():
        state, results = torch.zeros_like(a), []
        for pieces in zip(*(each.split(SCAN_CHUNK) for each in (x, delta, b, c)), strict=True):
            state, y = chunk(state, *pieces)
            results.append(y)
        return torch.cat(results).numpy()

    return run


CASES = {"matmul": matmuls, "attention": attentions, "scan": scans}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=6, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each turn")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")

    policy = os.environ.get("OMP_WAIT_POLICY", "unset")
    print(f"{suite.describe_machine(arguments.threads)}; OMP_WAIT_POLICY {policy}")
    print("Median ms, in float32. Speed is the fastest peer's time over the kernel's.")
    suite.print_heading("case", "kernel", "speed", "error", "peers")
    worst = 0
    for name in arguments.names or CASES:
        for case, own, peers in CASES[name](arguments.threads):
            error = max(engines.relative_error([own()], [peer()]) for peer in peers.values())
            times = engines.interleave(
                {"kernel": own, **peers}, arguments.rounds, arguments.seconds
            )
            speed = min(times[peer] for peer in peers) / times["kernel"]
            others = ", ".join(f"{peer} {times[peer] * 1e3:.2f}" for peer in peers)
            cells = f"{times['kernel'] * 1e3:.2f}", f"{speed:.2f}", f"{error:.1e}", others
            suite.print_row(case, *cells)
            worst = max(worst, error)
    return int(not worst <= engines.TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
