"""Products of 16-bit integers, two steps of the reduction at a time.

x86 multiplies pairs of them and adds each pair's products in one instruction. A pair travels as one
32-bit element, so tiles and panels see an ordinary product of half the depth.
"""

from __future__ import annotations

from rabbet_lowering.cpu.tiles import Source
from rabbet_lowering.emit.scalar import Val, create, shuffle
from rabbet_lowering.kernel.body import producer, uncast, yielded
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent

_NARROW = {("arith.extsi", "i8"), ("arith.extsi", "i16"), ("arith.extui", "i8")}


def can_pair(contraction: Contraction, lanes: int) -> bool:
    is_even = contraction.depth[-1] % (2 * lanes) == 0
    anchor = contraction.anchor
    return anchor.element == "i32" and is_even and all(map(_fits_16_bits, anchor.operands))


def _fits_16_bits(tensor: Tensor) -> bool:
    while tensor.role is Role.VIEW and tensor.sources:
        tensor = tensor.sources[0]
    if tensor.role is not Role.MAP:
        return False
    last = producer(uncast(yielded(tensor.body)[0]))
    return last is not None and any((last.name, str(x.type)) in _NARROW for x in last.operands)


def paired_rows(source: Source) -> Source:
    """The left operand in pairs, for lanes that run along the reduction."""

    def read(row: Extent, at: Index, lanes: Lanes) -> Val:
        both = Lanes(2 * lanes.width)
        steps = source(row, (*at[:-1], 2 * (at[-1] - lanes.lane) + both.lane), both)
        return _regrouped(steps.broadcast(both.width).convert("trunci", "i16"), "i32", lanes.width)

    return read


def paired_columns(source: Source) -> Source:
    """The right operand in pairs, for lanes that run along the columns."""

    def read(column: Extent, at: Index, lanes: Lanes) -> Val:
        first, second = (source(column, (*at[:-1], 2 * at[-1] + k), lanes) for k in (0, 1))
        return (first & 0xFFFF) | (second << 16)

    return read


def multiply_add_pairs(a: Val, b: Val, total: Val) -> Val:
    """Spelled in the form that LLVM turns into `pmaddwd`."""
    steps = 2 * total.lanes
    x, y = (_regrouped(v, "i16", steps).convert("extsi", "i32") for v in (a, b))
    products = x * y
    first, second = (shuffle(products, products, range(k, steps, 2)) for k in (0, 1))
    return total + (first + second)


def _regrouped(vector: Val, element: str, lanes: int) -> Val:
    return create("vector.bitcast", [vector.ir], element, lanes)
