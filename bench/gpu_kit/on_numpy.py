"""The operations of the cases in float32 NumPy: the reference."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

matmul, mean, permute, reshape = np.matmul, np.mean, np.transpose, np.reshape


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    # NumPy has no erf. Between these points a straight line is within 1e-7 of it.
    points = np.linspace(-8, 8, 16001)
    shares = [0.5 * math.erfc(-point / math.sqrt(2)) for point in points]
    return x * np.interp(x, points, shares).astype(np.float32)


def dense(a, b, bias):
    return relu(a @ b + bias)


def linear(x, weight, bias):
    return np.tensordot(x, weight, (-1, 1)) + bias


def look_up(table, ids):
    return table[ids]


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layer_norm(x, scale, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-5) * scale + bias


def attention(query, key, value, mask, causal):
    batch, heads, length, depth = query.shape
    bias = np.zeros((), np.float32) if mask is None else mask
    if causal:
        bias = bias + np.triu(np.full((length, length), -np.inf, np.float32), 1)
    bias = np.broadcast_to(bias, (batch, heads, length, length))
    result = np.empty_like(value)
    for head in np.ndindex(batch, heads):
        scores = query[head] @ key[head].T / math.sqrt(depth) + bias[head]
        result[head] = softmax(scores) @ value[head]
    return result


def windows(x, size, stride, padding, fill):
    """[batch, channel, y, x, window's y, window's x]."""
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    return sliding_window_view(padded, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


def conv(x, weight, bias, stride, padding):
    patches = windows(x, weight.shape[-1], stride, padding, 0)
    result = np.tensordot(patches, weight, [(1, 4, 5), (1, 2, 3)])
    return np.moveaxis(result if bias is None else result + bias, -1, 1)


def max_pool(x, size, stride, padding):
    return windows(x, size, stride, padding, -np.inf).max(axis=(4, 5))
