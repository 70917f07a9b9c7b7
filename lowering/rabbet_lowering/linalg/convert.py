"""The pass that applies the patterns, and the conversion of control flow."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from mlir import ir

from rabbet_lowering.graph.conditions import check_bounds
from rabbet_lowering.graph.half_factors import half_of_factors, read_as_halves
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.traversal import blocks_of, find_nodes
from rabbet_lowering.linalg import (  # noqa: F401 (they register the patterns)
    elementwise,
    lookups,
    quantisation,
    reductions,
    rows,
)
from rabbet_lowering.linalg.index_ranges import indices_in_range
from rabbet_lowering.linalg.movement import read
from rabbet_lowering.linalg.rewriter import CONVERSIONS, Rewriter, Tensor
from rabbet_lowering.linalg.tiled import TiledConversion
from rabbet_lowering.module_state import mark_phase, phase_of
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import Pattern, apply_in_one_walk, pattern, remove_dead_ops


@register
@dataclass(frozen=True)
class ConvertToLinalg(Pass):
    """Rewrite the rabbet dialect as linalg on tensors, except for what linalg cannot say."""

    name: ClassVar[str] = "convert-rabbet-to-linalg"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        check_bounds(module)
        _narrow_factors(module)
        apply_in_one_walk(module, _Conversion(module).patterns())
        if phase_of(module) is None:
            mark_phase(module, "linalg")


def _narrow_factors(module: ir.Module) -> None:
    products = find_nodes(module, {"matmul", "conv"})
    halves = {product: half for product in products if (half := half_of_factors(product))}
    for product, half in halves.items():
        read_as_halves(product, half)
    if halves:
        remove_dead_ops(module)


class _Conversion:
    """Makes the patterns, and holds what they share."""

    def __init__(self, module: ir.Module) -> None:
        self._tiled = TiledConversion(module)
        in_range = dict.fromkeys(self._tiled.in_range, False) | indices_in_range(module)
        rewriter = partial(Rewriter, {}, {}, in_range)
        self._rewriters: dict[ir.Block, Rewriter] = defaultdict(rewriter)
        self._nowhere = ir.Location.unknown()

    def patterns(self) -> list[Pattern]:
        return [
            pattern(*CONVERSIONS)(self._convert),
            pattern(*_CONTROL_FLOW)(self._control_flow),
            pattern("rabbet.tiled")(lambda op: self._tiled.convert(self._before(op, "copy"), op)),
        ]

    def _convert(self, op: ir.OpView) -> Tensor:
        operation = op.operation
        node = Node(operation.result, op)
        # Only whole tensor ops carry their source's location. Their scalar bodies are shared.
        with self._nowhere:
            return CONVERSIONS[operation.name](self._before(op, node.kind), node)

    def _control_flow(self, op: ir.OpView) -> ir.OpResultList:
        name = op.operation.name
        return _CONTROL_FLOW[name](self._before(op, name), op).results

    def _before(self, op: ir.OpView, kind: str) -> Rewriter:
        r = self._rewriters[op.operation.block]
        r.move_to(op, kind)
        return r


def _cond(r: Rewriter, op: ir.OpView) -> ir.Operation:
    predicate = read(op.operands[0], [])
    new = r.create("scf.if", [result.type for result in op.results], [predicate.ir], regions=2)
    for block in _moved_blocks(op, new):
        _convert_yield(block)
    return new


def _while_loop(r: Rewriter, op: ir.OpView) -> ir.Operation:
    types = [result.type for result in op.results]
    new = r.create("scf.while", types, list(op.operands), regions=2)
    condition, body = _moved_blocks(op, new)
    *_, terminator = condition
    with ir.InsertionPoint(terminator), terminator.location:
        predicate = read(terminator.operands[0], [])
        ir.Operation.create("scf.condition", [], [predicate.ir, *condition.arguments])
    terminator.erase()
    _convert_yield(body)
    return new


def _moved_blocks(old: ir.OpView, new: ir.Operation) -> list[ir.Block]:
    for block, region in zip(list(blocks_of(old)), new.regions, strict=True):
        block.append_to(region)
    return list(blocks_of(new.opview))


def _convert_yield(block: ir.Block) -> None:
    *_, terminator = block
    with ir.InsertionPoint(terminator), terminator.location:
        ir.Operation.create("scf.yield", [], list(terminator.operands))
    terminator.erase()


_CONTROL_FLOW = {"rabbet.cond": _cond, "rabbet.while_loop": _while_loop}
