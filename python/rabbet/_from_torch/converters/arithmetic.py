"""Converters for elementwise operators, reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from rabbet import ops
from rabbet._from_torch.table import (
    BUILT_IN,
    Call,
    Converter,
    as_vector,
    cast,
    common_dtype,
    converts,
    fixed,
)
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_bool, is_float, is_half
from rabbet._graph.operands import aligned, along, gathered, widened
from rabbet._graph.tensor import Tensor


def _promoting(function: Callable[..., Tensor]) -> Converter:
    return lambda call, *operands: function(*(_numeric(call, x) for x in operands))


def _numeric(call: Call, value: Any) -> Tensor:
    """PyTorch computes on bools as on integers, and Rabbet not at all."""
    x = call.operand(value)
    return cast(x, "uint8") if is_bool(x.dtype) else x


def _term(call: Call, value: Any) -> Tensor:
    """An operand of `+ - * /`, where a tensor of rank 0 is a number and is not rounded to half."""
    is_number = isinstance(value, Tensor) and value.ndim == 0 and is_half(call.dtype)
    return cast(value, "float32") if is_number else _numeric(call, value)


def _comparing(function: Callable[..., Tensor]) -> Converter:
    def convert(call: Call, lhs: Tensor, rhs: Any) -> Tensor:
        dtype = common_dtype(*call.node.args)
        return function(cast(lhs, dtype), cast(rhs, dtype))

    return convert


def _as_given(function: Callable[..., Tensor]) -> Converter:
    return lambda call, *operands: function(*operands)


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    return prim.rem(*aligned(a, b))


_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor hypot log log10
    log1p log2 maximum minimum reciprocal relu round rsqrt sigmoid silu sin sinh sqrt tan tanh
    trunc
"""
_SHIFTS = {"left": ops.bitwise_left_shift, "right": ops.bitwise_right_shift}
_PROMOTING: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    "neg _neg_view": ops.negative,
    "sign": lambda x: ops.where(ops.isnan(x), 0, ops.sign(x)),
    "angle": lambda x: ops.where(x < 0, math.pi, ops.where(x >= 0, 0, x)),
    "copysign.Tensor copysign.Scalar": ops.copysign,
    "exp2": lambda x: 2**x,
    "fmax": lambda a, b: ops.where((a > b) | (b != b), a, b),
    "fmin": lambda a, b: ops.where((a < b) | (b != b), a, b),
    "fmod.Tensor fmod.Scalar": _fmod,
    "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": ops.remainder,
    "pow.Tensor_Tensor pow.Scalar": ops.pow,
    "bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor": ops.bitwise_and,
    "bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor": ops.bitwise_or,
    "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor": ops.bitwise_xor,
    **{
        f"__{side[0]}shift__.Tensor __{side[0]}shift__.Scalar": function
        for side, function in _SHIFTS.items()
    },
    **{
        f"bitwise_{side}_shift.{overload}": function
        for side, function in _SHIFTS.items()
        for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")
    },
}
_COMPARING = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": ops.greater,
    "ge": ops.greater_equal,
}
for _names, _function in _PROMOTING.items():
    converts(_names)(_promoting(_function))
for _name, _function in _COMPARING.items():
    converts(f"{_name}.Tensor {_name}.Scalar")(_comparing(_function))
for _name in ("isinf", "isnan", "logical_and", "logical_not", "logical_or", "logical_xor"):
    BUILT_IN[_name] = _as_given(getattr(ops, _name))
BUILT_IN["bitwise_not"] = _as_given(ops.bitwise_invert)
BUILT_IN["signbit"] = _as_given(lambda x: ops.signbit(cast(x, "float64")))
BUILT_IN["mm"] = BUILT_IN["bmm"] = _as_given(ops.matmul)


def _scaled(call: Call, x: Tensor, factor: Any) -> Tensor:
    return x if factor == 1 else x * _numeric(call, factor)


@converts("add.Tensor add.Scalar")
def _add(call: Call, lhs: Any, rhs: Any, alpha: Any) -> Tensor:
    return _term(call, lhs) + _scaled(call, _term(call, rhs), alpha)


@converts("sub.Tensor sub.Scalar")
def _sub(call: Call, lhs: Any, rhs: Any, alpha: Any) -> Tensor:
    return _term(call, lhs) - _scaled(call, _term(call, rhs), alpha)


@converts("mul.Tensor mul.Scalar")
def _mul(call: Call, lhs: Any, rhs: Any) -> Tensor:
    return _term(call, lhs) * _term(call, rhs)


@converts("div.Tensor div.Scalar true_divide.Tensor div.Tensor_mode div.Scalar_mode")
def _div(call: Call, lhs: Any, rhs: Any, rounding: str | None = None) -> Tensor:
    a, b = aligned(_term(call, lhs), _term(call, rhs))
    if rounding == "floor":
        return a // b
    return ops.trunc(prim.div(a, b)) if rounding == "trunc" else a / b


@converts("pow.Tensor_Scalar")
def _pow(call: Call, base: Tensor, exponent: Any) -> Tensor:
    x = _numeric(call, base)
    if exponent in (2, 3):
        return x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5):
        return ops.sqrt(x) if exponent > 0 else ops.rsqrt(x)
    return x ** _numeric(call, exponent)


@converts("clamp clamp.Tensor")
def _clamp(call: Call, *operands: Any) -> Tensor:
    x, low, high = (None if value is None else _numeric(call, value) for value in operands)
    assert x is not None
    return ops.clip(x, low, high)


@converts("round.decimals")
def _round(call: Call, x: Tensor, decimals: int) -> Tensor:
    x, scale = call.operand(x), call.operand(10.0 ** abs(fixed(decimals)))
    return ops.round(x / scale) * scale if decimals < 0 else ops.round(x * scale) / scale


@converts("nextafter")
def _nextafter(call: Call, x: Tensor, towards: Tensor) -> Tensor:
    return ops.nextafter(cast(x, call.dtype), cast(towards, call.dtype))


@converts("frexp.Tensor")
def _frexp(call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
    x, field = cast(x, "float64"), 0x7FF << 52
    is_tiny, is_plain = abs(x) < 2.0**-1022, ops.isfinite(x) & (x != 0)
    bits = ops.bitcast(ops.where(is_tiny, x * 2.0**64, x), "int64")
    exponent = ((bits & field) >> 52) - 1022 - 64 * cast(is_tiny, "int64")
    mantissa = ops.bitcast((bits & ~field) | (1022 << 52), "float64")
    return ops.where(is_plain, mantissa, x), ops.where(is_plain, exponent, 0)


@converts("ldexp.Tensor")
def _ldexp(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    if is_float(exponent.dtype):
        return call.operand(x) * 2 ** call.operand(exponent)
    x, exponent = cast(x, "float64"), ops.clip(cast(exponent, "int64"), -2200, 2200)
    for part in range(3):  # as the whole power may be beyond the range of floats
        x = x * ops.bitcast(((exponent + part) // 3 + 1023) << 52, "float64")
    return x


@converts("where.self")
def _where(call: Call, condition: Tensor, on_true: Any, on_false: Any) -> Tensor:
    return ops.where(cast(condition, "bool"), cast(on_true, call.dtype), cast(on_false, call.dtype))


@converts("gelu")
def _gelu(call: Call, x: Tensor, approximate: Any) -> Tensor:
    return ops.gelu(x, approximate=approximate)


@converts("addmm")
def _addmm(call: Call, bias: Tensor, lhs: Tensor, rhs: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = _scaled(call, widened(lhs) @ widened(rhs), alpha)
    return product if beta == 0 else product + _scaled(call, _numeric(call, bias), beta)


def _axes(x: Tensor, dims: int | Sequence[int] | None) -> Any:
    """To PyTorch, no axes means all of them, and a scalar has an axis 0."""
    return None if x.ndim == 0 or dims in ([], ()) else dims


def _reducing(function: Callable[..., Tensor]) -> Converter:
    def convert(call: Call, x: Tensor, dims: Any = None, keep: bool = False, *_: Any) -> Tensor:
        if isinstance(dims, torch.dtype):  # an overload that has nothing before its dtype
            dims = None
        return function(call.operand(x), axis=_axes(x, dims), keepdims=keep)

    return convert


converts("sum sum.dim_IntList")(_reducing(ops.sum))
converts("prod prod.dim_int")(_reducing(ops.prod))
converts("mean mean.dim")(_reducing(ops.mean))
converts("max amax")(_reducing(ops.max))
converts("min amin")(_reducing(ops.min))


@converts("any any.dim any.dims")
def _any(call: Call, x: Tensor, dims: Any = None, keep: bool = False) -> Tensor:
    return ops.any(x, axis=dims if x.ndim else None, keepdims=keep)


@converts("var.correction")
def _var(call: Call, x: Tensor, dims: Any, correction: float | None, keep: bool) -> Tensor:
    correction = 1 if correction is None else correction
    return ops.var(x, axis=_axes(x, dims), correction=correction, keepdims=keep)


@converts("var_mean.correction")
def _var_mean(call: Call, x: Tensor, dims: Any, correction: Any, keep: bool) -> Sequence[Tensor]:
    return _var(call, x, dims, correction, keep), ops.mean(x, axis=_axes(x, dims), keepdims=keep)


@converts("argmax")
def _argmax(call: Call, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return ops.argmax(x, axis=_axes(x, dim), keepdims=keep)


@converts("argmin")
def _argmin(call: Call, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    return ops.argmin(x, axis=_axes(x, dim), keepdims=keep)


@converts("max.dim")
def _max(call: Call, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    values = ops.max(x, axis=_axes(x, dim), keepdims=keep)
    return values, _argmax(call, _numeric(call, x), dim, keep)


@converts("min.dim")
def _min(call: Call, x: Tensor, dim: int, keep: bool) -> tuple[Tensor, Tensor]:
    values = ops.min(x, axis=_axes(x, dim), keepdims=keep)
    return values, _argmin(call, _numeric(call, x), dim, keep)


def _cumulative(function: Callable[..., Tensor], call: Call, x: Tensor, dim: int, _: Any) -> Tensor:
    return ops.reshape(function(as_vector(call.operand(x)), axis=dim), x.shape)


BUILT_IN["cumsum"] = partial(_cumulative, ops.cumulative_sum)
BUILT_IN["cumprod"] = partial(_cumulative, ops.cumulative_prod)


@converts("logcumsumexp")
def _logcumsumexp(call: Call, x: Tensor, dim: int) -> Tensor:
    """No one shift suits all the sums of a row, so each step doubles how far back they reach."""
    rows = as_vector(call.operand(x))
    axis, length = dim % rows.ndim, rows.shape[dim]

    def doubled(sums: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
        back = ops.arange(length) - reach
        joined = ops.logaddexp(sums, gathered(sums, ops.maximum(back, 0), axis))
        return ops.where(along(back >= 0, axis, rows.ndim), joined, sums), 2 * reach

    sums, _ = ops.while_loop(lambda _, reach: reach < length, doubled, (rows, cast(1, "int64")))
    return ops.reshape(sums, x.shape)
