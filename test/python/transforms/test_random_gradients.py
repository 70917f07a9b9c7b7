"""Random graphs in float32, whose gradients are compared with PyTorch's in float64."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transform_helpers import assert_close, torch_gradients

import rabbet
from rabbet import ops

CASES = int(os.environ.get("RABBET_FUZZ_CASES", "6"))
SEED = int(os.environ.get("RABBET_FUZZ_SEED", "0"))
PICKS = np.array([2, 0, 2, -1])


def _scanned(x, y):
    carry, rows = y[:, 0], []
    for row in x.unbind(1):
        rows.append(carry := (carry * row).sin() + row)
    return torch.stack(rows, 1)


def _scan(x, y):
    rows = ops.scan(lambda c, row: (ops.sin(c * row) + row,) * 2, y[:, 0], ops.moveaxis(x, 1, 0))[1]
    return ops.moveaxis(rows, 0, 1)


# Each takes two tensors [batch, 4, 6] and weights [6, 6], and gives another. Rabbet's comes first.
STEPS = [
    ("x * y", "x * y"),
    ("x - y[:, :1]", "x - y[:, :1]"),
    ("x / (1 + y * y)", "x / (1 + y * y)"),
    ("ops.gelu(x)", "F.gelu(x)"),
    ("ops.silu(x) + ops.relu(y)", "F.silu(x) + F.relu(y)"),
    ("ops.logaddexp(x, y)", "x.logaddexp(y)"),
    ("ops.where(x > 0.1, ops.sqrt(x), ops.cos(y))", "x.clip(0.1).sqrt().where(x > 0.1, y.cos())"),
    ("ops.maximum(x, w[:4])", "x.maximum(w[:4])"),
    ("x @ w / 2", "x @ w / 2"),
    ("w[:4, 2:] @ x / 2", "w[:4, 2:] @ x / 2"),
    ("x @ y.mT @ x / 8", "x @ y.mT @ x / 8"),
    ("ops.softmax(x, axis=1) * y", "x.softmax(1) * y"),
    ("ops.log_softmax(x)", "x.log_softmax(-1)"),
    ("ops.layer_norm(x, w[0], w[1], eps=0.1)", "F.layer_norm(x, [6], w[0], w[1], 0.1)"),
    ("ops.rms_norm(x, axis=1, eps=0.1)", "F.rms_norm(x, [4, 6], eps=0.1)"),
    ("x * ops.mean(y, axis=(0, 2), keepdims=True)", "x * y.mean((0, 2), keepdim=True)"),
    ("x + ops.max(y, axis=1, keepdims=True)", "x + y.amax(1, keepdim=True)"),
    ("ops.cumulative_sum(x, axis=2) / 2", "x.cumsum(2) / 2"),
    ("ops.sort(x + w[2:], axis=1)", "(x + w[2:]).sort(dim=1, stable=True)[0]"),
    ("x.mT.reshape(x.shape)", "x.mT.reshape(x.shape)"),
    (
        "ops.concat([x[..., ::2], y[..., :2:-1]], axis=2)",
        "torch.cat([x[..., ::2], y[..., 3:].flip(2)], 2)",
    ),
    ("x[:, PICKS]", "x[:, PICKS]"),
    ("x.at[:, PICKS].add(y)", "x.index_add(1, torch.tensor(PICKS % 4), y)"),
    ("x.at[:, 1:3].set(y[:, :2])", "x.slice_scatter(y[:, :2], 1, 1, 3)"),
    (
        "ops.conv(x, w.reshape(4, 3, 3)[:, :2], padding=1, groups=2)",
        "F.conv1d(x, w.reshape(4, 3, 3)[:, :2], padding=1, groups=2)",
    ),
    (
        "ops.conv(x[:, None], w[None, None, :3, :3], stride=2, padding=(3, 4))[:, 0]",
        "F.conv2d(x[:, None], w[None, None, :3, :3], stride=2, padding=(3, 4))[:, 0]",
    ),
    (
        "ops.max_pool(x, 3, 1, 1) + ops.avg_pool(y, 3, 1, 1)",
        "F.max_pool1d(x, 3, 1, 1) + F.avg_pool1d(y, 3, 1, 1)",
    ),
    (
        "ops.attention(x, y, x, causal=True)",
        "F.scaled_dot_product_attention(x, y, x, is_causal=True)",
    ),
    ("rabbet.vmap(lambda a, b: a * (a @ w)[0] + b)(x, y)", "x * (x @ w)[:, :1] + y"),
    ("ops.cond(w[0, 0] > 0, lambda: x * y, lambda: x @ w)", "x * y if w[0, 0] > 0 else x @ w"),
    ("_scan(x, y)", "_scanned(x, y)"),
]


def check(seed, target):
    rng = np.random.default_rng([SEED, seed])
    program = [(STEPS[rng.integers(len(STEPS))], *rng.integers(-2, 0, 2)) for _ in range(8)]

    def loss(side, tanh, a, b, w):
        values = [a, b]
        for texts, first, second in program:
            x, y = values[first], values[second]
            values.append(eval(texts[side], {**globals(), "F": F, "x": x, "y": y, "w": w}))
        return sum((tanh(x / 4) * (k + 1)).sum() for k, x in enumerate(values[2:]))

    dims = dict.fromkeys("ab", ("batch", None, None)) if seed % 2 else None
    gradient = rabbet.grad(lambda a, b, w: loss(0, ops.tanh, a, b, w), (0, 1, 2))
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(3, 4, 6), (3, 4, 6), (6, 6)]]
    found = rabbet.jit(gradient, dims=dims, cache=False, **target)(*arrays)
    expected = torch_gradients(lambda *xs: loss(1, torch.tanh, *xs), *map(np.float64, arrays))
    assert_close(found, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(CASES))
def test_random_graphs(seed, target):
    check(seed, target)
