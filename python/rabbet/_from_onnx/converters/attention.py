"""Attention, as the dialect's own op wherever that can say it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from rabbet import ops
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.node import Node, check_rank
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import Value
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, converted, positions, reshaped
from rabbet._graph.shapes import replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, ShapeError
from rabbet_runtime.extent import Extent


@converter("Attention")
def _attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Sequence[Value]:
    """A soft cap, or the scores as an output, needs the scores spelled out."""
    if node["softcap"] or node.wants(3):
        return node.expand()
    if (past_key is None) != (past_value is None):
        raise ModelError("past_key and past_value must be given together")
    check_rank(query, "the query", 3, 4)
    q = _split_heads(node, query, "q_num_heads")
    k, v = (_split_heads(node, x, "kv_num_heads") for x in (key, value))
    offset: Extent | Tensor = 0
    if past_key is not None and past_value is not None:
        k, v = joined(node, [past_key, k], 2), joined(node, [past_value, v], 2)
        offset = past_key.shape[2]
    (batch, heads, rows, depth), present = q.shape, [k, v]
    if depth == 0 and "scale" not in node.attributes:
        raise ModelError("heads of size 0 have no default scale")
    if k.shape[1] != heads:
        node.fix(heads, k.shape[1])
    k = node.sizes.conform(k, [batch, *k.shape[1:3], depth], "the key fits the query")
    v = node.sizes.conform(v, replace(k.shape, 3, v.shape[3]), "the value fits the key")
    if lengths is not None:
        lengths = along(node.sizes.conform(lengths, [batch], "one length for each sample"), 0, 4)
        offset = lengths - rows

    masks = _masks(node, [batch, heads, rows, k.shape[2]], mask, lengths, offset)
    wide = "float64" if any(x.dtype == "float64" for x in (q, k, v, *masks)) else "float32"
    dtype = q.dtype if q.dtype == k.dtype == v.dtype and wide == "float32" else wide
    y = prim.attention(
        *(converted(x, dtype) for x in (q, k, v)),
        *(x if x.dtype in (dtype, "bool") else converted(x, wide) for x in masks),
        scale=node["scale"] if "scale" in node.attributes else node.static(depth) ** -0.5,
        causal_offset=offset if node["is_causal"] and not isinstance(offset, Tensor) else None,
        zero_masked_rows=bool(masks),
    )
    y = converted(y, q.dtype)
    if query.ndim == 3:
        y = reshaped(ops.moveaxis(y, 1, 2), [batch, rows, heads * v.shape[3]])
    return [y, *present]


def _split_heads(node: Node, x: Tensor, attribute: str) -> Tensor:
    """`x` as [batch, heads, sequence, depth]."""
    check_rank(x, "each of the query, key and value", 3, 4)
    if x.ndim == 4:
        return x
    if attribute not in node.attributes:
        raise ShapeError(f"inputs of rank 3 need the attribute {attribute!r}")
    heads = node.positive(attribute)
    return ops.moveaxis(node.sizes.reshape(x, [*x.shape[:2], heads, x.shape[2] // heads]), 2, 1)


def _masks(
    node: Node,
    shape: Sequence[Extent],
    mask: Tensor | None,
    lengths: Tensor | None,
    offset: Extent | Tensor,
) -> list[Tensor]:
    """A bias and a bool mask, if needed: all masking but a causal one at a known offset."""
    column = positions(shape[3], 3, 4)
    ahead = column - (positions(shape[2], 2, 4) + offset)
    visible = []
    if lengths is not None:
        visible += [column < lengths, *([ahead <= 0] if node["is_causal"] else [])]
    if node.get("left_window_size", -1) >= 0:
        visible.append(ahead >= -node["left_window_size"])
    if node.get("right_window_size", -1) >= 0:
        visible.append(ahead <= node["right_window_size"])

    masks: list[Tensor] = []
    if mask is not None:
        (visible if mask.dtype.kind == "b" else masks).append(_full_width(node, mask, shape))
    if visible:
        masks.append(reduce(ops.logical_and, visible))
    return [node.sizes.stretch(x, shape) for x in masks]


def _full_width(node: Node, mask: Tensor, shape: Sequence[Extent]) -> Tensor:
    """A mask that broadcasts to `shape`. Keys past the end of a short one are hidden."""
    check_rank(mask, "the mask", 0, 4)
    missing = shape[3] - mask.shape[-1] if mask.ndim else 0
    if mask.shape[-1:] == (1,):  # Before opset 24 one column stands for all, and is not short.
        is_short = node.version >= 24
        missing = node.sizes.at_least_zero(missing, "there are keys") if is_short else 0
    else:
        is_short = isinstance(missing, int) and missing > 0
    if is_short:
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, missing)]
        mask = ops.pad(mask, widths, constant_values=False if mask.dtype.kind == "b" else -math.inf)
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    return node.sizes.stretch(mask, [1 if have == 1 else want for have, want in pairs][::-1])
