"""The operations of the cases in float32 NumPy: the reference."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

matmul, permute, tanh = np.matmul, np.transpose, np.tanh


def relu(x):
    return np.maximum(x, 0)


def dense(a, b, bias):
    return relu(a @ b + bias)


def linear(a, b, bias):
    return a @ b + bias


def gelu(x):
    return x * (1 + np.frompyfunc(math.erf, 1, 1)(x / math.sqrt(2)).astype(x.dtype)) / 2


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def layer_norm(x, scale, bias):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-5) * scale + bias


def attention(query, key, value, causal):
    batch, heads, length, depth = query.shape
    bias = np.triu(np.full((length, length), -np.inf if causal else 0, np.float32), 1)
    result = np.empty_like(value)
    for head in np.ndindex(batch, heads):
        scores = query[head] @ key[head].T / math.sqrt(depth) + bias
        result[head] = softmax(scores) @ value[head]
    return result


def conv(x, weight, padding):
    padded = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2)
    patches = sliding_window_view(padded, weight.shape[2:], axis=(2, 3))
    return np.moveaxis(np.tensordot(patches, weight, [(1, 4, 5), (1, 2, 3)]), -1, 1)


def cond(predicate, then, otherwise, x):
    return then(x) if predicate else otherwise(x)


def while_loop(goes_on, step, state):
    while goes_on(*state):
        state = step(*state)
    return state


def sort(x):
    order = np.argsort(x, kind="stable")
    return np.take_along_axis(x, order, -1), order


def add_rows(table, indices, rows):
    result = table.copy()
    np.add.at(result, indices, rows)
    return result


def integer_matmul(a, b):
    # These sums are exact in float64, which has a fast product.
    return (a.astype(np.float64) @ b.T.astype(np.float64)).astype(np.int32)


def dequantize(weight, scale):
    return weight * scale
