"""The activations that recurrent and fused operators name in an attribute."""

from __future__ import annotations

from collections.abc import Callable

from rabbet import ops
from rabbet._graph.tensor import Tensor


def _elu(x: Tensor, alpha: float) -> Tensor:
    return ops.where(x < 0, alpha * ops.expm1(x), x)


ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: ops.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: ops.where(x > a, x, 0), (1.0,)),
    "scaledtanh": (lambda x, a, b: a * ops.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: ops.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "hardswish": (lambda x, a, b: x * ops.clip(a * x + b, 0, 1), (1 / 6, 0.5)),
    "elu": (_elu, (1.0,)),
    "selu": (lambda x, a, b: b * _elu(x, a), (1.6732632, 1.0507010)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: ops.logaddexp(x, 0), ()),
    "clip": (ops.clip, (-float("inf"), float("inf"))),
}
"""Each function of `x` and its parameters, with their defaults."""
