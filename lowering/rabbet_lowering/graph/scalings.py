"""Rules that keep a quantised tensor narrow: whatever only moves it comes before `dequantize`."""

from __future__ import annotations

import math

from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.rules import rule

_OTHER_SIGN = {"int8": "uint8", "uint8": "int8"}


@rule("reshape", "transpose", "slice", "reverse", "pad", "gather")
def _moved_first(b: Builder, node: Node) -> Node | None:
    """A rounding to half precision in between goes along."""
    rounded = node.input.kind == "cast" and node.is_float
    x = node.input.input if rounded else node.input
    if x.kind != "dequantize" or (rounded and not x.is_float):
        return None
    (values, *parameters), others = x.operands, node.operands[1:]
    if node.kind == "pad":
        if not _pads_with_zero_point(node, parameters[0]):
            return None
        others = parameters[1:] or [b.full((), 0, values.dtype)]
    elif parameters[0].rank:
        if not _can_move_parameters(node, values, parameters[0]):
            return None
        parameters = [_moved_parameter(b, node, each) for each in parameters]
    return b.cast(b.rebuild(x, b.rebuild(node, values, *others), *parameters), node.dtype)


def _pads_with_zero_point(pad: Node, scale: Node) -> bool:
    """That needs a positive and finite scale. With any other, a convolution has none to lose."""
    value = pad.operands[1].splat
    if value != 0 or math.copysign(1, value) < 0 or scale.rank:
        return False
    is_convolved = all(op.operation.name == "rabbet.conv" for op in pad.users)
    return is_convolved or 0 < (scale.splat or 0) < math.inf


def _can_move_parameters(node: Node, values: Node, scale: Node) -> bool:
    if node.kind != "gather":
        return node.kind == "transpose"
    is_of_rows = node.integer("batch_dims") == 0 and len(node.operands) == 2
    return is_of_rows and scale.shape[0] in (1, values.shape[0])


def _moved_parameter(b: Builder, node: Node, parameter: Node) -> Node:
    if node.kind == "gather" and parameter.shape[0] == 1:
        return b.reshape(parameter, (1,) * node.operands[1].rank + parameter.shape[1:])
    return b.rebuild(node, parameter, *node.operands[1:])


@rule("dequantize")
def _plain_parameters(b: Builder, node: Node) -> Node | None:
    values, scale, *zero = node.operands
    if zero and zero[0].splat == 0 and not zero[0].is_float:
        return b.rebuild(node, values, scale)
    if scale.rank and all(x.unbroadcast.size == 1 for x in (scale, *zero)):
        return b.rebuild(node, values, *(b.reshape(x.unbroadcast, ()) for x in (scale, *zero)))
    return None


@rule("dequantize")
def _unsigned_activations(b: Builder, node: Node) -> Node | None:
    """Most dot products want them so, and padding after a ReLU is then a byte of zero."""
    values, scale, *zero = node.operands
    if (
        values.dtype != "int8"
        or scale.rank
        or values.through_moves.kind in ("constant", "argument")
    ):
        return None
    zero = zero or [b.full((), 0, "int8")]
    return b.rebuild(node, with_other_sign(b, values), scale, with_other_sign(b, zero[0]))


def with_other_sign(b: Builder, x: Node) -> Node:
    """Bytes as the other type of byte, and 128 further up or down. It is done before any moves."""
    moves = x.moves
    dtype, source = _OTHER_SIGN[x.dtype], x.through_moves

    def flipped(y: Node) -> Node:
        if y.kind == "quantize":
            return b.rebuild(y, *y.operands[:2], flipped(y.operands[2]))
        top_bit = b.full_like(y, 128 if y.dtype == "uint8" else -128)
        return b.bitcast(b.apply("xor", y, top_bit), dtype)

    result = flipped(source)
    for move in reversed(moves):
        others = move.operands[1:]
        result = b.rebuild(move, result, *(map(flipped, others) if move.kind == "pad" else others))
    return result
