"""Drawing a class, such as a language model's next token, from its logits."""

from __future__ import annotations

import math

import numpy as np

from rabbet._graph import primitives as prim
from rabbet._graph.builder import current_graph, operation
from rabbet._graph.loops import while_loop
from rabbet._graph.operands import (
    as_tensor,
    check_float,
    converted,
    is_scalar,
    padded,
    reduced,
    require_at_most,
    reshaped,
    sliced,
    widened,
)
from rabbet._graph.randomness import fresh_stream, uniform
from rabbet._graph.ranking import sorted_rows
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import as_integer
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops import _statistics as statistics
from rabbet.ops._elementwise import where
from rabbet_runtime.extent import ceildiv, minimum, product

_BLOCK = 256
"""A running sum is sequential. So a block is drawn by its total, and then a class within it."""


@operation
def sample(
    logits: Tensor,
    /,
    *,
    temperature: Operand = 1.0,
    top_k: int | None = None,
    top_p: Operand | None = None,
) -> Tensor:
    """A position along the last axis, drawn with the chances `softmax(logits / temperature)`.

    Only the `top_k` likeliest can be drawn, and of those, the fewest likeliest that make up `top_p`
    of their chances. Ties go by position. A `temperature` of 0 gives `argmax`. It and `top_p` may
    be tensors of rank 0. Each row, use, trip of a loop and call draws anew: see `compile`'s `seed`.
    """
    check_float(logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise shape_error("sample.classes", "there is no class to draw", "give a row of logits")
    *batch, classes = logits.shape
    require_at_most(1, classes, "there must be a class to draw")
    rows = reshaped(widened(logits), [product(batch), classes])
    heat = _setting("temperature", temperature, rows, math.inf)
    share = None if top_p is None else _setting("top_p", top_p, rows, 1)
    if top_k is not None and as_integer(top_k, "top_k") < 1:
        raise usage_error("sample.top_k", f"top_k is {top_k}", "give at least 1, or None for all")

    top = reduced(rows, "max", 1, keepdims=True)
    _check(statistics.all(top > -math.inf), "each row needs a logit above -inf, and no NaN")
    if is_scalar(temperature) and temperature == 0:
        return reshaped(prim.arg_reduce(rows, "max", 1), batch)
    if top_k is None:
        return reshaped(_pick(rows, top, heat, share), batch)
    found = sorted_rows(rows, descending=True, first=min(int(top_k), 2**31 - 1))
    values, positions = (sliced(part, 1, 0, minimum(int(top_k), classes)) for part in found)
    return reshaped(prim.gather(positions, [_pick(values, top, heat, share)], 1), batch)


def _setting(name: str, value: Operand, like: Tensor, most: float) -> Tensor:
    """`value` in the dtype of `like`. A number is checked now, and a tensor by each call."""
    allowed = f"from 0 to {most}" if most < math.inf else "finite, and at least 0"
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float):
        if not (0 <= value <= most and value < math.inf):
            raise usage_error(f"sample.{name}", f"{name} is {value}", f"make it {allowed}")
        return as_tensor(value, like.dtype)
    tensor = as_tensor(value)
    if tensor.ndim:
        raise shape_error(f"sample.{name}", f"{name} has the shape {tensor.shape}", "give a scalar")
    tensor = converted(tensor, like.dtype)
    _check((tensor >= 0) & (tensor <= most) & (tensor < math.inf), f"{name} must be {allowed}")
    return tensor


def _check(condition: Tensor, message: str) -> None:
    graph = current_graph()
    graph.require(1, "<=", graph.bind(converted(condition, "int64"), "is_valid"), message)


def _pick(rows: Tensor, top: Tensor, heat: Tensor, share: Tensor | None) -> Tensor:
    """A position in each row. Classes at +inf share all the weight."""
    weights = prim.exp(where(rows == top, 0, (rows - top) / abs(heat)))
    picks = _draw(weights) if share is None else _draw_from_nucleus(weights, share)
    return where(heat > 0, picks, prim.arg_reduce(rows, "max", 1))


def _draw_from_nucleus(weights: Tensor, share: Tensor) -> Tensor:
    """Draw, and draw again among the likelier classes for as long as those make up the `share`.

    Every round keeps the nucleus and its odds, and on average halves the weight outside it. So a
    few passes take the place of a sort.
    """
    enough = statistics.sum(weights, axis=1) * share
    classes = prim.iota(weights.shape[1], "int64")

    def likelier(picks: Tensor) -> Tensor:
        own = prim.gather(weights, [picks[:, None]], 1)
        return where((weights > own) | ((weights == own) & (classes < picks[:, None])), weights, 0)

    def is_outside(picks: Tensor) -> Tensor:
        ahead = statistics.sum(likelier(picks), axis=1)
        return (ahead >= enough) & (ahead > 0) & (share < 1)

    def again(picks: Tensor, outside: Tensor) -> tuple[Tensor, Tensor]:
        picks = where(outside, _draw(likelier(picks)), picks)
        return picks, is_outside(picks)

    first = _draw(weights)
    start = first, is_outside(first)
    picks: Tensor = while_loop(lambda _, outside: statistics.any(outside), again, start)[0]
    return picks


@operation
def _draw(weights: Tensor) -> Tensor:
    """A position in each row, with chances in proportion to the weights."""
    rows, classes = weights.shape
    if isinstance(classes, int) and classes <= _BLOCK:
        return _draw_directly(weights)
    count = ceildiv(classes, _BLOCK)
    blocks = padded(weights, [(0, 0), (0, count * _BLOCK - classes)], 0)
    blocks = reshaped(blocks, [rows, count, _BLOCK])
    block = _draw_directly(statistics.sum(blocks, axis=2))
    return block * _BLOCK + _draw_directly(prim.gather(blocks, [block], 1))


def _draw_directly(weights: Tensor) -> Tensor:
    """The first position whose running sum passes a random part of the total, and has a weight."""
    sums = prim.scan(converted(weights, "float64"), "sum", 1)
    sums = where(weights > 0, sums, 0)  # a parallel scan may rise by a rounding where none is added
    part = uniform(fresh_stream(), [weights.shape[0], 1], "float64")
    is_past = sums > part * reduced(sums, "max", 1, keepdims=True)
    return prim.arg_reduce(converted(is_past, "int32"), "max", 1)
