"""Runs the planner's stages, and builds the entry function anew over buffers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import buffer_type
from rabbet_lowering.errors import OptionError
from rabbet_lowering.module_state import is_planned, kernels_of, mark_phase
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.plan.draft import (
    Draft,
    DraftBranch,
    DraftLaunch,
    DraftLoop,
    DraftRead,
    DraftStep,
    Tensor,
    Transfer,
)
from rabbet_lowering.plan.moves import Copies, settle_moves
from rabbet_lowering.plan.reader import read_entry
from rabbet_lowering.plan.slots import assign_slots


@register
@dataclass(frozen=True)
class PlanBuffers(Pass):
    """Give each tensor of the entry function a buffer: an input, an output, a weight or a slot.

    The kernels must have been emitted, since that settles their launches and their packings.
    """

    name: ClassVar[str] = "rabbet-plan-buffers"

    def run(self, module: ir.Module) -> None:
        if is_planned(module):
            return
        if any(kernel.body.blocks for kernel in kernels_of(module).values()):
            raise OptionError(f"{self.name} takes kernels that are emitted: lower the module first")
        entry = entry_function(module)
        draft = read_entry(module)
        copies = settle_moves(draft)
        roots = [tensor for tensor in draft.tensors if tensor.home is None]
        assign_slots([t for t in roots if t.space == "arena"], draft.bound_symbols)
        with ir.InsertionPoint(entry), entry.location:
            _Writer(draft, copies).write_function(entry)
        entry.erase()
        mark_phase(module, "plan")


class _Writer:
    def __init__(self, draft: Draft, copies: Mapping[int, Copies]) -> None:
        self._draft, self._copies = draft, copies
        self._buffers: dict[Tensor, ir.Value] = {}
        self._types: dict[ir.Type, ir.Type] = {}
        self._outermost: ir.Operation | None = None  # the branch or the loop that is being built

    def write_function(self, old: Any) -> None:
        inputs, outputs = (list(map(self._type, s)) for s in (old.type.inputs, old.type.results))
        attributes = dict(old.attributes.items())
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
        block = function.regions[0].blocks.append(*inputs)
        self._buffers.update(zip(self._draft.inputs, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            self._write(self._draft.steps)
            ir.Operation.create("func.return", [], list(map(self._buffer, self._draft.outputs)))

    def _write(self, steps: Sequence[DraftStep]) -> None:
        for step in steps:
            match step:
                case DraftLaunch(op, operands, results):
                    buffers = list(map(self._buffer, operands + results))
                    count = len(results)
                    rabbet.LaunchOp(
                        [], op.kernel, buffers, outs=count, tied=op.tied, loc=op.location
                    )
                case Transfer(position):
                    for source, destination in self._copies[position]:
                        rabbet.CopyOp(self._buffer(source), self._buffer(destination))
                case DraftRead(op, tensors):
                    values = list(map(self._load, tensors))
                    attributes = dict(op.attributes.items())
                    ir.Operation.create(op.name, [], values, attributes, loc=op.location)
                case DraftBranch() | DraftLoop():
                    self._write_control_flow(step)

    def _write_control_flow(self, step: DraftBranch | DraftLoop) -> None:
        if isinstance(step, DraftBranch):
            op = ir.Operation.create("scf.if", [], [self._flag(step.predicate)], regions=2)
            parts = step.then_steps, step.else_steps
        else:
            op = ir.Operation.create("scf.while", regions=2)
            parts = step.condition, step.body
        outer, self._outermost = self._outermost, self._outermost or op
        for number, steps in enumerate(parts):
            with ir.InsertionPoint(op.regions[number].blocks.append()):
                self._write(steps)
                if isinstance(step, DraftLoop) and number == 0:
                    ir.Operation.create("scf.condition", [], [self._flag(step.predicate)])
                else:
                    ir.Operation.create("scf.yield")
        self._outermost = outer

    def _flag(self, predicate: Tensor) -> ir.Value:
        i1 = ir.IntegerType.get_signless(1)
        return ir.Operation.create("tensor.extract", [i1], [self._load(predicate)]).result

    def _load(self, tensor: Tensor) -> ir.Value:
        value: ir.Value = rabbet.LoadOp(self._buffer(tensor)).result
        return value

    def _buffer(self, tensor: Tensor) -> ir.Value:
        """It is declared where it is first used, but outside any region, to be in scope for all."""
        root = tensor.root()
        if root not in self._buffers:
            type_ = self._type(root.type)
            with (
                ir.InsertionPoint(self._outermost) if self._outermost else ir.InsertionPoint.current
            ):
                if root.space == "weight":
                    value, packing = self._draft.weights[root.index]
                    op = rabbet.WeightOp(type_, value, packing=packing)
                elif root.space == "output":
                    op = rabbet.OutputOp(type_)
                else:
                    op = rabbet.SlotOp(type_, root.index)
            self._buffers[root] = op.result
        return self._buffers[root]

    def _type(self, tensor: ir.Type) -> ir.Type:
        if tensor not in self._types:
            self._types[tensor] = buffer_type(tensor)
        return self._types[tensor]
