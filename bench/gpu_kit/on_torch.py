"""The operations of the cases in PyTorch, each in the form that reaches its fastest library."""

import torch
from torch.nn import functional

matmul, mean, permute, reshape = torch.matmul, torch.mean, torch.permute, torch.reshape
relu, gelu, linear = functional.relu, functional.gelu, functional.linear
conv, max_pool = functional.conv2d, functional.max_pool2d


def dense(a, b, bias):
    # The one way to cuBLASLt's fused bias and ReLU. torch.compile chooses for itself.
    if torch.compiler.is_compiling():
        return relu(torch.addmm(bias, a, b))
    return torch._addmm_activation(bias, a, b)


def look_up(table, ids):
    return functional.embedding(ids, table)


def softmax(x):
    return functional.softmax(x, dim=-1)


def layer_norm(x, scale, bias):
    return functional.layer_norm(x, scale.shape, scale, bias)


def attention(query, key, value, mask, causal):
    return functional.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
