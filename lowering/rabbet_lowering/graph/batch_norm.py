"""Folds the per-channel scaling that follows a convolution into its weights."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from mlir import ir

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.exactness import has_exact_filter
from rabbet_lowering.graph.node import Array, Node, padded
from rabbet_lowering.graph.traversal import find_nodes


@dataclass(frozen=True)
class _Affine:
    """`result` is `conv * scale + shift`, with one number of each for every channel."""

    result: Node
    scale: Array
    shift: Array | None = None


def fold_batch_norms(module: ir.Module) -> bool:
    """Tell whether anything changed. Uses are counted, so the module must hold no dead code."""
    return True in [_fold(conv) for conv in find_nodes(module, {"conv"})]


def _fold(conv: Node) -> bool:
    image, weight = conv.operands
    kernel = weight.array
    # A scaled half would lose precision, and a shared weight would be stored twice.
    if kernel is None or conv.dtype not in ("float32", "float64") or weight.only_user is None:
        return False
    axis = conv.rank - 1 if conv.flag("channels_last") else 1

    affine = _Affine(conv, np.ones(len(kernel)))
    with np.errstate(all="ignore"):
        while longer := _extended(affine, axis):
            affine = longer
        # A binary network's sums are exact and often equal the mean, so a sign shows a rounding.
        if (affine.scale == 1).all() or has_exact_filter(kernel.T):
            return False
        scaled = kernel * affine.scale.astype(kernel.dtype).reshape(-1, *[1] * (kernel.ndim - 1))
        shift = None if affine.shift is None else affine.shift.astype(kernel.dtype)
    if not np.isfinite(scaled).all() or (shift is not None and not np.isfinite(shift).all()):
        return False
    # A weight that vanished would turn an infinite input into NaN.
    live = affine.scale != 0
    if np.count_nonzero(scaled[live]) != np.count_nonzero(kernel[live]):
        return False

    b = Builder(conv.op)
    result = b.rebuild(conv, image, b.constant(scaled))
    if shift is not None:
        bias = b.constant(shift.reshape(-1, *[1] * (conv.rank - 1 - axis)))
        result = b.apply("add", result, b.broadcast(bias, conv.shape))
    affine.result.value.replace_all_uses_with(result.value)
    return True


def _extended(affine: _Affine, axis: int) -> _Affine | None:
    """Take in the next op, if it is the only reader and its other operand is per channel."""
    user = affine.result.only_user
    if user is None or user.kind not in ("add", "sub", "mul", "div"):
        return None
    lhs, rhs = user.operands
    if lhs != affine.result and user.kind in ("sub", "div"):
        return None
    values = _per_channel(rhs if lhs == affine.result else lhs, axis)
    if values is None:
        return None
    if user.kind in ("add", "sub"):
        values = values if user.kind == "add" else -values
        shift = values if affine.shift is None else affine.shift + values
        return _Affine(user, affine.scale, shift)
    values = values if user.kind == "mul" else 1 / values
    return _Affine(
        user, affine.scale * values, None if affine.shift is None else affine.shift * values
    )


def _per_channel(operand: Node, axis: int) -> Array | None:
    source = operand.unbroadcast
    array, channels = source.array, operand.shape[axis]
    shape = padded(source.shape, operand.rank)
    if array is None or any(extent != 1 for i, extent in enumerate(shape) if i != axis):
        return None
    assert isinstance(channels, int)
    return np.broadcast_to(array.reshape(-1).astype(np.float64), channels)
