"""Moves scales and zero points out of a product, which is then one of bytes, summed in int32.

Over a depth of K, the sum of (a - x)(w - y) is that of aw, less x times the sum of w, less y times
the sum of a - x. For a constant weight the second term is a constant, and the third is usually 0.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet, reference
from rabbet_dialect.types import element_type
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import VIEWS, Array, Node
from rabbet_lowering.graph.rules import rule
from rabbet_lowering.graph.scalings import with_other_sign
from rabbet_runtime.extent import Extent, product

_BYTES = ("int8", "uint8")
_DEEPEST = (2**31 - 1) // 255**2  # for a sum that stands for a float one, and so must not wrap
_WORD = 4  # bytes that an instruction multiplies together


@dataclass(frozen=True)
class _Factor:
    values: Node
    scale: Node | None = None
    zero: Node | None = None

    @staticmethod
    def of(x: Node, depth_axes: range) -> _Factor | None:
        """None unless `x` is made of bytes, with one scale for each row or column."""
        if x.kind == "cast" and x.dtype == "int32" and x.input.dtype in _BYTES:
            return _Factor(x.input)
        is_rounded = x.kind == "cast" and x.is_float and x.input.dtype == "float32"
        x = x.input if is_rounded and x.dtype != "float64" else x
        if x.kind != "dequantize":
            return None
        values, scale, *zero = x.operands
        is_float8 = values.is_float and all(each.splat == 0 for each in zero)
        counts = enumerate(zip(scale.shape, values.shape, strict=False))
        is_outside = all(n == 1 or (n == full and i not in depth_axes) for i, (n, full) in counts)
        if not is_outside or not (values.dtype in _BYTES or is_float8):
            return None
        return _Factor(values, scale, *zero[: not is_float8])


@rule("matmul", "conv")
def _product_of_bytes(b: Builder, node: Node) -> Node | None:
    lhs, rhs = node.operands
    if lhs.kind not in ("dequantize", "cast") or "accumulator" in node.attributes:
        return None
    is_conv = node.kind == "conv"
    summed = range(1, rhs.rank) if is_conv else range(rhs.rank - 2, rhs.rank - 1)
    left = _Factor.of(lhs, range(0 if is_conv else lhs.rank - 1, lhs.rank))
    right, depth = _Factor.of(rhs, summed), product(rhs.shape[axis] for axis in summed)
    if left is None or right is None or left.values.is_float != right.values.is_float:
        return None
    may_wrap = not (isinstance(depth, int) and depth <= _DEEPEST)
    if 0 in (depth, node.size) or (node.is_float and not left.values.is_float and may_wrap):
        return None
    return _Product(b, node, summed, depth).of(left, right)


@dataclass(frozen=True)
class _Product:
    b: Builder
    node: Node
    summed: range  # the right operand's axes
    depth: Extent

    def of(self, left: _Factor, right: _Factor) -> Node:
        b, node = self.b, self.node
        if right.values.dtype == "uint8" and right.values.through_moves.kind == "constant":
            zero = right.zero or b.full((), 0, "uint8")
            values, zero = with_other_sign(b, right.values), with_other_sign(b, zero)
            right = replace(right, values=values, zero=zero)
        total = self._multiplied(left, right.values)
        if left.zero is not None:
            total = b.apply(
                "sub", total, self._times(self._by_row(left.zero), self._sums(right.values))
            )
        if right.zero is not None:
            sums = self._row_sums(left, right.values)
            total = b.apply("sub", total, self._times(self._by_column(right.zero), sums))
        dtype = "float32" if node.is_float else "int32"
        scales = [
            b.cast(spread(factor.scale), dtype)
            for factor, spread in ((left, self._by_row), (right, self._by_column))
            if factor.scale is not None
        ]
        total = b.cast(total, dtype)
        if scales:
            scale = self._times(*scales) if len(scales) == 2 else b.broadcast(scales[0], node.shape)
            total = b.apply("mul", total, scale)
        return b.cast(total, node.dtype)

    def _multiplied(self, left: _Factor, weight: Node) -> Node:
        """A constant weight's depth is padded to whole words, as an image's three channels are."""
        b, x = self.b, left.values
        accumulator = ir.TypeAttr.get(element_type("float32" if x.is_float else "int32"))
        axis, extent = self.summed[0], weight.shape[self.summed[0]]
        is_dense = self.node.kind == "matmul" or self.node.integer("groups") == 1
        missing = -extent % _WORD if is_dense and isinstance(extent, int) else 0
        if missing and (array := _elements(weight)) is not None:
            widths = [(0, missing * (i == axis)) for i in range(weight.rank)]
            weight = b.constant(np.pad(array, widths))
            channel = 1 if self.node.kind == "conv" and not self._is_last else x.rank - 1
            # Any value would do. This one lets it merge with the padding of an image.
            value = x.operands[1] if x.kind == "pad" else b.full((), 0, x.dtype)
            high = [missing * (i == channel) for i in range(x.rank)]
            x = b.pad(x, value, [0] * x.rank, high, [0] * x.rank)
        return b.rebuild(self.node, x, weight, accumulator=accumulator)

    def _sums(self, weight: Node) -> Node:
        """Of each column of the right operand."""
        b, axes = self.b, tuple(self.summed)
        shape = [1 if axis in axes else extent for axis, extent in enumerate(weight.shape)]
        if (array := _elements(weight)) is None:
            sums = b.create(rabbet.ReduceOp, b.cast(weight, "int32"), kind="sum", axes=axes)
        else:
            sums = b.constant(array.sum(axes, np.int32))
        return self._by_column(b.reshape(sums, shape))

    def _row_sums(self, left: _Factor, weight: Node) -> Node:
        """Of the left operand less its zero point, over all that each element's sum takes in."""
        b, shape = self.b, list(weight.shape)
        if self.node.kind == "matmul" or self.node.integer("groups") == 1:
            shape[-1 if self.node.kind == "matmul" else 0] = 1
        sums = self._multiplied(left, b.full(shape, 1, "int8"))
        if left.zero is None:
            return sums
        zero = b.cast(self._by_row(left.zero), "int32")
        depth = b.cast(b.create(rabbet.ExtentOp, value=self.depth), "int32")
        excess = b.apply("mul", zero, b.broadcast(depth, zero.shape))
        return b.apply("sub", sums, b.broadcast(excess, sums.shape))

    def _times(self, x: Node, y: Node) -> Node:
        """Two tensors that broadcast to the result. Bytes are multiplied in int32."""
        b = self.b
        x, y = (each if each.is_float else b.cast(each, "int32") for each in (x, y))
        return b.apply("mul", b.broadcast(x, self.node.shape), b.broadcast(y, self.node.shape))

    def _by_row(self, parameter: Node) -> Node:
        return self.b.reshape(parameter, ()) if parameter.size == 1 else parameter

    def _by_column(self, parameter: Node) -> Node:
        if self.node.kind == "matmul":
            return parameter
        after = 0 if self._is_last else self.node.rank - 2
        return self.b.reshape(parameter, (parameter.size, *[1] * after))

    @property
    def _is_last(self) -> bool:
        return self.node.flag("channels_last")


@rule("quantize")
def _requantised_product(b: Builder, node: Node) -> Node | None:
    """The constant scale and bias of an integer product take in the division."""
    x, scale, zero = node.operands
    if scale.splat is None or scale.splat == 1 or not 2.0**-40 < scale.splat < 2.0**40:
        return None
    steps: list[Node] = []
    while x.kind in ("add", "max", "mul") and x.only_user and len(steps) < 3:
        if x.operands[1].unbroadcast.kind != "constant" or (steps and steps[-1].kind == "mul"):
            return None
        steps.append(x)
        x = x.input
    total = x.input if x.kind == "cast" else x
    while total.kind == "sub":
        total = total.input
    if not steps or steps[-1].kind != "mul" or "accumulator" not in total.attributes:
        return None
    for step in reversed(steps):
        x = b.rebuild(step, x, b.apply("div", step.operands[1], b.full_like(x, scale.splat)))
    return b.rebuild(node, x, b.full_like(scale, 1), zero)


def _elements(x: Node, steps: int = 8) -> Array | None:
    """Of a constant, under views and a change of sign that have not been folded."""
    if x.kind == "constant" or not isinstance(x.size, int):
        return x.array
    if x.kind not in VIEWS | {"xor", "bitcast"} or not steps:
        return None
    operands = [_elements(operand, steps - 1) for operand in x.operands]
    if any(operand is None for operand in operands) or (x.kind == "slice" and not _is_fixed(x)):
        return None
    return reference.evaluate(x.op, cast(list[Array], operands))[0]


def _is_fixed(slice_: Node) -> bool:
    return all(isinstance(start, int) for start in slice_.extents("starts"))
