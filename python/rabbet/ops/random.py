"""Random tensors, with the names and arguments of NumPy's `Generator`.

Each use, trip of a loop and call draws anew. `compile`'s `seed` makes the calls repeatable.
"""

from __future__ import annotations

from collections.abc import Callable

from numpy.typing import DTypeLike

from rabbet._graph import randomness
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import DType, as_dtype, is_float, is_half, is_integer
from rabbet._graph.graph import Graph
from rabbet._graph.operands import as_tensor, converted, stretched
from rabbet._graph.refusal import dtype_error, usage_error
from rabbet._graph.shapes import Shape, ShapeLike, as_shape, broadcast_shapes
from rabbet._graph.tensor import Operand, Tensor
from rabbet.ops._elementwise import nextafter, where
from rabbet_runtime.extent import Extent

__all__ = ["integers", "normal", "random", "standard_normal", "uniform"]


@operation
def random(
    size: ShapeLike = (), dtype: DTypeLike = "float32", *, graph: Graph | None = None
) -> Tensor:
    """Floats that are at least 0, and less than 1."""
    return uniform(size=size, dtype=dtype)


@operation
def standard_normal(
    size: ShapeLike = (), dtype: DTypeLike = "float32", *, graph: Graph | None = None
) -> Tensor:
    """Normal floats with a mean of 0 and a standard deviation of 1."""
    return normal(size=size, dtype=dtype)


@operation
def uniform(
    low: Operand = 0.0,
    high: Operand = 1.0,
    size: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """Floats from `low` up to `high`, which is never drawn."""
    low, high = _parameters(low, high, size, dtype)
    drawn = _scaled(randomness.uniform, low, high, lambda a, b: b - a)
    return where(drawn == high, nextafter(high, low), drawn)  # It may have been rounded up.


@operation
def normal(
    loc: Operand = 0.0,
    scale: Operand = 1.0,
    size: ShapeLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    graph: Graph | None = None,
) -> Tensor:
    """Normal floats with the mean `loc` and the standard deviation `scale`."""
    return _scaled(randomness.normal, *_parameters(loc, scale, size, dtype), lambda _, b: b)


@operation
def integers(
    low: Extent,
    high: Extent | None = None,
    size: ShapeLike = (),
    dtype: DTypeLike = "int64",
    *,
    graph: Graph | None = None,
) -> Tensor:
    """Integers from `low` up to `high`, which is never drawn. A lone bound is `high`, from 0."""
    if not is_integer(dtype := as_dtype(dtype)):
        raise dtype_error("random.integer", f"{dtype} is no integer", "use ops.random.uniform")
    low, high = as_shape([0, low] if high is None else [low, high])
    first, last = as_tensor(low, dtype), as_tensor(high - 1, dtype)
    if isinstance(count := high - low, int) and count < 1:
        raise usage_error("random.range", f"no integer lies in [{low}, {high})", "raise high")
    if not isinstance(count, int):
        first.graph.require(1, "<=", count, "there must be an integer to draw")
    span = converted(last, "uint64") - converted(first, "uint64") + 1
    bits = randomness.bits(randomness.fresh_stream(), as_shape(size))
    return converted(bits % span, dtype) + converted(first, dtype)


def _parameters(
    a: Operand, b: Operand, size: ShapeLike | None, dtype: DTypeLike | None
) -> tuple[Tensor, Tensor]:
    """Both, with the result's shape and dtype."""
    given = [value.dtype for value in (a, b) if isinstance(value, Tensor)]
    default = given[0] if given else "float32"
    dtype = as_dtype(default if dtype is None else dtype)
    if not is_float(dtype):
        raise dtype_error("random.float", f"{dtype} is not a float", "use ops.random.integers")
    first, second = (converted(as_tensor(value, dtype), dtype) for value in (a, b))
    shape = broadcast_shapes(first.shape, second.shape) if size is None else as_shape(size)
    return stretched(first, shape), stretched(second, shape)


def _scaled(
    draw: Callable[[Tensor, Shape, DType], Tensor],
    offset: Tensor,
    other: Tensor,
    factor: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    wide = as_dtype("float32") if is_half(offset.dtype) else offset.dtype
    a, b = converted(offset, wide), converted(other, wide)
    unit = draw(randomness.fresh_stream(), a.shape, wide)
    return converted(a + unit * factor(a, b), offset.dtype)
