"""The norms, activations and products that ONNX Runtime's optimiser fuses."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from rabbet import ops
from rabbet._from_onnx.converters.activations import ACTIVATIONS
from rabbet._from_onnx.converters.convolution import convolve
from rabbet._from_onnx.converters.linear import gemm, multiply
from rabbet._from_onnx.converters.normalisation import normalised, statistics
from rabbet._from_onnx.node import Node, check_min_rank, check_rank
from rabbet._from_onnx.table import contrib
from rabbet._frontend.normalisation import per_channel
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, sliced, widened
from rabbet._graph.shapes import as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError


def _plus(node: Node, x: Tensor, *terms: Tensor | None) -> Tensor:
    """`x` and those of `terms` that are given, summed in float32 at least."""
    given = (node.sizes.stretch(widened(term), x.shape) for term in terms if term is not None)
    return reduce(prim.add, given, widened(x))


@contrib("SimplifiedLayerNormalization", "X scale:V", 2, "", axis=-1, epsilon=1e-5, stash_type=1)
def _simplified_layer_norm(node: Node, x: Tensor, scale: Tensor) -> list[Tensor]:
    axis = as_axis(node["axis"], x.ndim)
    y = normalised(node, x, axis, scale, center=False)
    return [y, statistics(node, x, axis, center=False)[1]] if node.wants(1) else [y]


@contrib("SkipLayerNormalization", "input skip gamma beta? bias?", 4, epsilon=1e-12)
def _skip_layer_norm(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = True,
) -> list[Tensor]:
    check_rank(x, "the input", 2, 3)
    total, axis = _plus(node, x, bias, skip), x.ndim - 1
    y = normalised(node, total, axis, scale, shift, center=center)
    is_wanted = node.wants(1) or node.wants(2)
    moments = statistics(node, total, axis, center=center) if is_wanted else [y, y]
    return [y, *moments, converted(total, x.dtype)]


@contrib("SkipSimplifiedLayerNormalization", "input skip gamma bias?", 4, epsilon=1e-12)
def _skip_rms_norm(
    node: Node, x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None
) -> list[Tensor]:
    return _skip_layer_norm(node, x, skip, scale, None, bias, center=False)


@contrib(
    "EmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? word_embedding position_embedding segment_embedding? "
    "gamma beta mask:int32? position_ids:int32?",
    3,
    epsilon=1e-12,
    mask_index_type=1,  # It says only whether the second output is in use.
)
def embed_layer_norm(
    node: Node,
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> list[Tensor]:
    check_rank(ids, "input_ids", 2)
    node.check_together(1, 4)

    def rows(table: Tensor, indices: Tensor) -> Tensor:
        check_rank(table, "each embedding", 2)
        return prim.gather(table, [indices])

    if position_ids is None:
        position_ids = prim.iota(ids.shape[1], "int32")
    segment = None if segments is None or segment_ids is None else rows(segments, segment_ids)
    total = _plus(node, rows(words, ids), rows(places, position_ids), segment)
    if mask is None:
        lengths = ops.zeros(ids.shape[:1], dtype="int32")
    else:
        mask = node.sizes.conform(mask, ids.shape, "the mask fits input_ids")
        lengths = converted(ops.count_nonzero(mask == 1, axis=1), "int32")
    return [normalised(node, total, 2, scale, shift), lengths, converted(total, words.dtype)]


_GROUPS = {"groups": int, "activation": int, "channels_last": 1, "epsilon": 1e-5}


@contrib("GroupNorm", "X gamma:V beta:V", **_GROUPS)
@contrib("SkipGroupNorm", "X gamma:V beta:V skip bias?", 2, **_GROUPS)
def _group_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor]:
    check_rank(x, "the input", 4)
    groups, axis = node.positive("groups"), 3 if node["channels_last"] else 1
    if skip is not None and skip.ndim == 2:
        skip = ops.moveaxis(along(skip, 0, 4), 1, axis)
    total = _plus(node, x, skip, None if bias is None else along(bias, axis, 4))
    planes = ops.moveaxis(total, axis, 1)
    grouped = node.sizes.reshape(planes, replace(planes.shape, 1, groups, x.shape[axis] // groups))
    y = node.sizes.reshape(prim.normalize(grouped, 2, node["epsilon"], center=True), planes.shape)
    scale, shift = (per_channel(node.sizes, converted(p, y.dtype), y) for p in (scale, shift))
    y = node.choice("activation", {0: ops.positive, 1: ops.silu})(y * scale + shift)
    return [converted(ops.moveaxis(y, 1, axis), x.dtype), converted(total, x.dtype)]


@contrib("Gelu", "X")
@contrib("BiasGelu", "A B")
@contrib("FastGelu", "X bias?")
def _gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    is_fast = node.operator.endswith("FastGelu")
    y = ops.gelu(_plus(node, x, bias), approximate="tanh" if is_fast else "none")
    return converted(y, x.dtype)


@contrib("GemmFastGelu", "X W bias?")
def _gemm_gelu(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return converted(_gelu(node, multiply(node, widened(x), widened(weight)), bias), x.dtype)


@contrib("QuickGelu", "X", alpha=1.702)
def _quick_gelu(node: Node, x: Tensor) -> Tensor:
    wide = widened(x)
    return converted(wide * ops.sigmoid(wide * node["alpha"]), x.dtype)


@contrib("BiasSplitGelu", "X bias")
def _split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    check_rank(x, "the input", 3)
    half = x.shape[2] // 2
    node.sizes.require(2 * half, "==", x.shape[2], "the last axis splits in two")
    value, gate = (sliced(_plus(node, x, bias), 2, start, half) for start in (0, half))
    return converted(value * ops.gelu(gate), x.dtype)


@contrib("BiasAdd", "X bias skip")
def _bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return converted(_plus(node, x, bias, skip), x.dtype)


_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}


@contrib("FusedMatMul", "A B", transBatchA=0, transBatchB=0, **_PRODUCT)
@contrib("TransposeMatMul", "A B", **_PRODUCT)
def _fused_matmul(node: Node, a: Tensor, b: Tensor) -> Tensor:
    def operand(x: Tensor, side: str) -> Tensor:
        if node.get(f"transBatch{side}"):
            check_min_rank(x, "an operand with transBatch", 3)
            x = ops.moveaxis(x, 0, -2)
        return x.mT if node[f"trans{side}"] and x.ndim > 1 else x

    a, b = operand(a, "A"), operand(b, "B")
    if node["alpha"] == 1:
        return multiply(node, a, b)
    return converted(multiply(node, widened(a), widened(b)) * node["alpha"], a.dtype)


def _activated(node: Node, x: Tensor, parameters: Sequence[float | None]) -> Tensor:
    name = node["activation"]
    if not name:
        return x
    if name.lower() not in ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    function, defaults = ACTIVATIONS[name.lower()]
    given = {position: value for position, value in enumerate(parameters) if value is not None}
    return function(x, *map(given.get, range(2), defaults))


@contrib(
    "FusedGemm",
    "A B C?",
    beta=1.0,
    activation="",
    activation_alpha=float | None,
    activation_beta=float | None,
    activation_gamma=float | None,
    **_PRODUCT,
)
def _fused_gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    second = "activation_gamma" if node["activation"] == "Selu" else "activation_beta"
    y = gemm(node, widened(a), widened(b), None if c is None else widened(c))
    return converted(_activated(node, y, [node.get("activation_alpha"), node.get(second)]), a.dtype)


_WINDOW = {
    "auto_pad": "NOTSET",
    "group": 1,
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads"), list[int]),
}


@contrib("FusedConv", "X W B? Z?", activation="", activation_params=list[float], **_WINDOW)
def _fused_conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None, z: Tensor | None = None
) -> Tensor:
    y = convolve(node, widened(x), widened(weight), None if bias is None else widened(bias))
    y = _plus(node, y, z)
    return converted(_activated(node, y, node.get("activation_params", ())), x.dtype)


@contrib("NhwcConv", "X W B?", **_WINDOW)
def _channels_last_conv(
    node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    x, weight = ops.moveaxis(x, -1, 1), ops.moveaxis(weight, -1, 1)
    return ops.moveaxis(convolve(node, x, weight, bias), 1, -1)
