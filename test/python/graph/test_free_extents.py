"""Graphs with free extents are compiled once, saved, and run at many sizes without the compiler."""

import subprocess
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import rabbet
from rabbet import ops

WITHOUT_THE_COMPILER = """
import sys
sys.modules.update(dict.fromkeys(["mlir", "onnx", "rabbet", "rabbet_dialect", "rabbet_lowering"]))
import numpy as np
import rabbet_runtime

path, device, *calls = sys.argv[1:]
model = rabbet_runtime.load(path, device=device or None)
for call in calls:
    np.savez(call, **model.run(dict(np.load(call))))
"""


def run_saved(graph, calls, target, folder):
    rabbet.compile(graph, **target).save(folder / "model.rabbet")
    paths = [folder / f"call{number}.npz" for number in range(len(calls))]
    for path, inputs in zip(paths, calls, strict=True):
        np.savez(path, **inputs)
    arguments = [folder / "model.rabbet", target.get("device", ""), *paths]
    subprocess.run([sys.executable, "-c", WITHOUT_THE_COMPILER, *arguments], check=True)
    return [dict(np.load(path)) for path in paths]


def windows(x, size, stride, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def test_a_convolutional_net_with_free_batch_height_and_width(target, tmp_path):
    rng = np.random.default_rng(0)
    shapes = [(8, 3, 3, 3), (8,), (8, 8, 3, 3), (8, 10)]
    w1, b1, w2, w3 = (rng.standard_normal(shape, np.float32) / 4 for shape in shapes)

    g = rabbet.Graph("net")
    x = g.input("image", ("batch", 3, "height", "width"))
    x = ops.max_pool(ops.relu(ops.conv(x, w1, b1, stride=2, padding=1)), 3, stride=2, padding=1)
    x = ops.relu(ops.conv(x, w2, padding="same") + x)
    g.output("features", x)
    g.output("logits", ops.mean(x, axis=(2, 3)) @ w3)

    sizes = [(1, 1, 1), (1, 7, 5), (3, 33, 18), (2, 16, 41), (0, 8, 8)]
    images = [rng.standard_normal((n, 3, h, w), np.float32) for n, h, w in sizes]
    results = run_saved(g, [{"image": image} for image in images], target, tmp_path)
    for image, result in zip(images, results, strict=True):
        x = np.einsum("nchwij,ocij->nohw", windows(image, 3, 2, 0), w1) + b1[:, None, None]
        x = windows(np.maximum(x, 0), 3, 2, -np.inf).max((4, 5))
        x = np.maximum(np.einsum("nchwij,ocij->nohw", windows(x, 3, 1, 0), w2) + x, 0)
        assert_allclose(result["features"], x, atol=1e-4, strict=True)
        assert_allclose(result["logits"], x.mean((2, 3)) @ w3, atol=1e-4, strict=True)


def test_an_attention_step_over_a_growing_cache(target, tmp_path):
    rng = np.random.default_rng(1)
    heads, shared_heads, depth, width = 4, 2, 16, 24
    counts = (heads, shared_heads, shared_heads)
    weights = [rng.standard_normal((width, count * depth), np.float32) / 4 for count in counts]

    def project(xp, x):
        split = zip(weights, counts, strict=True)
        parts = [xp.reshape(x @ w, (*x.shape[:2], count, depth)) for w, count in split]
        return [xp.permute_dims(part, (0, 2, 1, 3)) for part in parts]

    g = rabbet.Graph("step")
    q, k, v = project(ops, g.input("x", ("batch", "seq", width)))
    k = ops.concat([g.input("past_k", ("batch", shared_heads, "past", depth)), k], axis=2)
    v = ops.concat([g.input("past_v", ("batch", shared_heads, "past", depth)), v], axis=2)
    assert k.shape[2] == "past + seq"
    for name, tensor in {"y": ops.attention(q, k, v, causal=True), "k": k, "v": v}.items():
        g.output(name, tensor)

    # Each step must give its share of causal attention over the whole sequence.
    x = rng.standard_normal((2, 45, width), np.float32)
    q, k, v = project(np, x)
    scores = np.where(np.tri(45, dtype=bool), np.exp(q @ k.repeat(2, 1).mT / 4), 0)
    y = scores / scores.sum(-1, keepdims=True) @ v.repeat(2, 1)
    steps = [(0, 1), (0, 7), (7, 8), (8, 9), (9, 42), (42, 45)]
    calls = [{"x": x[:, a:b], "past_k": k[:, :, :a], "past_v": v[:, :, :a]} for a, b in steps]
    for (past, end), result in zip(steps, run_saved(g, calls, target, tmp_path), strict=True):
        for name, expected in {
            "y": y[:, :, past:end],
            "k": k[:, :, :end],
            "v": v[:, :, :end],
        }.items():
            assert_allclose(result[name], expected, atol=1e-4, strict=True)
