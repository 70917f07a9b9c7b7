"""Batch normalisation, in the form that folds into a convolution before it."""

from __future__ import annotations

from rabbet import ops
from rabbet._frontend.sizes import Sizes
from rabbet._graph.operands import along
from rabbet._graph.tensor import Operand, Tensor


def per_channel(sizes: Sizes, values: Tensor, x: Tensor) -> Tensor:
    """`values`, one for each channel of `x`, in a shape that broadcasts to it."""
    shape = x.shape[1 : 1 + max(values.ndim, 1)]
    return along(sizes.conform(values, shape, "there is one value per channel"), 1, x.ndim)


def batch_norm(
    x: Tensor, scale: Operand, bias: Operand, mean: Operand, variance: Operand, epsilon: float
) -> Tensor:
    """`x` normalised. Each parameter is a number, or comes from `per_channel`."""
    factor = ops.divide(scale, ops.sqrt(ops.add(variance, epsilon)))
    return (x - mean) * factor + bias
