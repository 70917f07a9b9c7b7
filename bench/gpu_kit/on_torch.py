"""The operations of the cases in PyTorch, each in the form that reaches its fastest library."""

import on_numpy
import torch
from torch.nn import functional

matmul, permute, relu, tanh = torch.matmul, torch.permute, torch.relu, torch.tanh
gelu = functional.gelu
cond, while_loop = on_numpy.cond, on_numpy.while_loop  # Python's own `if` and `while`


def dense(a, b, bias):
    # The one way to cuBLASLt's fused bias and ReLU. torch.compile chooses for itself.
    if torch.compiler.is_compiling():
        return relu(torch.addmm(bias, a, b))
    return torch._addmm_activation(bias, a, b)


def linear(a, b, bias):
    return torch.addmm(bias, a, b)


def softmax(x):
    return functional.softmax(x, dim=-1)


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


def attention(query, key, value, causal):
    return functional.scaled_dot_product_attention(query, key, value, is_causal=causal)


def conv(x, weight, padding):
    return functional.conv2d(x, weight, padding=padding)


def sort(x):
    return tuple(torch.sort(x, stable=True))


def add_rows(table, indices, rows):
    return torch.index_add(table, 0, indices, rows)


def integer_matmul(a, b):
    return torch._int_mm(a, b.T)


def dequantize(weight, scale):
    return weight * scale
