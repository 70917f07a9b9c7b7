"""Builds the ops that replace a matched one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.constants import to_attribute
from rabbet_dialect.types import element_type, numpy_dtype
from rabbet_lowering.graph.conditions import Facts
from rabbet_lowering.graph.node import Array, Node
from rabbet_runtime.extent import Extent

# The dialect's rules on the values of extents. An op that breaks any other was built wrongly.
_LIMITS = re.compile(r"\[(\w+\.([a-z]+-)?limit|slice\.bounds|pad\.amounts|op\.negative-extent)\]")


class Builder:
    """Inserts ops in front of `anchor`, at its location unless `location` is set.

    With `checks_bounds`, each gets its requirements at once, before anything can rewrite it.
    """

    def __init__(self, anchor: ir.OpView, checks_bounds: bool = False) -> None:
        self._anchor = anchor
        self._checks_bounds = checks_bounds
        self.location: ir.Location | None = None

    def create(self, op_class: Callable[..., Any], *operands: Any, **attributes: Any) -> Node:
        values = [_unwrapped(operand) for operand in operands]
        return self._finished(op_class(*values, **attributes, **self._place()))

    def fits(self, op_class: Callable[..., Any], *operands: Any, **attributes: Any) -> bool:
        """Whether the dialect allows the extents of this op, which is not built.

        An op that stands for two can pass a limit that neither did, or show that a bound which was
        left to run time must fail.
        """
        try:
            op_class(*map(_unwrapped, operands), **attributes, ip=False).erase()
        except ir.MLIRError as error:
            if not _LIMITS.search(str(error)):
                raise
            return False
        return True

    def can_slice(
        self, x: Node, starts: Sequence[Extent], sizes: Sequence[Extent], strides: Sequence[int]
    ) -> bool:
        return self.fits(
            rabbet.SliceOp, x, starts=tuple(starts), sizes=tuple(sizes), strides=tuple(strides)
        )

    def rebuild(self, node: Node, *operands: Node, **changes: ir.Attribute) -> Node:
        """The op of `node` on other operands, with its attributes but for `changes`."""
        attributes = dict(node.op.attributes.items()) | changes
        return self._generic(node.kind, operands, attributes)

    def apply(self, kind: str, *operands: Node) -> Node:
        """An op that has no attributes."""
        return self._generic(kind, operands, {})

    def constant(self, array: Array) -> Node:
        return self.create(rabbet.ConstantOp, value=to_attribute(array))

    def full(self, shape: Sequence[Extent], value: float, dtype: str) -> Node:
        scalar = np.array(value, numpy_dtype(element_type(dtype)))
        return self.broadcast(self.constant(scalar), shape)

    def full_like(self, node: Node, value: float) -> Node:
        return self.full(node.shape, value, node.dtype)

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.create(rabbet.CastOp, x, dtype=element_type(dtype))

    def bitcast(self, x: Node, dtype: str) -> Node:
        return self.create(rabbet.BitcastOp, x, dtype=element_type(dtype))

    def compare(self, predicate: str, lhs: Node, rhs: Node) -> Node:
        return self.create(rabbet.CompareOp, lhs, rhs, predicate=predicate)

    def broadcast(self, x: Node, shape: Sequence[Extent]) -> Node:
        shape = tuple(shape)
        return x if x.shape == shape else self.create(rabbet.BroadcastOp, x, shape=shape)

    def reshape(self, x: Node, shape: Sequence[Extent]) -> Node:
        shape = tuple(shape)
        return x if x.shape == shape else self.create(rabbet.ReshapeOp, x, shape=shape)

    def transpose(self, x: Node, permutation: Sequence[int]) -> Node:
        if list(permutation) == sorted(permutation):
            return x
        return self.create(rabbet.TransposeOp, x, permutation=tuple(permutation))

    def swap_last_axes(self, x: Node) -> Node:
        return self.transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))

    def slice(
        self, x: Node, starts: Sequence[Extent], sizes: Sequence[Extent], strides: Sequence[int]
    ) -> Node:
        return self.create(
            rabbet.SliceOp, x, starts=tuple(starts), sizes=tuple(sizes), strides=tuple(strides)
        )

    def slice_axis(self, x: Node, axis: int, start: Extent, size: Extent, stride: int = 1) -> Node:
        return self.slice(x, *along_axis(x, axis, start, size, stride))

    def pad(
        self,
        x: Node,
        value: Node,
        low: Sequence[Extent],
        high: Sequence[Extent],
        interior: Sequence[int],
    ) -> Node:
        return self.create(
            rabbet.PadOp, x, value, low=tuple(low), high=tuple(high), interior=tuple(interior)
        )

    def concat(self, pieces: Sequence[Node], axis: int) -> Node:
        return self.create(rabbet.ConcatOp, list(pieces), axis=axis)

    def _generic(self, kind: str, operands: Sequence[Node], attributes: dict[str, Any]) -> Node:
        op = ir.Operation.create(
            f"rabbet.{kind}",
            operands=[operand.value for operand in operands],
            attributes=attributes,
            infer_type=True,
            **self._place(),
        )
        return self._finished(op.opview)

    def _place(self) -> dict[str, Any]:
        return {
            "loc": self.location or self._anchor.location,
            "ip": ir.InsertionPoint(self._anchor),
        }

    def _finished(self, op: ir.OpView) -> Node:
        node = Node(op.result, op)
        if self._checks_bounds:
            Facts().guard(node)
        return node


def along_axis(
    x: Node, axis: int, start: Extent, size: Extent, stride: int
) -> tuple[list[Extent], list[Extent], list[int]]:
    """The starts, sizes and strides of a slice that takes all of the other axes."""
    starts: list[Extent] = [0] * x.rank
    sizes, strides = list(x.shape), [1] * x.rank
    starts[axis], sizes[axis], strides[axis] = start, size, stride
    return starts, sizes, strides


def _unwrapped(operand: Node | list[Node]) -> Any:
    return operand.value if isinstance(operand, Node) else [node.value for node in operand]
