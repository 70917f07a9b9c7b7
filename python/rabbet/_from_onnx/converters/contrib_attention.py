"""ONNX Runtime's attention operators, and the rotary embeddings.

Queries, keys and values are [batch, heads, length, depth] here, as the dialect has them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from rabbet import ops
from rabbet._from_onnx.converters.linear import multiply
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.node import Node, check_length, check_rank, scalar
from rabbet._from_onnx.table import contrib, converter
from rabbet._from_onnx.values import Value
from rabbet._frontend.size_arithmetic import maximum
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, positions, reshaped, sliced, widened
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError
from rabbet_runtime.extent import Extent

_HEADS = {"num_heads": int, "scale": 0.0}
_MASKING = {"unidirectional": 0, "mask_filter_value": -10000.0}


@contrib(
    "Attention",
    "input weights bias? mask_index:int32? past? attention_bias?",
    2,
    limit="no do_rotary, and no buffer shared by past and present",
    qkv_hidden_sizes=list[int],
    do_rotary=0,
    rotary_embedding_dim=0,
    past_present_share_buffer=0,
    **_HEADS | _MASKING,
)
def projected_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
) -> list[Tensor]:
    node.support_only(do_rotary=0, past_present_share_buffer=0)
    check_rank(x, "the input", 3)
    check_rank(weights, "the weights", 2)
    projected = multiply(node, widened(x), widened(weights))
    if bias is not None:
        projected += node.sizes.stretch(widened(bias), projected.shape)
    widths = node.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    parts = _split(node, converted(projected, x.dtype), check_length(widths, "qkv_hidden_sizes", 3))
    qkv = [_as_heads(node, part, node.positive("num_heads")) for part in parts]
    pasts: Sequence[Tensor] = ()
    if past is not None:
        check_rank(past, "past", 5)
        pasts = ops.unstack(node.sizes.conform(past, [2, *past.shape[1:]], "past is a pair"))
    y, *present = _masked_attention(node, qkv, pasts, mask, score_bias)
    return [y, ops.stack(present)] if node.wants(1) else [y]


@contrib(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask:int32? attention_bias? past_key? past_value?",
    3,
    limit="no buffer shared by past and present, and no scores as an output",
    **_HEADS | _MASKING,
)
def _multi_head_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    *pasts: Tensor | None,
) -> list[Tensor]:
    node.check_together(6, 7)
    heads = node.positive("num_heads")
    qkv: list[Tensor] = []
    for x in (x for x in (query, key, value) if x is not None):
        if x.ndim == 5:  # Two or three are packed: [batch, length, heads, which, depth].
            node.fix(x.shape[3])
            qkv += ops.unstack(ops.moveaxis(x, 1, 2), axis=3)
        else:
            qkv.append(x if x.ndim == 4 else _as_heads(node, x, heads))
    if len(qkv) != 3:
        raise ShapeError("it needs a query, a key and a value, separate or packed")
    qkv = [node.sizes.conform(x, replace(x.shape, 1, heads), "there are num_heads") for x in qkv]
    if bias is not None:
        check_rank(bias, "the bias", 1)
        # A key and a value that come as heads are from a cache, and have had their bias.
        count = 1 if key is not None and key.ndim == 4 else 3
        for i, part in enumerate(_split(node, bias, [heads * x.shape[3] for x in qkv])[:count]):
            qkv[i] += reshaped(part, [heads, 1, qkv[i].shape[3]])
    return _masked_attention(node, qkv, [x for x in pasts if x is not None], mask, score_bias)


def _masked_attention(
    node: Node,
    qkv: Sequence[Tensor],
    pasts: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor]:
    """The result, and the present key and value."""
    q, k, v = qkv
    rows, fresh = q.shape[2], k.shape[2]
    if pasts:
        k, v = (joined(node, pair, 2) for pair in zip(pasts, (k, v), strict=True))
    offset = k.shape[2] - fresh if node["unidirectional"] else None
    # With the lowest float as the penalty, a padded query weighs later keys like the others.
    is_tied = mask is not None and node["mask_filter_value"] == np.finfo(np.float32).min
    visible = None
    if offset is not None and (is_tied or fresh != rows):
        row, column = positions(rows, 2, 4), positions(k.shape[2], 3, 4)
        visible = (column <= row + offset) | (row == rows - 1)  # The last query sees every key.
        offset = None
    if mask is not None:
        unmasked = _unmasked(node, mask, q.shape[0], rows, k.shape[2])
        if is_tied and visible is not None:
            unmasked, visible = prim.and_(*node.sizes.broadcast(unmasked, visible)), None
        lowest = float(np.nextafter(*np.array([-np.inf, 0], q.dtype)))
        penalty = ops.where(
            unmasked, 0, node.table(max(node["mask_filter_value"], lowest), q.dtype)
        )
        bias = penalty if bias is None else prim.add(*node.sizes.broadcast(bias, penalty))
    return [_attend(node, q, k, v, bias, visible, offset), k, v]


def _unmasked(node: Node, mask: Tensor, batch: Extent, rows: Extent, keys: Extent) -> Tensor:
    """Any form of mask, as bools that broadcast to the scores."""
    check_rank(mask, "the mask", 1, 4)
    if mask.ndim == 4:  # It covers the longest sequence that the model allows.
        for extent in mask.shape[2:]:
            node.sizes.require(keys, "<=", extent, "the mask covers the keys")
        return sliced(sliced(mask, 2, keys - rows, rows), 3, 0, keys) > 0
    if mask.ndim > 1:
        return ops.expand_dims(mask if mask.ndim == 3 else ops.expand_dims(mask, 1), 1) > 0
    # Each sample's end; then either its start, or offsets that say the same as the ends.
    (length,), sample, column = mask.shape, positions(batch, 0, 4), positions(keys, 3, 4, "int32")
    misfit = (length - batch) * (length - 2 * batch) * (length - 3 * batch - 2)
    what = "a mask of rank 1 has batch, 2 * batch or 3 * batch + 2 entries"
    node.sizes.require(misfit, "==", 0, what)
    if length == batch:
        return column < along(mask, 0, 4)
    has_starts = node.graph.extent(length) == 2 * batch
    starts = prim.gather(mask, [ops.where(has_starts, sample + batch, 0)])
    return (column < prim.gather(mask, [sample])) & (column >= ops.where(has_starts, starts, 0))


@contrib(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k:int32 total_sequence_length:int32 "
    "cos_cache? sin_cache? position_ids:int64? attention_bias? head_sink?",
    3,
    limit="no quantised or sliding cache, query_seqlens, norm weights, or scores as an output",
    kv_num_heads=int,
    causal=1,
    local_window_size=-1,
    softcap=0.0,
    smooth_softmax=0,
    do_rotary=0,
    rotary_interleaved=0,
    sliding_window_cache=0,
    qk_output=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
    qk_norm_epsilon=1e-6,  # It is for the norm weights.
    **_HEADS,
)
def _group_query_attention(
    node: Node,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lasts: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
) -> list[Tensor]:
    """Each sample has its own length, `lasts + 1`, in a cache that may have room for more."""
    node.support_only(sliding_window_cache=0, qk_output=0, k_quant_type="NONE", v_quant_type="NONE")
    node.check_together(1, 2)
    node.check_together(3, 4)
    check_rank(query, "the query", 3)
    counts = [node.positive("num_heads"), *[node.positive("kv_num_heads")] * 2]
    if key is None or value is None:
        depth = query.shape[2] // sum(counts)
        query, key, value = _split(node, query, [count * depth for count in counts])
    q, k, v = map(_as_heads, [node] * 3, (query, key, value), counts)
    batch, _, rows, _ = q.shape
    total = node.evaluator.bind(converted(scalar(total_length), "int64"), "total_length")
    k, v = (node.sizes.conform(x, [batch, counts[1], rows, x.shape[3]], "it fits") for x in (k, v))
    node.sizes.require(rows, "<=", total, "total_sequence_length counts the query")

    lasts = converted(node.sizes.reshape(lasts, [batch, 1, 1, 1]), "int64")
    # The look-up changes no value, and reports one that is out of range.
    lasts = _rows_at(prim.iota(total, "int64"), lasts)
    cached = ops.maximum(lasts + 1 - rows, 0)  # A first prompt may be padded on the right.
    row = cached + positions(rows, 2, 4)
    if node["do_rotary"]:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        ids = reshaped(row, [batch, rows])
        if position_ids is not None:  # A first prompt counts on from the first of them.
            given = node.sizes.stretch(position_ids, ids.shape)
            ids = ops.where(node.graph.extent(total) == rows, given[:1, :1] + ids, given)
        q, k = (_rotated(node, x, ids, cos, sin, node["rotary_interleaved"]) for x in (q, k))
    present = [_appended(node, *pair, cached, total) for pair in ((past_key, k), (past_value, v))]

    column = positions(total, 3, 4)
    visible = column <= (ops.minimum(row, lasts) if node["causal"] else lasts)
    if node["local_window_size"] >= 0:
        visible &= column > row - node.positive("local_window_size")
    if sink is not None:
        sink = along(node.sizes.conform(sink, counts[:1], "each head has a sink"), 1, 4)
    elif node["smooth_softmax"] == 1:
        sink = ops.zeros([], dtype=q.dtype)
    k, v = (sliced(x, 2, 0, total) for x in present)
    offset = total - rows if node["causal"] else None  # No sample sees more, so tiles are skipped.
    return [_attend(node, q, k, v, bias, visible, offset, sink), *present]


def _appended(node: Node, past: Tensor | None, x: Tensor, cached: Tensor, total: Extent) -> Tensor:
    """The present cache: each sample's `cached` rows of `past`, then those of `x`, then zeros.

    In a session, the rest of `past` stays in place of the zeros, as it does in ONNX Runtime when
    the past and the present share a buffer.
    """
    batch, heads, rows, _ = x.shape
    if past is None:
        past = sliced(x, 2, 0, 0)
    check_rank(past, "each past", 4)
    past = node.sizes.conform(past, replace(x.shape, 2, past.shape[2]), "the past fits the key")
    node.sizes.require(total - rows, "<=", past.shape[2], "the past holds the earlier tokens")
    capacity = maximum(total, past.shape[2])
    past = ops.pad(past, [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)])
    if node.keeps_state:
        row = reshaped(cached, [batch, 1, 1]) + positions(rows, 2, 3)
        return prim.scatter(past, x, [node.sizes.stretch(row, x.shape[:3])], 2)
    since = positions(capacity, 2, 4) - cached
    index = node.sizes.stretch(ops.clip(since, 0, rows - 1), [batch, heads, capacity, 1])
    fresh = prim.gather(x, [reshaped(index, [batch, heads, capacity])], 2)
    return ops.where(since < 0, past, ops.where(since < rows, fresh, 0))


def _attend(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    visible: Tensor | None,
    causal_offset: Extent | None,
    sink: Tensor | None = None,
) -> Tensor:
    """The result as [batch, length, hidden]. A soft cap or a sink needs the scores spelled out."""
    batch, heads, rows, depth = q.shape
    k = node.sizes.conform(k, [batch, *k.shape[1:3], depth], "the key fits the query")
    v = node.sizes.conform(v, replace(k.shape, 3, v.shape[3]), "the value fits the key")
    if depth == 0:
        raise ShapeError("its heads have a size of 0")
    shape = [batch, heads, rows, k.shape[2]]
    scale, cap = node["scale"] or node.static(depth) ** -0.5, node.get("softcap")
    bias, visible = (x if x is None else node.sizes.stretch(x, shape) for x in (bias, visible))
    if sink is None and not cap:
        y = prim.attention(
            q, k, v, bias, visible, scale=scale, causal_offset=causal_offset, zero_masked_rows=True
        )
    else:
        assert visible is not None
        group = heads // k.shape[1]
        node.sizes.require(group * k.shape[1], "==", heads, "kv_num_heads divides num_heads")
        k, v = (ops.repeat(widened(x), group, axis=1) for x in (k, v))
        scores = prim.matmul(widened(q), k.mT) * scale
        scores = ops.tanh(scores / cap) * cap if cap else scores
        scores = ops.where(visible, scores if bias is None else scores + widened(bias), -math.inf)
        if sink is not None:
            scores = prim.concat([scores, node.sizes.stretch(widened(sink), [*shape[:3], 1])], 3)
        y = converted(prim.matmul(sliced(ops.softmax(scores), 3, 0, shape[3]), v), q.dtype)
    return _as_hidden(y)


@contrib(
    "RotaryEmbedding",
    "input position_ids:int64 cos_cache sin_cache",
    limit="no scale",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    is_packed_batching=0,  # It only lets a sequence be longer than the caches.
    scale=1.0,
)
def _rotary_embedding(node: Node, x: Tensor, ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    node.support_only(scale=1.0)
    if ids.ndim < 2:  # The position of the first token.
        check_rank(x, "the input", 3, 4)
        ids = node.sizes.reshape(ids, [1, 1]) + prim.iota(x.shape[-2], "int64")
    return _embedded(node, x, ids, cos, sin)


@converter("RotaryEmbedding")
def _standard_rotary_embedding(
    node: Node, x: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None = None
) -> Sequence[Value]:
    return node.expand() if ids is None else [_embedded(node, x, ids, cos, sin)]


def _embedded(node: Node, x: Tensor, ids: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    check_rank(x, "the input", 3, 4)
    check_rank(cos, "cos_cache", 2)
    width = node["rotary_embedding_dim"]
    heads = x
    if x.ndim == 3:
        is_stated = width or node.get("num_heads")
        count = node.positive("num_heads", 0) if is_stated else x.shape[2] // (2 * cos.shape[1])
        heads = _as_heads(node, x, count)
    what = "the caches have a column for each pair that is rotated"
    node.sizes.require(2 * cos.shape[1], "==", width or heads.shape[3], what)
    y = _rotated(node, heads, ids, cos, sin, node["interleaved"])
    return y if x.ndim == 4 else node.sizes.conform(_as_hidden(y), x.shape, "heads are whole")


def _rotated(
    node: Node, x: Tensor, ids: Tensor, cos: Tensor, sin: Tensor, is_interleaved: bool
) -> Tensor:
    """`x` with its leading pairs turned by the angles at `ids`, which is [batch, length]."""
    check_rank(cos, "cos_cache", 2)
    check_rank(ids, "position_ids", 2)
    sin = node.sizes.conform(sin, cos.shape, "the two caches have one shape")
    half, depth = cos.shape[1], x.shape[3]
    node.sizes.require(2 * half, "<=", depth, "the caches are no wider than half a head")
    axis, pair = (4, [half, 2]) if is_interleaved else (3, [2, half])
    pairs = reshaped(widened(sliced(x, 3, 0, 2 * half)), [*x.shape[:3], *pair])
    cos, sin = (
        node.sizes.stretch(
            ops.expand_dims(ops.expand_dims(widened(_rows_at(table, ids)), 1), axis),
            pairs.shape,
        )
        for table in (cos, sin)
    )
    sign = along(node.table([-1, 1], pairs.dtype), axis, 5)
    turned = pairs * cos + prim.reverse(pairs, [axis]) * (sin * sign)
    y = converted(reshaped(turned, [*x.shape[:3], 2 * half]), x.dtype)
    return joined(node, [y, sliced(x, 3, 2 * half, depth - 2 * half)], 3)


def _rows_at(table: Tensor, ids: Tensor) -> Tensor:
    """A negative position does not count from the end: it is reported, as one just past it."""
    return prim.gather(table, [ops.where(ids < 0, table.shape[0], ids)])


def _split(node: Node, x: Tensor, widths: Sequence[Extent]) -> list[Tensor]:
    """The query's, the key's and the value's parts of the last axis."""
    node.sizes.require(sum(widths), "==", x.shape[-1], "it holds a query, a key and a value")
    starts = itertools.accumulate(widths, initial=0)
    return [sliced(x, x.ndim - 1, start, n) for start, n in zip(starts, widths, strict=False)]


def _as_heads(node: Node, x: Tensor, heads: Extent) -> Tensor:
    check_rank(x, "each of the query, key and value", 3)
    node.sizes.require(1, "<=", heads, "there is a head")
    return ops.moveaxis(node.sizes.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 2, 1)


def _as_hidden(x: Tensor) -> Tensor:
    batch, heads, rows, depth = x.shape
    return reshaped(ops.moveaxis(x, 1, 2), [batch, rows, heads * depth])
