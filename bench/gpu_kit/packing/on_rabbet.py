"""The operations of the cases in Rabbet's graph builder."""

from rabbet import ops

matmul, permute, relu, tanh = ops.matmul, ops.permute_dims, ops.relu, ops.tanh
softmax, layer_norm, cond, while_loop = ops.softmax, ops.layer_norm, ops.cond, ops.while_loop
gelu = ops.gelu


def dense(a, b, bias):
    return ops.relu(a @ b + bias)


def linear(a, b, bias):
    return a @ b + bias


def attention(query, key, value, causal):
    return ops.attention(query, key, value, causal=causal)


def conv(x, weight, padding):
    return ops.conv(x, weight, padding=padding)


def sort(x):
    return ops.sort(x), ops.argsort(x)


def add_rows(table, indices, rows):
    return ops.scatter(table, indices, rows, kind="sum")


def integer_matmul(a, b):
    return ops.astype(a, "int32") @ ops.astype(b, "int32").mT


def dequantize(weight, scale):
    return ops.astype(weight, scale.dtype) * scale
