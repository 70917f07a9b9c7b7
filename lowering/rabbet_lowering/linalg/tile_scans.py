"""A scan of a tile becomes a loop of the kernel's own, since it cannot have a launch."""

from __future__ import annotations

from typing import Any

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.types import buffer_type, element_type, tensor_type
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node
from rabbet_lowering.linalg.reductions import COMBINERS, identity_of
from rabbet_lowering.linalg.rewriter import element_of
from rabbet_runtime.extent import symbol


def expand_scan(node: Node, start: str, size: str) -> None:
    """Replace a `rabbet.scan`. `start` and `size` are unused names, for the loop's symbols."""
    b, axis, kind = Builder(node.op), node.integer("axis"), node.text("kind")
    dtype = "float32" if node.dtype in ("float16", "bfloat16") else node.dtype
    origin, strides = [0] * node.rank, [1] * node.rank
    shape = (*node.shape[:axis], 1, *node.shape[axis + 1 :])
    place = [*origin[:axis], symbol(start), *origin[axis + 1 :]]
    whole, line = (tensor_type(each, element_type(dtype)) for each in (node.shape, shape))
    identity = identity_of(kind, element_of(node.value))
    first = b.full(shape, -0.0 if node.is_float and kind == "sum" else identity, dtype)
    terms = b.cast(node.input, dtype)

    with ir.InsertionPoint(node.op), node.op.location:
        results, total = (rabbet.LocalOp(buffer_type(each)).result for each in (whole, line))
        rabbet.WriteOp(results, terms.value, origin, strides)
        rabbet.WriteOp(total, first.value, origin, strides)
        loop: Any = rabbet.StepsOp(start, size, node.shape[axis], step=1)
        with ir.InsertionPoint(loop.regions[0].blocks.append()):
            earlier = rabbet.ReadOp(line, total, origin, strides).result
            operands = [earlier, rabbet.ReadOp(line, results, place, strides).result]
            combined = ir.Operation.create(f"rabbet.{COMBINERS[kind]}", [line], operands).result
            rabbet.WriteOp(total, combined, origin, strides)
            rabbet.WriteOp(
                results, rabbet.ReadOp(line, total, origin, strides).result, place, strides
            )
        scanned = Node(rabbet.ReadOp(whole, results, origin, strides).result)
    node.value.replace_all_uses_with(b.cast(scanned, node.dtype).value)
    node.op.erase()
