"""Compile a small transformer, run it on the CPU and through PTX, and check both results.

The PTX runs on a GPU if there is one, and else on Rabbet's simulator.
"""

import sys

import numpy as np

import rabbet
from rabbet import ops

VOCABULARY, WIDTH, HEADS, LAYERS, LONGEST = 1000, 64, 4, 2, 128
TOLERANCE = 1e-4


def transformer(generator):
    """A decoder with random weights. Its batch and its length are free."""
    graph = rabbet.Graph("transformer")

    def weight(*shape, scale=0.1):
        return graph.constant(scale * generator.standard_normal(shape, np.float32))

    def linear(x, width):
        return x @ weight(x.shape[-1], width) + weight(width)

    def norm(x):
        return ops.layer_norm(x, 1 + weight(WIDTH), weight(WIDTH))

    def heads(x):
        return ops.permute_dims(ops.reshape(x, (batch, length, HEADS, -1)), (0, 2, 1, 3))

    def self_attention(x):
        query, key, value = (heads(linear(x, WIDTH)) for _ in range(3))
        mixed = ops.attention(query, key, value, causal=True)
        return linear(ops.reshape(ops.permute_dims(mixed, (0, 2, 1, 3)), x.shape), WIDTH)

    tokens = graph.input("tokens", ("batch", "length"), "int64")
    batch, length = tokens.shape
    positions = weight(LONGEST, WIDTH)[:length]
    x = ops.take(weight(VOCABULARY, WIDTH, scale=1), tokens, axis=0) + positions
    for _ in range(LAYERS):
        x = x + self_attention(norm(x))
        x = x + linear(ops.gelu(linear(norm(x), 4 * WIDTH)), WIDTH)
    graph.output("logits", linear(norm(x), VOCABULARY))
    return graph


def compile_for_cuda(graph):
    try:
        return "PTX on the GPU", rabbet.compile(graph, target="cuda")
    except rabbet.DeviceError:
        return "PTX, simulated (no GPU here)", rabbet.compile(graph, target="cuda", device="sim")


def main():
    generator = np.random.default_rng(0)
    graph = transformer(generator)
    print(f"A transformer of {LAYERS} layers, compiled once for each target.")
    models = [("CPU", rabbet.compile(graph, target="cpu")), compile_for_cuda(graph)]

    print("Largest error over largest output, against the NumPy reference:")
    all_agree = True
    for shape in [(1, 32), (3, 7)]:
        tokens = generator.integers(0, VOCABULARY, shape)
        expected = graph.evaluate({"tokens": tokens})["logits"]
        for place, model in models:
            error = np.abs(model(tokens) - expected).max() / np.abs(expected).max()
            verdict = "agrees" if error <= TOLERANCE else "DIFFERS"
            print(f"  {shape[0]} x {shape[1]:<2} tokens  {place:<28}  {error:.1e}  {verdict}")
            all_agree &= error <= TOLERANCE

    print("A misfit is refused on the line that makes it:")
    try:
        graph.input("a", ("batch", 64)) @ graph.input("b", (48, 10))
    except rabbet.ShapeError as error:
        print(f"  ShapeError: {error}")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
