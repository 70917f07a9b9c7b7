"""ONNX Runtime's quantised operators, as the float ones between `dequantize` and `quantize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.converters.contrib_attention import projected_attention
from rabbet._from_onnx.converters.contrib_layers import embed_layer_norm
from rabbet._from_onnx.converters.linear import multiply
from rabbet._from_onnx.converters.pooling import average_pool, max_pool
from rabbet._from_onnx.converters.quantisation import (
    centred,
    dequantized,
    dynamic_quantize,
    per_index,
    qlinear_conv,
    requantized,
)
from rabbet._from_onnx.converters.recurrent import recurrent
from rabbet._from_onnx.converters.shapes import flattened, joined
from rabbet._from_onnx.node import Node, check_min_rank, check_rank, scalar
from rabbet._from_onnx.table import contrib
from rabbet._from_onnx.values import Value
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.graph import constant_view
from rabbet._graph.operands import constant_of, converted, gathered, reshaped, sliced, widened
from rabbet._graph.shapes import as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ModelError, UnsupportedError
from rabbet_runtime.extent import Extent, ceildiv

_X, _Y = "X:A x_scale x_zero_point:A?", "y_scale y_zero_point:A?"
_WINDOW: dict[str, Any] = {"auto_pad": "NOTSET", "pads": list[int], "strides": list[int]}
_POOL = _WINDOW | {"kernel_shape": list[int], "ceil_mode": 0}
_ACCURACY_OF_BYTES = 4


def _padded(inputs: Sequence[Tensor], count: int) -> list[Any]:
    """With None for the optional inputs that are left off the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def _real(node: Node, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int = -1) -> Tensor:
    zero = ops.zeros([], dtype=x.dtype) if zero is None else zero
    scale, zero = ops.broadcast_arrays(*(per_index(node, p, x, axis) for p in (scale, zero)))
    return prim.dequantize(x, scale, zero)


def _like(x: Tensor, y: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """`y` quantised to the dtype of `x`."""
    zero = ops.zeros([], dtype=x.dtype) if zero is None else scalar(zero)
    return prim.quantize(y, converted(scalar(scale), "float32"), zero)


def _in_its_layout(node: Node, x: Tensor, apply: Callable[[Tensor], Any]) -> Tensor:
    """Apply a function of images with their channels first."""
    check_min_rank(x, "the input", 3)
    if not node.get("channels_last", node.operator.startswith("Nhwc")):
        return ops.asarray(apply(x))
    return ops.moveaxis(apply(ops.moveaxis(x, -1, 1)), 1, -1)


def _softmax(node: Node, x: Tensor) -> Tensor:
    axis = as_axis(node["axis"], x.ndim)
    if node["opset"] >= 13:
        return prim.softmax(x, axis)
    return reshaped(prim.softmax(flattened(x, axis), 1), x.shape)


def _global_mean(x: Tensor) -> Tensor:
    return ops.mean(x, axis=range(2, x.ndim), keepdims=True)


_UNARY: dict[str, Callable[[Node, Tensor], Tensor]] = {
    "QLinearSigmoid": lambda _, x: ops.sigmoid(x),
    "QLinearLeakyRelu": lambda node, x: ops.where(x < 0, x * node["alpha"], x),
    "QLinearSoftmax": _softmax,
    "QLinearReduceMean": lambda node, x: ops.mean(
        x, axis=node.get("axes") or None, keepdims=bool(node["keepdims"])
    ),
    "QLinearGlobalAveragePool": lambda node, x: _in_its_layout(node, x, _global_mean),
    "QLinearAveragePool": lambda node, x: _in_its_layout(node, x, lambda x: average_pool(node, x)),
}


@contrib("QLinearSigmoid", f"{_X} {_Y}")
@contrib("QLinearLeakyRelu", f"{_X} {_Y}", alpha=0.01)
@contrib("QLinearSoftmax", f"{_X} {_Y}", axis=-1, opset=int)
@contrib("QLinearReduceMean", f"{_X} {_Y}", axes=list[int], keepdims=int)
@contrib("QLinearGlobalAveragePool", f"{_X} {_Y}", channels_last=0)
@contrib("QLinearAveragePool", f"{_X} {_Y}", channels_last=0, count_include_pad=0, **_POOL)
def _unary(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    y = _UNARY[node.operator](node, _real(node, x, scalar(x_scale), x_zero))
    return _like(x, y, y_scale, y_zero)


@contrib("QLinearAdd", f"A:A a_scale a_zero_point:A? B:A b_scale b_zero_point:A? {_Y}")
@contrib("QLinearMul", f"A:A a_scale a_zero_point:A? B:A b_scale b_zero_point:A? {_Y}")
def _binary(node: Node, *inputs: Any) -> Tensor:
    terms = [_real(node, x, scalar(scale), zero) for x, scale, zero in (inputs[:3], inputs[3:6])]
    shape = node.sizes.common_shape(*(term.shape for term in terms))
    a, b = (node.sizes.stretch(term, shape) for term in terms)
    y = a + b if node.operator == "QLinearAdd" else a * b
    return _like(inputs[0], y, *inputs[6:])


@contrib("QLinearWhere", f"condition:bool {_X} Y:A other_scale other_zero_point:A? {_Y}")
def _where(node: Node, condition: Tensor, *inputs: Any) -> Tensor:
    sides = [_real(node, x, scalar(scale), zero) for x, scale, zero in (inputs[:3], inputs[3:6])]
    shape = node.sizes.common_shape(condition.shape, *(side.shape for side in sides))
    y = prim.select(*(node.sizes.stretch(x, shape) for x in (condition, *sides)))
    return _like(inputs[0], y, *inputs[6:])


@contrib(
    "DynamicQuantizeLSTM",
    "X W:A R:A B? sequence_lens:int32? initial_h? initial_c? P? "
    "W_scale W_zero_point:A R_scale R_zero_point:A",
    3,
    limit="the activations stay floats",
    direction="forward",
    hidden_size=int,
    input_forget=0,
    clip=float | None,
    activations=list[str],
    activation_alpha=list[float],
    activation_beta=list[float],
)
def _lstm(node: Node, x: Tensor, w: Tensor, r: Tensor, *rest: Any) -> list[Tensor]:
    """Its weights are transposed, with a scale for each direction or each of its columns."""

    def real(weight: Tensor, *parameters: Tensor) -> Tensor:
        check_rank(weight, "a weight", 3)
        scale, zero = (p[:, None] if p.ndim == 2 else p for p in parameters)
        return _real(node, weight, scale, zero, 0).mT

    return recurrent(node, x, real(w, *rest[5:7]), real(r, *rest[7:]), *rest[:5])


@contrib("QLinearConcat", "y_scale y_zero_point:A inputs:X*", axis=int)
def _concat(node: Node, y_scale: Tensor, y_zero: Tensor, *inputs: Tensor) -> Tensor:
    if len(inputs) % 3:
        raise ModelError("each of its tensors needs a scale and a zero point")
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    parts = [_like(y_zero, _real(node, *triple), y_scale, y_zero) for triple in triples]
    return joined(node, parts, node["axis"])


@contrib("NhwcMaxPool", "x:A", dilations=list[int], **_POOL)
def _max_pool(node: Node, x: Tensor) -> Tensor:
    return _in_its_layout(node, x, lambda image: max_pool(node, image)[0])


@contrib(
    "QLinearConv",
    "x:A x_scale x_zero_point:A w:B w_scale w_zero_point:B y_scale y_zero_point:C B:int32?",
    channels_last=0,
    group=1,
    dilations=list[int],
    kernel_shape=list[int],
    **_WINDOW,
)
def _conv(node: Node, x: Tensor, *others: Tensor) -> Tensor:
    return _in_its_layout(node, x, lambda image: qlinear_conv(node, image, *others))


@contrib(
    "QGemm",
    "A:A a_scale a_zero_point:A B:B b_scale b_zero_point:B C:int32? y_scale? y_zero_point:C?",
    transA=0,
    transB=0,
    alpha=1.0,
)
def _gemm(node: Node, *inputs: Any) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = _padded(inputs, 9)
    check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    node.check_together(7, 8)
    left = centred(node, a.mT if node["transA"] else a, scalar(a_zero), 0)
    total = multiply(node, left, centred(node, b.mT if node["transB"] else b, b_zero, 1))
    total = total if c is None else total + node.sizes.stretch(c, total.shape)
    scale = node["alpha"] * scalar(a_scale) * per_index(node, b_scale, total, 1)
    if y_scale is None:
        return ops.multiply(converted(total, "float32"), scale)
    return requantized(node, total, scale, y_scale, y_zero, 1)


@contrib("MatMulIntegerToFloat", "A:A B:B a_scale b_scale a_zero_point:A? b_zero_point:B? bias?")
def _matmul_to_float(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = multiply(node, _real(node, a, a_scale, a_zero, -2), _real(node, b, b_scale, b_zero))
    return _biased(node, y, bias, a_scale)


@contrib("DynamicQuantizeMatMul", "A B:B b_scale b_zero_point:B? bias?")
def _dynamic_matmul(node: Node, a: Tensor, b: Tensor, b_scale: Tensor, *others: Tensor) -> Tensor:
    steps, a_scale, a_zero = dynamic_quantize(node, a)
    return _matmul_to_float(node, steps, b, a_scale, b_scale, a_zero, *others)


def _biased(node: Node, y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    y = y if bias is None else y + node.sizes.stretch(widened(bias), y.shape)
    return converted(y, like.dtype)


@contrib(
    "QAttention",
    "input:A weight:B bias input_scale weight_scale mask_index:int32? input_zero_point:A? "
    "weight_zero_point:B? past?",
    2,
    limit="as Attention",
    num_heads=int,
    scale=0.0,
    unidirectional=0,
    mask_filter_value=-10000.0,
    do_rotary=0,
    past_present_share_buffer=0,
)
def _attention(node: Node, x: Tensor, weight: Tensor, bias: Tensor, *inputs: Any) -> list[Tensor]:
    x_scale, scale, mask, x_zero, zero, past = _padded(inputs, 6)
    factors = _real(node, x, scalar(x_scale), x_zero), _real(node, weight, scale, zero)
    past = None if past is None else widened(past)
    results = projected_attention(node, *factors, bias, mask, past)
    return [converted(result, bias.dtype) for result in results]


@contrib(
    "QEmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? words:A positions:A segments:A? gamma:A beta:A mask:int32? "
    "words_scale positions_scale segments_scale? gamma_scale beta_scale "
    "words_zero:A positions_zero:A segments_zero:A? gamma_zero:A beta_zero:A",
    2,
    epsilon=1e-12,
)
def _embed_layer_norm(node: Node, ids: Tensor, segment_ids: Tensor, *inputs: Any) -> list[Tensor]:
    node.check_together(1, 4, 10, 15)
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    tables: list[Any] = [None if x is None else _real(node, x, s, z) for x, s, z in triples]
    return embed_layer_norm(node, ids, segment_ids, *[*tables, inputs[5]])[:2]


@contrib(
    "MatMulNBits",
    "A B:uint8 scales zero_points:X? g_idx:int32? bias?",
    limit="2, 4 or 8 bits; not prepacked",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=0,
)
def _matmul_n_bits(
    node: Node,
    a: Tensor,
    packed: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    node.support_only(weight_prepacked=0)
    depth, columns, block = (node.positive(name) for name in ("K", "N", "block_size"))
    shape, bits = [columns, ceildiv(depth, block)], _bits(node)
    rows = node.sizes.reshape(packed, [columns, shape[1] * ceildiv(block * bits, 8)])
    values, scale = _unpacked(node, rows, depth), node.sizes.reshape(scale, shape)
    if zero is None:
        zero = _middle(node, values, shape)
    elif zero.dtype == np.uint8:
        zero = node.sizes.reshape(zero, [columns, ceildiv(shape[1] * bits, 8)])
        zero = _unpacked(node, zero, shape[1])
    elif zero.dtype != scale.dtype:
        raise DTypeError("the zero points must be uint8, or have the type of the scales")
    zero = node.sizes.reshape(zero, shape)
    if groups is None and not is_float(zero.dtype):
        weight = prim.dequantize(values, scale, zero, block)
    else:
        groups = prim.iota(depth, "int32") // block if groups is None else groups
        groups = node.sizes.conform(groups, [depth], "g_idx has an entry for each row")
        scale, zero = (gathered(converted(x, "float32"), groups, 1) for x in (scale, zero))
        weight = (converted(values, "float32") - zero) * scale
    weight = converted(weight, a.dtype).mT
    may_round = node["accuracy_level"] == _ACCURACY_OF_BYTES
    factors = (a, weight) if bias is None else (widened(a), widened(weight))
    return _biased(node, multiply(node, *factors, may_round), bias, a)


@contrib(
    "GatherBlockQuantized",
    "data:X indices:Y scales zero_points:X?",
    limit="an index out of range is an error",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def _gather_blocks(
    node: Node, data: Tensor, indices: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    check_min_rank(data, "the data", 1)
    check_rank(scale, "the scales", data.ndim)
    element, axis = node.element(0), as_axis(node["quantize_axis"], data.ndim)
    block = None if node["block_size"] == 0 else node.positive("block_size")
    if element == TensorProto.UINT8:
        is_last, per_byte = axis == data.ndim - 1, 8 // _bits(node)
        data = _unpacked(node, data, data.shape[-1] * per_byte if is_last else scale.shape[-1])
        zero = (
            _middle(node, data, scale.shape)
            if zero is None
            else _unpacked(node, zero, scale.shape[-1])
        )
        element = element_types.element_of(data.dtype)
    blocks = replace(data.shape, axis, ceildiv(data.shape[axis], block) if block else 1)
    counts = [1 if n == 1 else count for n, count in zip(scale.shape, blocks, strict=True)]
    what = "there is a scale and a zero point for each block"
    zero = None if zero is None else node.sizes.conform(zero, counts, what)
    table = dequantized(data, node.sizes.conform(scale, counts, what), zero, block, element)
    return converted(gathered(table, indices, node["gather_axis"]), scale.dtype)


def _bits(node: Node) -> int:
    if (bits := int(node["bits"])) not in (2, 4, 8):
        raise UnsupportedError(f"bits = {bits} is not supported, only 2, 4 or 8")
    return bits


def _middle(node: Node, values: Tensor, shape: Any) -> Tensor:
    """The zero point of packed integers that have none of their own."""
    return prim.broadcast(node.table(1 << _bits(node) - 1, values.dtype), shape)


def _unpacked(node: Node, packed: Tensor, count: Extent) -> Tensor:
    """The first `count` integers of each row of bytes, whose low bits come first."""
    if (bits := _bits(node)) == 8:
        return sliced(packed, packed.ndim - 1, 0, count)
    shifts, mask = np.arange(0, 8, bits, dtype=np.uint8), (1 << bits) - 1
    shape = [*packed.shape[:-1], packed.shape[-1] * len(shifts)]
    nibbles = element_types.stored_dtype(TensorProto.UINT4)
    node.sizes.require(count, "<=", shape[-1], "the bytes hold all of the integers")
    if (array := constant_of(packed)) is None:
        parts = (ops.expand_dims(packed, -1) >> node.table(shifts, "uint8")) & mask
        return sliced(converted(reshaped(parts, shape), nibbles), packed.ndim - 1, 0, count)
    values = np.empty((*array.shape[:-1], array.shape[-1] * len(shifts)), np.uint8)
    for position, shift in enumerate(shifts):
        values[..., position :: len(shifts)] = array >> shift & mask
    return constant_view(node.graph, values[..., : node.static(count)].view(nibbles))
