"""Ops that reduce a row and then revisit it. Fusion puts their parts in one kernel again."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet_dialect.types import shape_of
from rabbet_lowering.emit.scalar import Val, apply, is_float, select
from rabbet_lowering.graph.node import Node
from rabbet_lowering.linalg.movement import extent_tensor, positions, spread
from rabbet_lowering.linalg.numbers import computed_in, convert, integer_range, widened
from rabbet_lowering.linalg.reductions import reduce_axes
from rabbet_lowering.linalg.rewriter import Rewriter, Tensor, converts, element_of
from rabbet_runtime.extent import Extent, product


def _along(r: Rewriter, statistic: Tensor, x: Node, axes: Sequence[int]) -> Tensor:
    """Repeat one value per row of `x` along the axes that were reduced."""
    return spread(r, statistic, x.shape, [axis for axis in range(x.rank) if axis not in axes])


def _scaled(r: Rewriter, rows: Tensor, factors: Tensor, element: str) -> Tensor:
    def body(x: Val, factor: Val) -> Val:
        return (widened(x) * factor).convert("truncf", element)

    return r.elementwise(body, [rows, factors], element)


def _mean(r: Rewriter, tensor: Tensor, axes: Sequence[int], count: Extent) -> Tensor:
    total = reduce_axes(r, tensor, "sum", axes)
    element = element_of(total)
    if isinstance(count, int):
        return r.elementwise(lambda x: x / count, [total], element)
    counts = extent_tensor(r, count, shape_of(total.type))
    return r.elementwise(lambda x, n: x / convert(n, "i64", element), [total, counts], element)


@converts("softmax")
def _softmax(r: Rewriter, node: Node) -> Tensor:
    x, axes, element = node.input, [node.integer("axis")], element_of(node.value)
    wide = computed_in(element)
    peak = _along(r, reduce_axes(r, x.value, "max", axes), x, axes)

    def power(value: Val, peak: Val) -> Val:
        return apply("math.exp", -abs(widened(value) - peak))  # Its sign shows, so it is quicker.

    powers = r.elementwise(power, [x.value, peak], wide)
    inverse = r.elementwise(lambda total: 1 / total, [reduce_axes(r, powers, "sum", axes)], wide)
    return _scaled(r, powers, _along(r, inverse, x, axes), element)


@converts("normalize")
def _normalize(r: Rewriter, node: Node) -> Tensor:
    x, element, epsilon = node.input, element_of(node.value), node.number("epsilon")
    wide = computed_in(element)
    axes = range(node.integer("axis"), x.rank)
    count = product(x.shape[axes.start :])

    def square(value: Val) -> Val:
        value = widened(value)
        return value * value

    rows = x.value
    if node.flag("center"):
        mean = _along(r, _mean(r, rows, axes, count), x, axes)
        rows = r.elementwise(lambda value, mean: widened(value) - mean, [rows, mean], wide)
    variance = _mean(r, r.elementwise(square, [rows], wide), axes, count)
    inverse = r.elementwise(lambda v: 1 / apply("math.sqrt", v + epsilon), [variance], wide)
    return _scaled(r, rows, _along(r, inverse, x, axes), element)


@converts("arg_reduce")
def _arg_reduce(r: Rewriter, node: Node) -> Tensor:
    """The lowest position that holds the extreme value."""
    x, axis = node.input, node.integer("axis")

    def candidate(value: Val, extreme: Val, position: Val) -> Val:
        value = widened(value)
        found = value.eq(extreme)
        if is_float(value.element):
            found |= value.ne(value)
        return select(found, position, integer_range("i64")[1])

    extreme = _along(r, reduce_axes(r, x.value, node.text("kind"), [axis]), x, [axis])
    position = spread(r, positions(r, x.shape[axis], "i64"), x.shape, [axis])
    candidates = r.elementwise(candidate, [x.value, extreme, position], "i64")
    return reduce_axes(r, candidates, "min", [axis])
