"""The real networks in PyTorch, with its fused operators and no library of models.

Each takes the float weights of its ONNX file, in the order of their first use, and returns the
forward function. A wrong order does not go unseen, since every race compares its results.
"""

import torch
from torch.nn import functional


def groups(weights, size):
    return [weights[start : start + size] for start in range(0, len(weights), size)]


def by_head(x, depth):
    return x.unflatten(-1, (-1, depth)).transpose(1, 2)


def joined(heads):
    return heads.transpose(1, 2).flatten(2)


def linear(x, weight, bias=None):
    """`weight` has its outputs last, as ONNX's MatMul does."""
    return functional.linear(x, weight.T, bias)


def minilm(weights):
    words, kinds, positions, *first_norm = weights[:5]
    layers = [groups(layer, 2) for layer in groups(weights[5:], 16)]

    def norm(x, scale, bias):
        return functional.layer_norm(x, scale.shape, scale, bias, 1e-12)

    def forward(ids, mask, types):
        x = functional.embedding(ids, words) + functional.embedding(types, kinds)
        x = norm(x + positions[: ids.shape[1]], *first_norm)
        hidden = (mask[:, None, None] - 1).to(x.dtype) * 1e4
        for query, key, value, mix, mixed_norm, up, down, last_norm in layers:
            heads = [by_head(linear(x, *projection), 32) for projection in (query, key, value)]
            seen = functional.scaled_dot_product_attention(*heads, hidden)
            x = norm(x + linear(joined(seen), *mix), *mixed_norm)
            x = norm(x + linear(functional.gelu(linear(x, *up)), *down), *last_norm)
        return (x,)

    return forward


def resnet50(weights):
    """Batch normalisation is already folded into the convolutions, as exporters leave it."""
    stem, *rest, classifier = groups(weights, 2)
    convs, blocks = iter(rest), []
    for stage, depth in enumerate((3, 4, 6, 3)):
        # A stage's first block has a fourth convolution, on its shortcut.
        blocks += [(2 if stage else 1, [next(convs) for _ in range(4)])]
        blocks += [(1, [next(convs) for _ in range(3)]) for _ in range(depth - 1)]

    def conv(x, weight, bias, stride=1):
        return functional.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)

    def forward(image):
        x = conv(image.to(stem[0].dtype), *stem, 2).relu()
        x = functional.max_pool2d(x, 3, 2, 1)
        for stride, (first, second, third, *shortcut) in blocks:
            residual = conv(conv(conv(x, *first).relu(), *second, stride).relu(), *third)
            x = (residual + (conv(x, *shortcut[0], stride) if shortcut else x)).relu()
        return (functional.linear(x.mean((2, 3)), *classifier),)

    return forward


def smollm2_cached(weights):
    words, _, *rest, last_norm = weights
    # The second weight is these, which halves would be too coarse for.
    frequencies = 100_000 ** (torch.arange(32, device=words.device) / -32)
    layers = groups(rest, 9)

    def norm(x, scale):
        return functional.rms_norm(x, scale.shape, scale, 1e-5)

    def rotated(x, cos, sin):
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    def forward(ids, *past):
        x, new, old = functional.embedding(ids, words), ids.shape[1], past[0].shape[2]
        places = torch.arange(old + new, device=ids.device)
        angles = (places[old:, None] * frequencies).repeat(1, 2)
        turn = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        # A prompt and a single token need no mask, and so reach the fastest kernels.
        mask = places <= places[old:, None] if old and new > 1 else None
        present = []
        for layer, (old_keys, old_values) in zip(layers, groups(past, 2), strict=True):
            first_norm, *projections, mix, second_norm, gate, up, down = layer
            normed = norm(x, first_norm)
            query, key, value = (by_head(linear(normed, weight), 64) for weight in projections)
            keys = torch.cat([old_keys.to(x.dtype), rotated(key, *turn)], 2)
            values = torch.cat([old_values.to(x.dtype), value], 2)
            seen = functional.scaled_dot_product_attention(
                rotated(query, *turn), keys, values, mask, is_causal=not old, enable_gqa=True
            )
            x = x + linear(joined(seen), mix)
            normed = norm(x, second_norm)
            x = x + linear(functional.silu(linear(normed, gate)) * linear(normed, up), down)
            present += [keys, values]
        return functional.linear(norm(x[:, -1], last_norm), words), *present

    return forward
