"""Between floats and the small integers that stand for them."""

from __future__ import annotations

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.operands import aligned, along, as_tensor, widened
from rabbet._graph.shapes import as_integer
from rabbet._graph.tensor import Operand, Tensor


@operation
def dequantize(
    x: Tensor, scale: Operand, zero_point: Operand | None = None, *, block: int | None = None
) -> Tensor:
    """`(x - zero_point) * scale` in float32, for small integers or 8-bit floats.

    The two broadcast to `x`. Along any axis they may instead have one entry for each `block`.
    """
    zero = as_tensor(0 if zero_point is None else zero_point, x.dtype)
    scale, zero = _for_rank(x, as_tensor(scale, "float32"), zero)
    return prim.dequantize(x, scale, None if zero_point is None else zero, _length(block))


@operation
def quantize(x: Tensor, scale: Operand, zero_point: Operand, *, block: int | None = None) -> Tensor:
    """`round(x / scale) + zero_point`, clamped to the integer dtype of `zero_point`.

    A Python number is a uint8. Shapes and `block` are as for `dequantize`.
    """
    parameters = widened(as_tensor(scale, "float32")), as_tensor(zero_point, "uint8")
    return prim.quantize(widened(x), *_for_rank(x, *parameters), _length(block))


def _for_rank(x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    scale, zero = (
        along(each, x.ndim - each.ndim, x.ndim) if 0 < each.ndim < x.ndim else each
        for each in aligned(*parameters)
    )
    return scale, zero


def _length(block: int | None) -> int | None:
    return None if block is None else as_integer(block, "block")
