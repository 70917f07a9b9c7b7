"""Converters for operators on complex tensors, each of which is a pair of real ones."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from rabbet import ops
from rabbet._from_torch.converters.movement import reinterpreted
from rabbet._from_torch.table import BUILT_IN, COMPLEX_CONVERTERS, Call, cast, converts
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Expr

converts_complex = partial(converts, table=COMPLEX_CONVERTERS)


@dataclass(frozen=True)
class Complex:
    """A complex tensor."""

    real: Tensor
    imag: Tensor

    @staticmethod
    def of_pairs(x: Tensor) -> Complex:
        """The numbers whose parts are along the last axis of `x`."""
        return Complex(x[..., 0], x[..., 1])

    def pairs(self) -> Tensor:
        """The inverse of `of_pairs`."""
        return ops.stack([self.real, self.imag], axis=-1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Complex:
        """`function` of each part."""
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        """The numbers with their imaginary parts negated."""
        return Complex(self.real, -self.imag)

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __mul__(self, other: Complex) -> Complex:
        return _product(self, other, ops.multiply)

    def __matmul__(self, other: Complex) -> Complex:
        return _product(self, other, ops.matmul)


def _product(a: Complex, b: Complex, times: Callable[[Tensor, Tensor], Tensor]) -> Complex:
    real = times(a.real, b.real) - times(a.imag, b.imag)
    return Complex(real, times(a.real, b.imag) + times(a.imag, b.real))


def _part(value: Any, name: str) -> Any:
    """The real or imaginary part of a tensor, an extent, a number, or each in a list."""
    if isinstance(value, list):
        return [_part(item, name) for item in value]
    if isinstance(value, Tensor):
        return value if name == "real" else ops.zeros_like(value)
    if isinstance(value, Expr):
        return value if name == "real" else 0
    return getattr(value, name)


def _promoted(call: Call, value: Any) -> Complex:
    return Complex(*(cast(_part(value, name), call.dtype) for name in ("real", "imag")))


def _by_parts(name: str, data: Container[int], call: Call, *arguments: Any) -> Any:
    """An operator that moves or adds the numbers at the positions in `data`, and no more."""
    real, imag = (
        BUILT_IN[name](call, *(_part(x, part) if i in data else x for i, x in enumerate(arguments)))
        for part in ("real", "imag")
    )
    return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))


_BY_PARTS = {
    (): "_assert_tensor_metadata empty.memory_format empty_strided empty_permuted",
    (0,): """
        alias clone detach lift_fresh_copy _to_copy prims.convert_element_type scalar_tensor view
        _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims expand permute flip repeat cat
        slice.Tensor select.int split_with_sizes diagonal unfold as_strided embedding index_select
        gather index.Tensor _unsafe_index.Tensor masked_select neg _neg_view sum sum.dim_IntList
        mean mean.dim cumsum take
    """,
    (1,): "copy full full_like fill.Scalar",
    (0, 1): "slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    (1, 2): "where.self",
    (0, 2): "constant_pad_nd index_put masked_scatter",
    (0, 3): "scatter.src scatter.value scatter_add",
}
for _data, _names in _BY_PARTS.items():
    for _name in _names.split():
        COMPLEX_CONVERTERS[_name] = partial(_by_parts, _name, _data)


def _polar(radius: Tensor, angle: Tensor) -> Complex:
    return Complex(radius * ops.cos(angle), radius * ops.sin(angle))


def _abs(z: Complex) -> Tensor:
    return ops.hypot(z.real, z.imag)


def _angle(z: Complex) -> Tensor:
    return ops.atan2(z.imag, z.real)


def _exp(z: Complex) -> Complex:
    return _polar(ops.exp(z.real), z.imag)


def _log(z: Complex) -> Complex:
    return Complex(ops.log(_abs(z)), _angle(z))


def _sqrt(z: Complex) -> Complex:
    """The smaller part comes from the larger, so that nothing cancels."""
    large = ops.sqrt(_abs(z) / 2 + abs(z.real) / 2)
    small = ops.where(large == 0, 0, abs(z.imag) / (2 * large))
    imag = ops.copysign(ops.where(z.real < 0, large, small), z.imag)
    return Complex(ops.where(z.real < 0, small, large), imag)


def _sign(z: Complex) -> Complex:
    return z.map(lambda part: ops.where(_abs(z) == 0, 0, part / _abs(z)))


def _divide(a: Complex, b: Complex) -> Complex:
    """The divisor is scaled first, since its square may overflow."""
    scale = ops.maximum(abs(b.real), abs(b.imag))
    is_zero = scale == 0
    unit = Complex(ops.where(is_zero, 1, b.real / scale), ops.where(is_zero, 0, -b.imag / scale))
    divisor = b.real * unit.real - b.imag * unit.imag
    return (a * unit).map(lambda part: part / divisor)


def _power(base: Complex, exponent: Complex) -> Complex:
    result = _exp(exponent * _log(base))
    vanishes = (_abs(base) == 0) & (exponent.real > 0)
    is_one = (exponent.real == 0) & (exponent.imag == 0)
    result = result.map(lambda part: ops.where(vanishes | is_one, 0, part))
    return Complex(ops.where(is_one, 1, result.real), result.imag)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_conj _conj_physical conj_physical": Complex.conjugate,
    "abs": _abs,
    "angle": _angle,
    "complex": lambda real, imag: Complex(*ops.broadcast_arrays(real.real, imag.real)),
    "cos": lambda z: Complex(
        ops.cos(z.real) * ops.cosh(z.imag), -ops.sin(z.real) * ops.sinh(z.imag)
    ),
    "div.Tensor div.Scalar": _divide,
    "exp": _exp,
    "log": _log,
    "mm bmm": Complex.__matmul__,
    "mul.Tensor mul.Scalar": Complex.__mul__,
    "polar": lambda radius, angle: _polar(radius.real, angle.real),
    "pow.Tensor_Tensor pow.Scalar": _power,
    "sgn": _sign,
    "sin": lambda z: Complex(
        ops.sin(z.real) * ops.cosh(z.imag), ops.cos(z.real) * ops.sinh(z.imag)
    ),
    "sqrt": _sqrt,
    "view_as_complex": lambda x: Complex.of_pairs(x.real),
    "view_as_real": Complex.pairs,
}


def _promoting(function: Callable[..., Any], call: Call, *operands: Any) -> Any:
    return function(*(_promoted(call, operand) for operand in operands))


for _names, _function in _FUNCTIONS.items():
    converts_complex(_names)(partial(_promoting, _function))


def _scaled(call: Call, value: Any, factor: Any) -> Complex:
    z = _promoted(call, value)
    return z if factor == 1 else z * _promoted(call, factor)


@converts_complex("add.Tensor add.Scalar")
def _add(call: Call, lhs: Any, rhs: Any, alpha: Any) -> Complex:
    return _promoted(call, lhs) + _scaled(call, rhs, alpha)


@converts_complex("sub.Tensor sub.Scalar")
def _sub(call: Call, lhs: Any, rhs: Any, alpha: Any) -> Complex:
    return _promoted(call, lhs) + _scaled(call, rhs, alpha).map(ops.negative)


@converts_complex("addmm")
def _addmm(call: Call, bias: Complex, lhs: Complex, rhs: Complex, beta: Any, alpha: Any) -> Complex:
    product = _scaled(call, lhs @ rhs, alpha)
    return product if beta == 0 else product + _scaled(call, bias, beta)


@converts_complex("reciprocal")
def _reciprocal(call: Call, z: Complex) -> Complex:
    return _divide(_promoted(call, 1), z)


@converts_complex("pow.Tensor_Scalar")
def _pow(call: Call, base: Any, exponent: Any) -> Complex:
    z = _promoted(call, base)
    if exponent in (2, 3):
        return reduce(Complex.__mul__, [z] * int(exponent.real))
    return _power(z, _promoted(call, exponent))


def _compare(name: str, join: Callable[..., Tensor], call: Call, *operands: Any) -> Tensor:
    parts = _by_parts(name, (0, 1), call, *operands)
    return join(parts.real, parts.imag)


for _name in ("eq.Tensor", "eq.Scalar"):
    COMPLEX_CONVERTERS[_name] = partial(_compare, _name, ops.logical_and)
for _name in ("ne.Tensor", "ne.Scalar", "isnan", "isinf"):
    COMPLEX_CONVERTERS[_name] = partial(_compare, _name, ops.logical_or)


@converts_complex("view.dtype")
def _view(call: Call, x: Any, dtype: Any) -> Tensor | Complex:
    reals = x.pairs() if isinstance(x, Complex) else x
    if dtype.is_complex:
        return Complex.of_pairs(reinterpreted(call, reals, (*call.shape, 2)))
    return reinterpreted(call, reals, call.shape)
