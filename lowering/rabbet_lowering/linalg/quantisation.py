"""Quantising and dequantising: one elementwise op, on scales that views spread over the tensor."""

from __future__ import annotations

from rabbet_dialect.types import tensor_type
from rabbet_lowering.emit.scalar import Val, apply, bits, constant, is_float, select
from rabbet_lowering.graph.node import Node
from rabbet_lowering.linalg.movement import indexed, read
from rabbet_lowering.linalg.numbers import convert, integer_range
from rabbet_lowering.linalg.rewriter import Rewriter, Tensor, converts, element_of

# Adding this to a float32 of less than 2^22 rounds it to even, and leaves it in the low bits.
_ROUNDER = 1.5 * 2**23


def _operands(r: Rewriter, node: Node) -> list[Tensor]:
    x, *parameters = node.operands
    return [x.value, *(_spread(r, node, parameter) for parameter in parameters)]


def _spread(r: Rewriter, node: Node, parameter: Node) -> Tensor:
    """The scale or the zero point of each element."""
    counts = parameter.shape
    if counts == node.shape:
        return parameter.value
    if all(count in (1, extent) for count, extent in zip(counts, node.shape, strict=False)):
        return r.broadcast(parameter.value, node.shape)

    def position(at: Val, axis: int) -> Val:
        if counts[axis] == node.shape[axis]:
            return at
        if counts[axis] == 1:
            return constant(0, "index")
        return apply("arith.divui", at, node.integer("block"))

    def body(at: list[Val]) -> Val:
        return read(parameter.value, list(map(position, at, range(node.rank))))

    return indexed(r, tensor_type(node.shape, parameter.element), body)


@converts("dequantize")
def _dequantize(r: Rewriter, node: Node) -> Tensor:
    stored, scales = (element_of(x.value) for x in node.operands[:2])
    result = element_of(node.value)
    exact = result if is_float(stored) or bits(stored) > 16 else "i32"

    def body(x: Val, scale: Val, zero: Val | None = None) -> Val:
        steps = convert(x, stored, exact)
        if zero is not None:
            steps -= convert(zero, stored, exact)
        return convert(steps, exact, result) * convert(scale, scales, result)

    return r.elementwise(body, _operands(r, node), result)


@converts("quantize")
def _quantize(r: Rewriter, node: Node) -> Tensor:
    stored = element_of(node.value)

    def body(x: Val, scale: Val, zero: Val) -> Val:
        low, high = (end - convert(zero, stored, "f32") for end in integer_range(stored))
        steps = x / scale
        steps = select(steps > low, steps, low)
        steps = select(steps < high, steps, high)
        rounded = (steps + _ROUNDER).convert("bitcast", "i32")
        return (rounded + convert(zero, stored, "i32")).convert("trunci", zero.element)

    return r.elementwise(body, _operands(r, node), stored)
