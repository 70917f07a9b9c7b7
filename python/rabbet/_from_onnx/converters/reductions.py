"""Reductions, running totals and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rabbet import ops
from rabbet._from_onnx.converters.shapes import flattened
from rabbet._from_onnx.node import Node
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.values import tensors_of
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import converted, positions, reduced, reshaped, sliced, widened
from rabbet._graph.shapes import as_axes, as_axis, replace
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import product

Axes = Sequence[int]


def _as_float(x: Tensor) -> Tensor:
    return widened(x) if is_float(x.dtype) else converted(x, "float64")


def _mean(x: Tensor, axes: Axes, keep: bool) -> Tensor:
    if is_float(x.dtype):
        return ops.mean(x, axis=axes, keepdims=keep)
    total = ops.sum(x, axis=axes, keepdims=keep)
    return prim.div(total, ops.full_like(total, product(x.shape[axis] for axis in axes)))


def _log_sum_exp(x: Tensor, axes: Axes, keep: bool) -> Tensor:
    x = _as_float(x)
    peak = reduced(x, "max", axes, keepdims=True)
    shift = ops.where(ops.isfinite(peak), peak, 0)
    total = reduced(ops.exp(x - shift), "sum", axes, keep)
    return ops.log(total) + reshaped(shift, total.shape)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes, bool], Tensor]] = {
    "ReduceSum": lambda x, *how: reduced(x, "sum", *how),
    "ReduceProd": lambda x, *how: reduced(x, "prod", *how),
    "ReduceMax": lambda x, *how: reduced(x, "max", *how),
    "ReduceMin": lambda x, *how: reduced(x, "min", *how),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, *how: reduced(abs(x), "sum", *how),
    "ReduceL2": lambda x, *how: ops.sqrt(reduced(ops.square(_as_float(x)), "sum", *how)),
    "ReduceSumSquare": lambda x, *how: reduced(ops.square(widened(x)), "sum", *how),
    "ReduceLogSum": lambda x, *how: ops.log(reduced(_as_float(x), "sum", *how)),
    "ReduceLogSumExp": _log_sum_exp,
}


@converter(*_REDUCTIONS)
def _reduce(node: Node, x: Tensor, _: Tensor | None = None) -> Tensor:
    result = _REDUCTIONS[node.operator](x, _reduced_axes(node), bool(node["keepdims"]))
    return converted(result, x.dtype)


def _reduced_axes(node: Node) -> Axes:
    x, *given = (tensor for value in node.inputs for tensor in tensors_of(value))
    listed = node.integers(given[0]) if given else node.get("axes", ())
    if not listed and not node.get("noop_with_empty_axes"):
        listed = range(x.ndim)
    return sorted({as_axis(axis, x.ndim) for axis in listed})


@converter("ArgMax", "ArgMin")
def _arg_reduce(node: Node, x: Tensor) -> Tensor:
    axis, kind = as_axis(node["axis"], x.ndim), node.operator.removeprefix("Arg").lower()
    if node.get("select_last_index"):
        index = (x.shape[axis] - 1) - prim.arg_reduce(prim.reverse(x, [axis]), kind, axis)
    else:
        index = prim.arg_reduce(x, kind, axis)
    return reshaped(index, replace(x.shape, axis, 1)) if node["keepdims"] else index


@converter("CumSum", "CumProd")
def _cumulative(node: Node, x: Tensor, along: Tensor) -> Tensor:
    (axis,) = as_axes(node.number(along), x.ndim)
    kind = node.operator.removeprefix("Cum").lower()
    x = prim.reverse(x, [axis]) if node["reverse"] else x
    totals = prim.scan(x, kind, axis)
    if node["exclusive"]:
        widths = [(int(i == axis), 0) for i in range(x.ndim)]
        totals = sliced(
            ops.pad(totals, widths, constant_values=kind == "prod"), axis, 0, x.shape[axis]
        )
    return prim.reverse(totals, [axis]) if node["reverse"] else totals


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    wide = widened(x)
    shifted = wide - ops.max(wide, axis=axis, keepdims=True)
    return converted(shifted - _log_of_shifted_sum(shifted, [axis]), x.dtype)


def _log_of_shifted_sum(shifted: Tensor, axes: Axes) -> Tensor:
    """log(sum(exp(x))) where the greatest x is 0. Its term of 1 would swamp the others' digits."""
    is_peak = shifted == 0
    powers = ops.exp(-abs(shifted))  # Its sign shows, so it is quicker.
    others = reduced(ops.where(is_peak, 0, powers), "sum", axes, keepdims=True)
    peaks = reduced(converted(is_peak, shifted.dtype), "sum", axes, keepdims=True)
    return ops.log1p(others + (peaks - 1))


@converter("Log")
def _log(node: Node, x: Tensor) -> Tensor:
    """A log-softmax that is spelled out gets the accuracy of the operator."""
    total = node.source(0, "ReduceSum")
    power = total and total.source(0, "Exp")
    difference = power and power.source(0, "Sub")
    peak = difference and difference.source(1, "ReduceMax")
    if not (total and power and difference and peak):
        return ops.log(x)
    axes, shifted = _reduced_axes(total), power.inputs[0]
    is_own_peak = peak.inputs[0] is difference.inputs[0] and peak["keepdims"]
    if not (is_own_peak and _reduced_axes(peak) == axes and isinstance(shifted, Tensor)):
        return ops.log(x)
    return converted(reshaped(_log_of_shifted_sum(widened(shifted), axes), x.shape), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    winner = ops.expand_dims(prim.arg_reduce(x, "max", axis), axis)
    return converted(positions(x.shape[axis], axis, x.ndim) == winner, x.dtype)


_ROW_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": prim.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}


@converter(*_ROW_FUNCTIONS)
def _softmax(node: Node, x: Tensor) -> Tensor:
    """Before opset 13, a row is all of the axes from `axis` on."""
    axis, function = as_axis(node["axis"], x.ndim), _ROW_FUNCTIONS[node.operator]
    if node.version >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return reshaped(function(flattened(x, axis), 1), x.shape)
