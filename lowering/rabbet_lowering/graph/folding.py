"""Constant folding through the reference interpreter, where it makes the program no larger."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import cast

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet, reference
from rabbet_dialect.constants import to_attribute
from rabbet_dialect.types import numpy_dtype
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import ELEMENTWISE, SCALINGS, VIEWS, Array, Node
from rabbet_lowering.graph.rules import Rule, rule
from rabbet_runtime.errors import InputError
from rabbet_runtime.extent import symbols

# A result of at most this many elements is always worth folding.
SMALL = 1 << 16
# Folded constants live as long as the context, intermediate ones too, so their total is bounded.
_BUDGET_BYTES = 1 << 30
# Multiply-adds and the like that the interpreter may spend on one op.
_MAX_WORK = 1 << 28
_MAX_BROADCAST = 1 << 22

_CONTRACTIONS = frozenset({"matmul", "conv", "pool", "attention"})
_REARRANGEMENTS = frozenset({"reshape", "transpose", "slice", "reverse", "pad"})
# A broadcast constant stays one: that is how splats and biases stay small.
_FOLDED = (
    *(ELEMENTWISE | _CONTRACTIONS | _REARRANGEMENTS),
    *("iota", "concat", "gather", "scatter", "quantize", "dequantize"),
    *("reduce", "arg_reduce", "scan", "compact", "softmax", "normalize"),
)
_MAX_REARRANGEMENTS, _MAX_GROWTH = 12, 8


class Folder:
    """The rules that compute new constants, within one budget."""

    def __init__(self) -> None:
        self._bytes_left = _BUDGET_BYTES
        # Two resources never merge, so the same computation must give the same one.
        self._results: dict[Hashable, ir.Attribute] = {}

    def rules(self) -> dict[str, list[Rule]]:
        rules: dict[str, list[Rule]] = {kind: [self._fold] for kind in _FOLDED}
        return rules | {"conv": [self._regrouped_weight, self._fold]}

    def _fold(self, b: Builder, node: Node) -> Node | None:
        if any(operand.unbroadcast.kind != "constant" for operand in node.operands):
            return None
        operands = _constant_operands(node)
        if operands is None or not _is_static(node) or not _is_worth_folding(node, operands):
            return None
        sources = [(x.unbroadcast.op.attributes["value"], x.shape) for x in node.operands]
        key = (_form(node), *sources)
        try:
            return self._constant(b, node, key, lambda: reference.evaluate(node.op, operands)[0])
        except InputError:
            return None  # An index is out of range: an error only if the op is reached.

    def _regrouped_weight(self, b: Builder, node: Node) -> Node | None:
        """Packing needs even strides, which a reshape of a rearranged constant need not leave."""
        image, weight = node.operands
        chain = [weight]
        while chain[-1].kind in _REARRANGEMENTS | {"cast"} and len(chain) <= _MAX_REARRANGEMENTS:
            chain.append(chain[-1].input)
        *steps, source = chain
        moves = sum(step.kind != "cast" for step in steps)
        if weight.kind != "reshape" or moves < 2 or (stored := source.array) is None:
            return None
        fills = [fill for step in steps for fill in step.operands[1:]]
        if any(fill.kind != "constant" for fill in fills) or not all(
            _is_static(step) and _byte_size(step) <= _MAX_GROWTH * stored.nbytes for step in steps
        ):
            return None

        def compute() -> Array:
            array = stored
            for step in reversed(steps):
                fill = cast(list[Array], [operand.array for operand in step.operands[1:]])
                [array] = reference.evaluate(step.op, [array, *fill])
            return array

        constant = self._constant(b, weight, tuple(map(_form, chain + fills)), compute)
        return None if constant is None else b.rebuild(node, image, constant)

    def _constant(
        self, b: Builder, node: Node, key: Hashable, compute: Callable[[], Array]
    ) -> Node | None:
        """The constant that stands for `node`, if there is room for it."""
        if key not in self._results:
            if (size := _byte_size(node)) > self._bytes_left:
                return None
            self._results[key] = to_attribute(compute())
            self._bytes_left -= size
        return b.create(rabbet.ConstantOp, value=self._results[key])


def _form(node: Node) -> Hashable:
    return (node.kind, *node.op.attributes.items())


def _constant_operands(node: Node) -> list[Array] | None:
    arrays, stored = [], 0
    for operand in node.operands:
        array = operand.unbroadcast.array
        if array is None or not all(isinstance(extent, int) for extent in operand.shape):
            return None
        stored = max(stored, array.size)
        arrays.append(np.broadcast_to(array, cast(tuple[int, ...], operand.shape)))
    # The interpreter may well copy a broadcast operand.
    return arrays if all(array.size <= max(stored, _MAX_BROADCAST) for array in arrays) else None


def _is_static(node: Node) -> bool:
    match node.kind:
        case "slice":
            extents = node.extents("starts") + node.shape
        case "pad":
            extents = node.extents("low") + node.shape
        case "attention" if "causal_offset" in node.op.attributes:
            extents = (node.extent("causal_offset"), *node.shape)
        case _:
            extents = node.shape
    return not any(map(symbols, extents))


def _byte_size(node: Node) -> int:
    size = node.size
    assert isinstance(size, int)
    return (
        -(-size // 2) if node.dtype.endswith("int4") else size * numpy_dtype(node.element).itemsize
    )


def _is_worth_folding(node: Node, operands: list[Array]) -> bool:
    size = node.size
    assert isinstance(size, int)
    if node.kind in _CONTRACTIONS:
        return size <= SMALL and size * max(array.size for array in operands) <= _MAX_WORK
    if node.kind == "dequantize" and node.rank > 1:  # A product wants the integers.
        return False
    if size <= SMALL:
        return True
    # Kernels read a weight through its views and widening casts, and pack it themselves.
    if node.kind in VIEWS:
        return False
    stored = [_byte_size(operand.unbroadcast) for operand in node.operands]
    limit = max(stored) if node.kind in ELEMENTWISE | SCALINGS else sum(stored)
    return _byte_size(node) <= limit


@rule("constant")
def _splat_as_broadcast(b: Builder, node: Node) -> Node | None:
    """All splats take one form, a broadcast scalar, which the rules for broadcasts keep small."""
    is_inline = isinstance(node.op.attributes["value"], ir.DenseElementsAttr)
    array = node.array if node.rank and (is_inline or cast(int, node.size) <= SMALL) else None
    if array is None or array.size == 0 or not _is_splat(array):
        return None
    return b.broadcast(b.constant(np.array(array[(0,) * array.ndim])), node.shape)


def _is_splat(array: Array) -> bool:
    if not any(array.strides):
        return True
    if array.size > SMALL:
        return False
    # By bits, so that 0.0 and -0.0 differ.
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    return bool(bits[0] == bits[-1] and (bits == bits[0]).all())
