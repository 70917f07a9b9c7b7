"""The operations of the cases in Rabbet's graph builder."""

from rabbet import ops

matmul, permute, reshape = ops.matmul, ops.permute_dims, ops.reshape
relu, gelu, softmax, layer_norm = ops.relu, ops.gelu, ops.softmax, ops.layer_norm


def mean(x, axes):
    return ops.mean(x, axis=axes)


def dense(a, b, bias):
    return ops.relu(a @ b + bias)


def linear(x, weight, bias):
    return x @ weight.mT + bias


def look_up(table, ids):
    return ops.take(table, ids, axis=0)


def attention(query, key, value, mask, causal):
    return ops.attention(query, key, value, mask, causal=causal)


def conv(x, weight, bias, stride, padding):
    return ops.conv(x, weight, bias, stride=stride, padding=padding)


def max_pool(x, size, stride, padding):
    return ops.max_pool(x, size, stride=stride, padding=padding)
