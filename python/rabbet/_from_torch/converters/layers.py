"""Converters for the layers that Rabbet has schedules for, which therefore stay whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from rabbet import ops
from rabbet._from_torch.converters.movement import unwrapped
from rabbet._from_torch.table import Call, as_vector, cast, converts, fixed
from rabbet._frontend.normalisation import batch_norm, per_channel
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_bool
from rabbet._graph.operands import widened
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import UnsupportedError

# Tracing a fused form leaves the width a symbol.
_WIDTH = "the inputs have the layer's width"

_MEAN, _MAX = 1, 2  # modes of an embedding bag


@converts("_softmax")
def _softmax(call: Call, x: Tensor, dim: int, _: bool) -> Tensor:
    return ops.reshape(ops.softmax(cast(as_vector(x), call.dtype), dim), x.shape)


@converts("native_layer_norm")
def _layer_norm(
    call: Call, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> list[Tensor]:
    if eps < 0:
        raise UnsupportedError("Rabbet does not implement layer norm with a negative epsilon")
    x, axes = call.operand(x), range(x.ndim - len(shape), x.ndim)
    weight, bias = (None if t is None else cast(t, x.dtype) for t in (weight, bias))
    y = ops.layer_norm(x, weight, bias, axis=-len(shape), eps=eps)
    if not (call.uses(1) or call.uses(2)):
        return [y]
    mean, variance = (moment(x, axis=axes, keepdims=True) for moment in (ops.mean, ops.var))
    return [y, mean, ops.rsqrt(variance + eps)]


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(call: Call, x: Tensor, *rest: Any) -> Tensor:
    *vectors, _, eps = rest
    x = call.operand(x)
    weight, bias, mean, variance = (
        default if t is None else per_channel(call.sizes, cast(t, x.dtype), x)
        for t, default in zip(vectors, (1, 0, 0, 1), strict=True)
    )
    return batch_norm(x, weight, bias, mean, variance, eps)


@converts("convolution")
def _convolution(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, is_transposed, output_padding, groups = rest
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if is_transposed:
        return ops.conv_transpose(x, weight, bias, output_padding=output_padding, **geometry)
    return ops.conv(x, weight, bias, **geometry)


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: Call, table: Tensor, index: Tensor, starts: Tensor, *rest: Any) -> Tensor:
    _, mode, _, weights, _, padding = rest
    (count, width), places = call.shape, ops.arange(index.shape[0])
    rows = call.operand(ops.take(table, unwrapped(index, table.shape[0]), axis=0))
    rows = rows if weights is None else rows * call.operand(weights)[:, None]
    bags = ops.searchsorted(cast(starts, "int64"), places, side="right") - 1
    bags = ops.where(index == padding, count, bags)  # a spare bag
    sizes = ops.scatter(ops.zeros(count + 1, dtype="int64"), bags, ops.ones_like(bags), kind="sum")
    totals = ops.full((count + 1, width), -math.inf if mode == _MAX else 0, dtype=rows.dtype)
    totals = ops.scatter(totals, bags, rows, kind="max" if mode == _MAX else "sum")
    totals = totals / cast(sizes, rows.dtype)[:, None] if mode == _MEAN else totals
    return ops.where(sizes[:, None] == 0, 0, totals)[:count]


def _attend(
    call: Call, qkv: Sequence[Tensor], mask: Any, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    if dropout:
        raise UnsupportedError("attention has dropout, as in training: call the model's eval()")
    q, k, v = qkv
    # PyTorch relates these sizes only as it runs, so a cache's keys and values have two symbols.
    k = call.sizes.conform(k, (q.shape[0], *k.shape[1:3], q.shape[3]), "keys fit the queries")
    v = call.sizes.conform(v, (*k.shape[:3], v.shape[3]), "there is a value for each key")
    if mask is not None:
        bias = ops.where(mask, cast(0, q.dtype), -math.inf) if is_bool(mask.dtype) else mask
        bias = bias if bias.dtype == q.dtype else cast(bias, widened(q).dtype)
        mask = call.sizes.stretch(bias, (*q.shape[:3], k.shape[2]))
    return prim.attention(
        *(q, k, v, mask),
        scale=1 / math.sqrt(fixed(q.shape[3])) if scale is None else scale,
        causal_offset=0 if causal else None,  # PyTorch's queries are the first positions
        zero_masked_rows=mask is not None,
    )


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _cpu_attention(call: Call, *arguments: Any) -> Tensor:
    *qkv, dropout, causal, mask, scale = arguments
    return _attend(call, qkv, mask, dropout, causal, scale)


@converts("_scaled_dot_product_flash_attention")
def _flash_attention(call: Call, *arguments: Any) -> Tensor:
    *qkv, dropout, causal, _, scale = arguments
    return _attend(call, qkv, None, dropout, causal, scale)


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _biased_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
    mask, _, dropout, causal, *_, scale = arguments
    return _attend(call, (q, k, v), mask, dropout, causal, scale)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return cast(widened(x) @ widened(weight).T + widened(bias), x.dtype)


def _multi_head(
    call: Call,
    qkv: Sequence[Tensor],
    heads: int,
    weights: Sequence[Tensor],
    mask: Tensor | None,
    kind: Any,
) -> tuple[Tensor, Tensor]:
    """The output of `nn.MultiheadAttention`'s fused form, and each head's probabilities."""
    in_weight, in_bias, out_weight, out_bias = weights
    batch, length, width = qkv[0].shape
    parts = [slice(i * width, (i + 1) * width) for i in range(3)]
    projected = [_linear(x, in_weight[p], in_bias[p]) for x, p in zip(qkv, parts, strict=True)]
    q, k, v = (
        ops.permute_dims(ops.reshape(x, (*x.shape[:2], heads, width // heads)), (0, 2, 1, 3))
        for x in projected
    )
    scores = widened(q) @ widened(k).mT / math.sqrt(fixed(width) // heads)
    if mask is not None:
        # The fused form hides a key wherever the mask is not zero. Kind 1 is [batch, keys].
        mask = ops.logical_not(mask[:, None, None, :] if kind == 1 else mask)
        scores = ops.where(mask, scores, -math.inf)
    mixed = ops.permute_dims(_attend(call, (q, k, v), mask, 0, False, None), (0, 2, 1, 3))
    output = _linear(ops.reshape(mixed, (batch, length, width)), out_weight, out_bias)
    return output, ops.softmax(scores)


@converts("_native_multi_head_attention")
def _multi_head_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    width, heads, *weights, mask, needs_probabilities, averaged, kind = rest
    qkv = [call.sizes.conform(x, (*q.shape[:2], width), _WIDTH) for x in (q, k, v)]
    output, probabilities = _multi_head(call, qkv, heads, weights, mask, kind)
    if not needs_probabilities:
        return [output]
    return [output, ops.mean(probabilities, axis=1) if averaged else probabilities]


@converts("_transformer_encoder_layer_fwd")
def _encoder_layer(call: Call, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    x = call.sizes.conform(x, (*x.shape[:2], width), _WIDTH)
    attention_weights, (uses_gelu, norm_first, eps) = rest[:4], rest[4:7]
    norms, (up, up_bias, down, down_bias), (mask, kind) = rest[7:11], rest[11:15], rest[15:]

    def attend(x: Tensor) -> Tensor:
        return _multi_head(call, (x, x, x), heads, attention_weights, mask, kind)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = _linear(x, up, up_bias)
        return _linear(ops.gelu(hidden) if uses_gelu else ops.relu(hidden), down, down_bias)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(ops.layer_norm(x, weight, bias, eps=eps))
        else:
            x = ops.layer_norm(x + block(x), weight, bias, eps=eps)
    return x
