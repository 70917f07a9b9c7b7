"""Trains a small transformer to reverse a sequence, with `rabbet.value_and_grad` and Adam.

python examples/train.py [--steps N] [--device sim]
"""

import argparse

import numpy as np

import rabbet
from rabbet import ops

SYMBOLS, LENGTH, WIDTH, HEADS, LAYERS, BATCH = 16, 8, 32, 4, 2, 32


def initial_weights(rng):
    def matrix(rows, columns):
        return rng.standard_normal((rows, columns), np.float32) * rows**-0.5

    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [
        {name: matrix(rows * WIDTH, columns * WIDTH) for name, (rows, columns) in shapes.items()}
        for _ in range(LAYERS)
    ]
    return {
        "symbols": matrix(SYMBOLS, WIDTH),
        "places": matrix(2 * LENGTH, WIDTH),
        "layers": layers,
        "head": matrix(WIDTH, SYMBOLS),
    }


def logits(weights, tokens):
    """For one sequence: the scores of the token that follows each."""
    length = tokens.shape[0]
    x = weights["symbols"][tokens] + weights["places"][:length]
    for layer in weights["layers"]:
        qkv = (ops.layer_norm(x) @ layer["qkv"]).reshape(length, 3, HEADS, -1)
        mixed = ops.attention(*ops.permute_dims(qkv, (1, 2, 0, 3)), causal=True)
        x += ops.moveaxis(mixed, 0, 1).reshape(length, WIDTH) @ layer["out"]
        x += ops.gelu(ops.layer_norm(x) @ layer["up"]) @ layer["down"]
    return ops.layer_norm(x) @ weights["head"]


def loss(weights, batch):
    """The cross-entropy of the second half of each sequence, and how much of it is right."""
    scores = rabbet.vmap(logits, in_axes=(None, 0))(weights, batch[:, :-1])[:, LENGTH - 1 :]
    answers = batch[:, LENGTH:]
    chances = ops.take_along_axis(ops.log_softmax(scores), answers[..., None])
    return -ops.mean(chances), ops.mean((ops.argmax(scores, axis=-1) == answers).astype("float32"))


def tree_map(f, *trees):
    if isinstance(trees[0], dict):
        return {key: tree_map(f, *(tree[key] for tree in trees)) for key in trees[0]}
    if isinstance(trees[0], list):
        return [tree_map(f, *items) for items in zip(*trees, strict=True)]
    return f(*trees)


def step(weights, means, squares, batch, count):
    """One step of Adam. The forward pass, the backward pass and the update are one program."""
    figures, gradients = rabbet.value_and_grad(loss, has_aux=True)(weights, batch)
    means = tree_map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
    squares = tree_map(lambda v, g: 0.99 * v + 0.01 * g * g, squares, gradients)
    rate = 3e-3 * ops.sqrt(1 - 0.99**count) / (1 - 0.9**count)
    weights = tree_map(lambda w, m, v: w - rate * m / (ops.sqrt(v) + 1e-8), weights, means, squares)
    return figures, weights, means, squares


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", choices=["sim"], help="run the PTX on the simulator")
    options = parser.parse_args()

    compiled = rabbet.jit(step, device=options.device)
    rng = np.random.default_rng(0)
    weights = initial_weights(rng)
    state = weights, tree_map(np.zeros_like, weights), tree_map(np.zeros_like, weights)
    for count in range(1, options.steps + 1):
        question = rng.integers(0, SYMBOLS, (BATCH, LENGTH))
        batch = np.concatenate([question, question[:, ::-1]], axis=1)
        (value, right), *state = compiled(*state, batch, np.float32(count))
        if count % 50 == 0 or count in (1, options.steps):
            print(f"step {count:4}  loss {value:.4f}  right {right:4.0%}")


if __name__ == "__main__":
    main()
