"""The vector-Jacobian product of each primitive.

In a rule, `g` is the cotangent of the result `y`. Rules are made of primitives themselves, so they
can be differentiated again, and they are written to be right then too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import DType
from rabbet._graph.loops import repeat
from rabbet._graph.operands import (
    along,
    as_tensor,
    constant_behind,
    padded,
    reduced,
    reshaped,
    sliced,
    stretched,
    transposed,
    widened,
)
from rabbet._graph.shapes import Shape, replace
from rabbet._graph.state import bound_symbols
from rabbet._graph.tensor import Tensor
from rabbet._transforms.attention import attention_cotangents
from rabbet._transforms.replay import internal, row_of
from rabbet._transforms.windows import conv_input, conv_weight, pool_input
from rabbet_runtime.extent import Extent, maximum, product, symbols


@dataclass(frozen=True)
class Step:
    """A primitive as the forward pass built it, and which of its operands need a cotangent."""

    operands: list[Tensor]
    results: list[Tensor]
    options: dict[str, Any]
    wanted: list[bool]


class Sparse(NamedTuple):
    """A cotangent that is zero but at `indices`. It is added in place, and costs only its rows."""

    rows: Tensor
    indices: Sequence[Tensor]
    batch_dims: int


Cotangent: TypeAlias = Tensor | Sparse | None
Rule: TypeAlias = Callable[[Step, Tensor], Sequence[Cotangent]]
Partial: TypeAlias = Callable[..., Cotangent]


def filled(shape: Shape, dtype: DType, value: bool = False) -> Tensor:
    """Zeros, or ones."""
    return stretched(as_tensor(value, dtype), shape)


def _each(*partials: Partial) -> Rule:
    """A rule from a function of `(g, y, *operands, **options)` for each of the first operands."""

    def rule(step: Step, g: Tensor) -> list[Cotangent]:
        return [
            partial(g, step.results[0], *step.operands, **step.options) if is_wanted else None
            for partial, is_wanted in zip(partials, step.wanted, strict=False)
        ]

    return rule


def _wide(*partials: Callable[..., Tensor]) -> Rule:
    """`_each`, for rules that round more than once: halves go through float32."""

    def widening(partial: Callable[..., Tensor]) -> Partial:
        return lambda *tensors, **options: partial(*map(widened, tensors), **options)

    return _each(*map(widening, partials))


def _unless_unused(g: Tensor, term: Tensor) -> Tensor:
    """A zero cotangent adds nothing, even where the derivative is not finite.

    So the side of a `where` that is not taken cannot spoil a gradient. A finite term stays as it
    is, and keeps its own derivative with respect to `g`.
    """
    return ops.where((g == 0) & ops.isnan(term), 0, term)


def _times(g: Tensor, factor: Tensor) -> Tensor:
    known = constant_behind(factor)
    is_finite = known is not None and known.size == 1 and np.isfinite(known).all()
    return g * factor if is_finite else _unless_unused(g, g * factor)


def _over(g: Tensor, divisor: Tensor) -> Tensor:
    known = constant_behind(divisor)
    is_regular = known is not None and known.size == 1 and (abs(known) > 0).all()
    return g / divisor if is_regular else _unless_unused(g, g / divisor)


def _share(g: Tensor, y: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """Of the cotangent of a maximum or a minimum. A tie halves it."""
    return ops.where(_is_extreme(own, y), ops.where(own == other, 0.5 * g, g), 0)


def _is_extreme(x: Tensor, extreme: Tensor) -> Tensor:
    return (x == extreme) | ops.isnan(x)


def _pow_base(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    known = constant_behind(b)
    lower = b - 1 if known is not None and known.all() else ops.where((a == 0) & (b == 0), 0, b - 1)
    return _times(g, b * a**lower)


def _logaddexp(g: Tensor, own: Tensor, other: Tensor) -> Tensor:
    return _times(g, ops.sigmoid(ops.where(ops.isinf(own) & (own == other), 0, own - other)))


def _summed_to(g: Tensor, shape: Shape) -> Tensor:
    """The sum over the axes along which `shape` was broadcast."""
    own = (*[1] * (g.ndim - len(shape)), *shape)
    return reshaped(reduced(g, "sum", [i for i in range(g.ndim) if own[i] != g.shape[i]]), shape)


def _slice(g: Tensor, y: Tensor, x: Tensor, *_: Tensor, **span: Any) -> Tensor:
    for axis, (start, stride) in enumerate(zip(span["starts"], span["strides"], strict=True)):
        size, whole = g.shape[axis], replace(g.shape, axis, x.shape[axis])
        if not symbols(start).isdisjoint(bound_symbols(g.graph)):  # vmap cannot pad by data
            places = prim.iota(size, "int64") * stride + start
            g = ops.scatter(filled(whole, g.dtype), places, g, axis=axis)
            continue
        if stride > 1:  # unlike an interior `pad`, this holds for a free size that is 0
            column = _padded_along(
                reshaped(g, replace(g.shape, axis, size, 1)), axis + 1, 0, stride - 1
            )
            g = reshaped(column, replace(g.shape, axis, size * stride))
        rest = maximum(whole[axis] - start - size * stride, 0)
        g = sliced(_padded_along(g, axis, start, rest), axis, 0, whole[axis])
    return g


def _padded_along(x: Tensor, axis: int, before: Extent, after: Extent) -> Tensor:
    return padded(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)], 0)


def _pad_input(
    g: Tensor, y: Tensor, x: Tensor, _: Tensor, *, low: Shape, high: Shape, interior: Sequence[int]
) -> Tensor:
    return prim.slice(g, low, x.shape, [gap + 1 for gap in interior])


def _pad_value(g: Tensor, y: Tensor, x: Tensor, _: Tensor, **widths: Any) -> Tensor:
    is_padding = prim.pad(ops.zeros(x.shape, dtype="bool"), as_tensor(True), **widths)
    return ops.sum(ops.where(is_padding, g, 0))


def _concat(step: Step, g: Tensor) -> list[Cotangent]:
    axis, parts = step.options["axis"], list[Cotangent]()
    start: Extent = 0
    for x, is_wanted in zip(step.operands, step.wanted, strict=True):
        parts.append(sliced(g, axis, start, x.shape[axis]) if is_wanted else None)
        start += x.shape[axis]
    return parts


def _scatter(step: Step, g: Tensor) -> list[Cotangent]:
    (x, updates, *indices), (y,) = step.operands, step.results
    batch_dims, kind = step.options["batch_dims"], step.options["kind"]
    is_disjoint = step.options.get("disjoint", False)

    def read(table: Tensor) -> Tensor:
        return prim.gather(table, indices, batch_dims)

    def write(table: Tensor, rows: Tensor, kind: str) -> Tensor:
        return prim.scatter(table, rows, indices, batch_dims, kind, is_disjoint)

    if kind == "sum":
        return [g, read(g)]
    if kind == "set":
        rows, places = read(g), indices[0]
        if not is_disjoint and places.size != 1:  # only the last update of a place counts
            order = reshaped(prim.iota(places.size, "int64"), places.shape)
            last = write(filled(x.shape[: batch_dims + len(indices)], order.dtype), order, "set")
            rows = ops.where(along(read(last) == order, 0, rows.ndim), rows, 0)
        return [write(g, ops.zeros_like(rows), "set"), rows]
    if kind == "prod":
        is_zero = updates == 0
        factors = ops.where(is_zero, 1, updates)

        def of_others(terms: Tensor) -> Tensor:
            return read(write(ops.zeros_like(x), terms, "sum")) - terms

        zeros, zero = of_others(is_zero.astype(g.dtype)), of_others(ops.where(is_zero, updates, 0))
        others = read(write(x, factors, "prod")) / factors
        others *= ops.where(zeros == 0, 1, ops.where(zeros == 1, zero, 0))
        return [write(g, updates, "prod"), _times(read(g), others)]
    is_kept, is_taken = _is_extreme(x, y), _is_extreme(updates, read(y))
    share = g / write(is_kept.astype("int32"), is_taken.astype("int32"), "sum").astype(g.dtype)
    return [ops.where(is_kept, share, 0), ops.where(is_taken, read(share), 0)]


def _put_along(g: Tensor, places: Tensor, axis: int) -> Tensor:
    """Each element of `g`, added at its place along `axis`."""
    g, places = ops.moveaxis(g, axis, -1), ops.moveaxis(places, axis, -1)
    total = prim.scatter(ops.zeros_like(g), g, [places], g.ndim - 1, "sum")
    return ops.moveaxis(total, -1, axis)


def _product_before(x: Tensor, axis: int) -> Tensor:
    return sliced(ops.cumulative_prod(x, axis=axis, include_initial=True), axis, 0, x.shape[axis])


def _reduce(g: Tensor, y: Tensor, x: Tensor, *, kind: str, axes: Sequence[int]) -> Tensor:
    kept = [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]
    g = reshaped(g, kept)
    if kind == "sum":
        return stretched(g, x.shape)
    if kind == "prod":  # the product of the others, with no division by a zero
        order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
        moved = transposed(widened(x), order)
        rows = reshaped(moved, (product(moved.shape[: len(axes)]), *y.shape))
        after = prim.reverse(_product_before(prim.reverse(rows, [0]), 0), [0])
        others = reshaped(_product_before(rows, 0) * after, moved.shape)
        return _times(widened(g), transposed(others, _inverse(order)))
    is_extreme = _is_extreme(x, reshaped(y, kept))
    ties = reduced(is_extreme.astype(widened(g).dtype), "sum", axes, keepdims=True)
    return ops.where(is_extreme, widened(g) / ties, 0)


def _inverse(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=permutation.__getitem__)


def _scan(g: Tensor, y: Tensor, x: Tensor, *, kind: str, axis: int) -> Tensor:
    if kind == "sum":
        return prim.reverse(prim.scan(prim.reverse(g, [axis]), "sum", axis), [axis])
    if kind != "prod":
        own = along(prim.iota(x.shape[axis], "int64"), axis, x.ndim)
        return _put_along(g, prim.scan(ops.where(_is_extreme(x, y), own, 0), "max", axis), axis)
    # Step by step, since dividing the products by an element fails where one is 0 or underflows.
    gs, xs = ops.moveaxis(g, axis, 0), ops.moveaxis(x, axis, 0)

    def step(position: Tensor, later: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        total = row_of(gs, position) + later[0]
        return [_times(total, row_of(xs, position))], [total]

    _, (totals,) = repeat(xs.shape[0], [filled(xs.shape[1:], g.dtype)], internal(step), True)
    return _times(ops.moveaxis(totals, 0, axis), _product_before(x, axis))


def _sort(step: Step, g: Tensor) -> list[Cotangent]:
    axis, first = step.options["axis"], step.options.get("first")
    if first is not None:
        g = ops.where(along(prim.iota(g.shape[axis], "int64"), axis, g.ndim) < first, g, 0)
    return [_put_along(g, step.results[1], axis)]


def _softmax(g: Tensor, y: Tensor, x: Tensor, *, axis: int) -> Tensor:
    centered = g - reduced(_times(g, y), "sum", axis, keepdims=True)
    return _times(centered, y)


def _normalize(
    g: Tensor, y: Tensor, x: Tensor, *, axis: int, epsilon: float, center: bool
) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return ops.mean(x, axis=tuple(range(axis, x.ndim)), keepdims=True)

    deviation = x - mean(x) if center else x
    rest = (g - mean(g) if center else g) - y * mean(g * y)
    return rest * ops.rsqrt(mean(deviation * deviation) + epsilon)


def _matmul_rhs(g: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor, **_: Any) -> Tensor:
    if rhs.ndim < lhs.ndim:
        lhs, g = (reshaped(x, (product(x.shape[:-1]), x.shape[-1])) for x in (lhs, g))
    return prim.matmul(lhs.mT, g)


def _dequantize_input(
    g: Tensor, y: Tensor, x: Tensor, scale: Tensor, *_: Tensor, block: int | None = None
) -> Tensor:
    return g * prim.dequantize(ops.ones(x.shape, dtype="int8"), scale, None, block)


def _dequantize_scale(
    g: Tensor, y: Tensor, x: Tensor, scale: Tensor, *zero: Tensor, block: int = 1
) -> Tensor:
    g = g * prim.dequantize(x, ops.ones_like(scale), zero[0] if zero else None, block)
    for axis, count in enumerate(scale.shape):
        if count not in (1, x.shape[axis]):
            g = _padded_along(g, axis, 0, count * block - x.shape[axis])
            g = reduced(reshaped(g, replace(g.shape, axis, count, block)), "sum", axis + 1)
    return _summed_to(g, scale.shape)


_FLAT = (
    "constant iota extent bind require floor round not and or xor shift_left shift_right compare"
    " bitcast arg_reduce compact suppress quantize stop_gradient"
)

DERIVATIVES: dict[str, Rule | None] = {
    **dict.fromkeys(_FLAT.split()),  # no cotangent goes through these
    "neg": _each(lambda g, y, x: -g),
    "abs": _each(lambda g, y, x: ops.where(x > 0, g, ops.where(x < 0, -g, 0))),
    "exp": _each(lambda g, y, x: _times(g, y)),
    "expm1": _wide(lambda g, y, x: _times(g, ops.exp(x))),
    "log": _each(lambda g, y, x: _over(g, x)),
    "log1p": _wide(lambda g, y, x: _over(g, 1 + x)),
    "sqrt": _each(lambda g, y, x: _over(g, 2 * y)),
    "tanh": _wide(lambda g, y, x: _times(g, (1 - y) * (1 + y))),
    "erf": _wide(lambda g, y, x: _times(g, ops.exp(-x * x) * (2 / math.sqrt(math.pi)))),
    "sin": _wide(lambda g, y, x: _times(g, ops.cos(x))),
    "cos": _wide(lambda g, y, x: _times(-g, ops.sin(x))),
    "add": _each(lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": _each(lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": _each(lambda g, y, a, b: _times(g, b), lambda g, y, a, b: _times(g, a)),
    "div": _wide(lambda g, y, a, b: _over(g, b), lambda g, y, a, b: _over(_times(-g, y), b)),
    "rem": _wide(lambda g, y, a, b: g, lambda g, y, a, b: _times(g, ops.round((y - a) / b))),
    "pow": _wide(_pow_base, lambda g, y, a, b: _times(g, y * ops.log(ops.where(a == 0, 1, a)))),
    "max": _each(_share, lambda g, y, a, b: _share(g, y, b, a)),
    "min": _each(_share, lambda g, y, a, b: _share(g, y, b, a)),
    "atan2": _wide(
        lambda g, y, a, b: _times(g, b / (a * a + b * b)),
        lambda g, y, a, b: _times(-g, a / (a * a + b * b)),
    ),
    "select": _each(
        lambda g, y, c, a, b: None,
        lambda g, y, c, a, b: ops.where(c, g, 0),
        lambda g, y, c, a, b: ops.where(c, 0, g),
    ),
    "cast": _each(lambda g, y, x, dtype: g),  # the walk converts every cotangent
    "dequantize": _each(_dequantize_input, _dequantize_scale),
    "broadcast": _each(lambda g, y, x, shape: _summed_to(g, x.shape)),
    "reshape": _each(lambda g, y, x, shape: reshaped(g, x.shape)),
    "transpose": _each(lambda g, y, x, permutation: transposed(g, _inverse(permutation))),
    "reverse": _each(lambda g, y, x, axes: prim.reverse(g, axes)),
    "slice": _each(_slice),
    "pad": _each(_pad_input, _pad_value),
    "concat": _concat,
    "gather": _each(lambda g, y, x, *indices, batch_dims: Sparse(g, indices, batch_dims)),
    "scatter": _scatter,
    "reduce": _each(_reduce),
    "scan": _wide(_scan),
    "sort": _sort,
    "softmax": _wide(_softmax),
    "normalize": _wide(_normalize),
    "matmul": _each(lambda g, y, a, b, **_: prim.matmul(g, b.mT), _matmul_rhs),
    "conv": _each(conv_input, conv_weight),
    "pool": _each(pool_input),
    "attention": lambda step, g: attention_cotangents(
        g, step.operands, step.wanted, **step.options
    ),
    # Composites
    "relu": _each(lambda g, y, x: ops.where(y <= 0, 0, g)),
    "sigmoid": _wide(lambda g, y, x: _times(g, y * (1 - y))),
    "gate": _wide(
        lambda g, y, x, closing: _times(g, ops.sigmoid(-closing)),
        lambda g, y, x, closing: _times(-g, y * ops.sigmoid(closing)),
    ),
    "log2": _wide(lambda g, y, x: _over(g / math.log(2), x)),
    "sinh": _wide(lambda g, y, x: _times(g, ops.cosh(x))),
    "cosh": _wide(lambda g, y, x: _times(g, ops.sinh(x))),
    "asinh": _wide(lambda g, y, x: _over(g, ops.hypot(x, 1))),
    "atanh": _wide(lambda g, y, x: _over(g, (1 - x) * (1 + x))),
    "logaddexp": _wide(
        lambda g, y, a, b: _logaddexp(g, a, b), lambda g, y, a, b: _logaddexp(g, b, a)
    ),
    "hypot": _wide(
        lambda g, y, a, b: _times(g, a / ops.where(y == 0, 1, y)),
        lambda g, y, a, b: _times(g, b / ops.where(y == 0, 1, y)),
    ),
    "remainder": _wide(lambda g, y, a, b: g, lambda g, y, a, b: _times(g, ops.round((y - a) / b))),
    "copysign": _each(lambda g, y, a, b: ops.where(ops.signbit(a) == ops.signbit(b), g, -g)),
    "nextafter": _each(lambda g, y, a, b: g),
}
