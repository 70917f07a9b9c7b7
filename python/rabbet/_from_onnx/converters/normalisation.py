"""Normalisation layers."""

from __future__ import annotations

from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.node import Node, check_min_rank
from rabbet._from_onnx.table import contrib, converter
from rabbet._frontend.normalisation import batch_norm, per_channel
from rabbet._graph import primitives as prim
from rabbet._graph.operands import converted, reshaped, widened
from rabbet._graph.shapes import as_axes, as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError


@contrib("LayerNormalization", "X Scale:V B:V?", 3, "", axis=-1, epsilon=1e-5, stash_type=1)
def _layer_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    """ONNX Runtime had this operator before opset 17 took it in."""
    axis = as_axis(node["axis"], x.ndim)
    y = normalised(node, x, axis, scale, bias)
    return [y, *statistics(node, x, axis)] if node.wants(1) or node.wants(2) else [y]


def normalised(
    node: Node, x: Tensor, axis: int, scale: Tensor, bias: Tensor | None = None, center: bool = True
) -> Tensor:
    """A layer norm or an RMS norm over the axes from `axis` on, in the dtype of `scale`."""
    y = prim.normalize(widened(x), axis, node["epsilon"], center=center)
    y = converted(y, widened(scale).dtype) * node.sizes.stretch(widened(scale), x.shape)
    if bias is not None:
        y += node.sizes.stretch(widened(bias), x.shape)
    return converted(y, scale.dtype)


def statistics(node: Node, x: Tensor, axis: int, center: bool = True) -> list[Tensor]:
    """What `normalised` subtracts, and what it then multiplies by."""
    row, wide = range(axis, x.ndim), widened(x)
    mean = ops.mean(wide, axis=row, keepdims=True)
    mean = mean if center else ops.zeros_like(mean)
    variance = ops.mean(ops.square(wide - mean), axis=row, keepdims=True)
    stash = element_types.carrier_dtype(node.get("stash_type", TensorProto.FLOAT))
    return [converted(mean, stash), converted(ops.rsqrt(variance + node["epsilon"]), stash)]


@converter("RMSNormalization")
def _rms_norm(node: Node, x: Tensor, scale: Tensor) -> Tensor:
    y = prim.normalize(x, as_axis(node["axis"], x.ndim), node["epsilon"], center=False)
    return converted(y, scale.dtype) * node.sizes.stretch(scale, x.shape)


@converter("InstanceNormalization")
def _instance_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    check_min_rank(x, "the input", 3)
    return _affine(node, prim.normalize(x, 2, node["epsilon"], center=True), scale, bias)


@converter("GroupNormalization")
def _group_norm(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """Before opset 21, scale and bias have an entry for each group instead of each channel."""
    check_min_rank(x, "the input", 2)
    groups = node.positive("num_groups")
    grouped = node.sizes.reshape(x, replace(x.shape, 1, groups, x.shape[1] // groups))
    y = prim.normalize(grouped, 2, node["epsilon"], center=True)
    if node.version < 21:
        return node.sizes.reshape(_affine(node, y, scale, bias), x.shape)
    return _affine(node, node.sizes.reshape(y, x.shape), scale, bias)


def _affine(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * per_channel(node.sizes, scale, x) + per_channel(node.sizes, bias, x)


@converter("BatchNormalization", limit="no training outputs before opset 14")
def _batch_norm(node: Node, given: Tensor, *parameters: Tensor) -> list[Tensor]:
    check_min_rank(given, "the input", 1)
    x = widened(given if given.ndim > 1 else ops.expand_dims(given, 1))
    scale, bias, mean, variance = (
        per_channel(node.sizes, converted(p, x.dtype), x) for p in parameters
    )
    running = []
    if node.get("training_mode"):
        axes, keep = [0, *range(2, x.ndim)], node["momentum"]
        before = mean, variance
        mean, variance = ops.mean(x, axis=axes, keepdims=True), ops.var(x, axis=axes, keepdims=True)
        for old, new, like in zip(before, (mean, variance), parameters[2:], strict=True):
            running.append(
                converted(reshaped(old * keep + new * (1 - keep), [new.size]), like.dtype)
            )
    elif any(node.operation.outputs[1:]):
        raise UnsupportedError("the training outputs of BatchNormalization need training_mode")
    y = batch_norm(x, scale, bias, mean, variance, node["epsilon"])
    return [reshaped(converted(y, given.dtype), given.shape), *running]


@converter("MeanVarianceNormalization")
def _mean_variance_norm(node: Node, x: Tensor) -> Tensor:
    """The operator's own formula, E[x²] - E[x]², cancels when the mean is large."""
    axes, centred = as_axes(node["axes"] or None, x.ndim), widened(x)
    for _ in range(2):  # The second takes off what rounding the first mean left.
        centred -= ops.mean(centred, axis=axes, keepdims=True)
    deviation = ops.sqrt(ops.mean(centred * centred, axis=axes, keepdims=True))
    return converted(centred / (deviation + node.get("epsilon", 1e-9)), x.dtype)


@converter("LRN")
def _local_response_norm(node: Node, x: Tensor) -> Tensor:
    check_min_rank(x, "the input", 2)
    size, wide, ones = node.positive("size"), widened(x), [1] * x.ndim
    widths = [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    total = prim.pool(ops.pad(wide * wide, widths), "sum", [1, size, *ones[2:]], ones, ones)
    return converted(wide / (node["bias"] + node["alpha"] / size * total) ** node["beta"], x.dtype)


@converter("LpNormalization")
def _lp_norm(node: Node, x: Tensor) -> Tensor:
    axis, wide = as_axis(node["axis"], x.ndim), widened(x)
    if node.choice("p", {1: True, 2: False}):
        norm = ops.sum(abs(wide), axis=axis, keepdims=True)
    else:
        norm = ops.sqrt(ops.sum(wide * wide, axis=axis, keepdims=True))
    return converted(ops.where(norm == 0, 0, wide / norm), x.dtype)
