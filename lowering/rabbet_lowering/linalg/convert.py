"""The pass that applies the patterns, and the conversion of control flow."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_lowering.graph.conditions import Condition, Facts
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.traversal import blocks_of, function_bodies
from rabbet_lowering.linalg import elementwise, lookups, reductions, rows  # noqa: F401 (patterns)
from rabbet_lowering.linalg.movement import read
from rabbet_lowering.linalg.rewriter import PATTERNS, Rewriter, Tensor
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.phase_mark import mark_phase, phase_of


@register
@dataclass(frozen=True)
class ConvertToLinalg(Pass):
    """Rewrite the rabbet dialect as linalg on tensors, except for what linalg cannot say."""

    name: ClassVar[str] = "convert-rabbet-to-linalg"

    def run(self, module: ir.Module) -> None:
        conversion = _Conversion()
        # Only whole tensor ops carry their source's location. Their scalar bodies are shared.
        with ir.Location.unknown():
            for body in function_bodies(module):
                conversion.convert_block(body, Facts())
        conversion.commit()
        if phase_of(module) is None:
            mark_phase(module, "linalg")


class _Conversion:
    """Leaves the old ops in place until `commit`, so that a pattern can look at its producers."""

    def __init__(self) -> None:
        self._templates: dict[Hashable, ir.Operation] = {}
        self._replacements: list[tuple[ir.OpView, Sequence[Tensor]]] = []

    def convert_block(self, block: ir.Block, facts: Facts) -> None:
        r = Rewriter(self._templates)
        for op in list(block):
            name = op.operation.name
            if name in PATTERNS:
                node = Node(op.result, op)
                facts.guard(node)
                r.move_to(op, node.kind)
                if (result := PATTERNS[name](r, node)) is not None:
                    self._replacements.append((op, (result,)))
            elif name == "rabbet.require":
                facts.learn(Condition.of(op))
            elif name in _CONTROL_FLOW:
                for inner in blocks_of(op):
                    self.convert_block(inner, Facts(facts))
                r.move_to(op, name)
                self._replacements.append((op, list(_CONTROL_FLOW[name](r, op).results)))

    def commit(self) -> None:
        while self._replacements:
            op, values = self._replacements.pop()
            for result, value in zip(op.results, values, strict=True):
                result.replace_all_uses_with(value)
            op.erase()


def _cond(r: Rewriter, op: ir.OpView) -> ir.Operation:
    with r.ip, r.location:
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
