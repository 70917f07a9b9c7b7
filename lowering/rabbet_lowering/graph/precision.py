"""Converts a float32 graph to a half precision, for the tensor cores.

Contractions read and write halves, and so do the ops that cannot make much of their rounding:
those that move, add or choose. All other arithmetic stays float32, between casts that fuse into
it. That covers normalisation and softmax however they are spelled.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.half_factors import half_of_factors
from rabbet_lowering.graph.node import VIEWS, Node
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.traversal import find_nodes
from rabbet_lowering.module_state import allows_tf32
from rabbet_lowering.passes import Pass, register

Precision = Literal["float32", "tf32", "float16", "bfloat16"]

_ANCHORS = frozenset({"matmul", "conv", "attention"})
_MOVES = VIEWS | {"pad", "concat", "gather"}
_TOLERANT = frozenset({"add", "sub", "neg", "abs", "max", "min", "select", "pool"})

# The smallest normal and the largest finite value.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, (2 - 2.0**-7) * 2.0**127)}


@register
@dataclass(frozen=True)
class SetPrecision(Pass):
    """Run float32 contractions, and store the tensors between them, in float16 or bfloat16.

    Inputs and outputs keep their types. "float32" and "tf32" leave the graph as it is, and the
    second adds `rabbet.allow_tf32` to its module.
    """

    name: ClassVar[str] = "rabbet-set-precision"
    is_function_pass: ClassVar[bool] = True
    precision: Precision = "float32"

    def run(self, module: ir.Module) -> None:
        if self.precision == "tf32" and not allows_tf32(module):
            rabbet.AllowTf32Op(ip=ir.InsertionPoint.at_block_begin(module.body))
        if self.precision not in _RANGES:
            return
        nodes = find_nodes(module, _ANCHORS | _MOVES | _TOLERANT)
        wide = [node for node in nodes if node.dtype == "float32" and not half_of_factors(node)]
        _Narrowing(self.precision).convert(wide)
        Simplify().run(module)


def _is_anchor(node: Node) -> bool:
    # An outer product gains nothing, and often makes the angles of a rotary embedding.
    return node.kind in _ANCHORS and not (node.kind == "matmul" and node.input.shape[-1] == 1)


def _scaled_and_biased(node: Node) -> Node:
    """What a product is once it has its constant scale and bias, and so may be rounded."""
    is_product = node.kind in ("matmul", "conv")
    while is_product and (user := node.only_user) and user.kind in ("mul", "div", "add", "sub"):
        if all(x.unbroadcast.kind != "constant" for x in user.operands):
            break
        node = user
    return node


def _data(node: Node) -> list[Node]:
    return [operand for operand in node.operands if operand.dtype == "float32"]


def _read_by_anchors(nodes: list[Node]) -> set[Node]:
    """The values that an anchor reads, directly or through ops that only move them."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if _is_anchor(node):
            found.update(node.operands[:3])  # An attention's bias stays float32.
        elif node.kind in _MOVES and node in found:
            found.update(_data(node))
    return found


class _Narrowing:
    def __init__(self, dtype: str) -> None:
        self._dtype = dtype
        self._smallest, self._largest = _RANGES[dtype]
        self._halves: dict[Node, Node] = {}

    def convert(self, nodes: list[Node]) -> None:
        """Redo ops in half precision. What still wants float32 reads the half through a cast."""
        stored_as_half = _read_by_anchors(nodes)
        for node in nodes:
            leads = _is_anchor(node) or (node.kind in _MOVES and node in stored_as_half)
            if leads or self._can_follow_operands(node, stored_as_half):
                b = Builder(node.op)
                operands = [self._operand(b, node, i, x) for i, x in enumerate(node.operands)]
                if (last := _scaled_and_biased(node)) == node:
                    half = b.rebuild(node, *operands)
                else:
                    for position, x in enumerate(operands):
                        node.op.operands[position] = b.cast(x, "float32").value
                    b = Builder(last.op)
                    half = b.cast(b.rebuild(last, *last.operands), self._dtype)
                wide = b.cast(half, "float32")
                last.value.replace_all_uses_with(wide.value)
                self._halves[wide] = half

    def _can_follow_operands(self, node: Node, stored_as_half: set[Node]) -> bool:
        if node.kind == "matmul" or (node.kind == "pool" and node.text("kind") == "sum"):
            return False
        data = _data(node)
        wide = [x for x in data if x not in self._halves]
        return len(wide) < len(data) and all(
            self._is_fitting_constant(x) or (x in stored_as_half and x.unbroadcast.array is None)
            for x in wide
        )

    def _is_fitting_constant(self, x: Node) -> bool:
        array = x.unbroadcast.array
        if array is None:
            return False
        peak = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
        return peak == 0 or self._smallest <= peak <= self._largest

    def _operand(self, b: Builder, node: Node, position: int, x: Node) -> Node:
        if x.dtype != "float32":
            return x
        if x in self._halves:
            return self._halves[x]
        if node.kind == "attention" and position == 3:
            return x
        return b.cast(self._clamped(b, x) if self._overflows(x) else x, self._dtype)

    def _overflows(self, x: Node) -> bool:
        array = x.unbroadcast.array
        if array is None or array.size == 0:
            return False
        return bool(array.max() > self._largest or array.min() < -self._largest)

    def _clamped(self, b: Builder, x: Node) -> Node:
        """Keep finite values finite: a row masked by huge numbers has a softmax, by -inf none."""
        low, high = b.full_like(x, -self._largest), b.full_like(x, self._largest)
        is_finite = b.compare("lt", b.apply("abs", x), b.full_like(x, math.inf))
        return b.apply("select", is_finite, b.apply("min", b.apply("max", x, low), high), x)
