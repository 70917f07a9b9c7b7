"""Turns each group into a `rabbet.kernel`, and the block that held the groups into launches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_dialect import operation_text, rabbet
from rabbet_dialect.module import entry_function
from rabbet_lowering.fusion.grouping import Group, Grouping
from rabbet_lowering.kernel.tensor import (
    ANCHORS,
    Role,
    Tensor,
    TensorGraph,
    can_overwrite,
    nested_operations,
)
from rabbet_lowering.module_state import mark_phase
from rabbet_lowering.passes import Pass, register


@register
@dataclass(frozen=True)
class FuseKernels(Pass):
    """Fuse linalg ops into kernels, launch each, and merge those that are equal.

    With `inline_padding` off, the padded input of a dense convolution is stored first, and so is
    that of one large filter.
    """

    name: ClassVar[str] = "rabbet-fuse-kernels"
    inline_padding: bool = True

    def run(self, module: ir.Module) -> None:
        entry = entry_function(module)
        self._fuse(entry.regions[0].blocks[0], _KernelTable(entry.operation))
        mark_phase(module, "kernels")

    def _fuse(self, block: ir.Block, table: _KernelTable) -> None:
        for op in block.operations:
            if op.operation.name in ("scf.if", "scf.while"):
                for region in op.regions:
                    self._fuse(region.blocks[0], table)
        _hoist_requirements(block)
        graph = TensorGraph(block)
        grouping = Grouping(graph, inline_padding=self.inline_padding)

        terminator = graph.operations[-1]
        replacements: list[tuple[ir.Value, ir.Value]] = []
        renewals: list[tuple[ir.Operation, int]] = []
        for step in grouping.steps:
            if isinstance(step, Group):
                results = [tensor.value for tensor in reversed(step.results)]
                outline = _Outline(graph, grouping, step, results)
                with ir.InsertionPoint(terminator), outline.location:
                    launch = table.launch(outline)
                replacements += zip(results, launch.results, strict=True)
                renewals += [(launch.operation, position) for position in outline.renewed]
            elif step != terminator:
                step.move_before(terminator)
        for old, new in replacements:
            old.replace_all_uses_with(new)
        for op, tensors in reversed(list(zip(graph.operations, graph.results, strict=True))):
            if tensors or _is_unused_value(op):
                op.erase()
        for renewal, position in renewals:
            if _is_last_reader(renewal, renewal.operands[position]):
                renewal.attributes["tied"] = ir.DenseI64ArrayAttr.get([position])


def _is_last_reader(op: ir.Operation, value: ir.Value) -> bool:
    others = {use.owner.operation for use in value.uses} - {op}
    return all(other.block == op.block and other.is_before_in_block(op) for other in others)


def _hoist_requirements(block: ir.Block) -> None:
    """Check conditions as soon as their symbols are known, since fusion moves work earlier."""
    first: ir.Operation | None = None
    for op in [view.operation for view in block.operations]:
        if op.name == "rabbet.bind":
            first = None
        elif op.name != "rabbet.require":
            first = first or op
        elif first is not None:
            op.move_before(first)


def _is_unused_value(op: ir.Operation) -> bool:
    return not op.regions and len(op.results) == 1 and next(iter(op.result.uses), None) is None


class _Outline:
    """What a group's kernel holds: its `arguments`, then its `operations`, producers first.

    Both are in the order of a walk from the results, so equal groups give equal text.
    """

    def __init__(
        self, graph: TensorGraph, grouping: Grouping, group: Group, results: list[ir.Value]
    ) -> None:
        self.results = results
        self.arguments: dict[ir.Value, None] = {}
        self.operations: list[tuple[ir.Operation, Tensor | None]] = []

        defined: set[ir.Value] = set()
        pending = [(value, False) for value in reversed(results)]
        while pending:
            value, is_ready = pending.pop()
            tensor = graph[value] if _holds_data(value) else None
            # A splat is copied even if it is stored: it may be an `outs`, which orders nothing.
            if (tensor is not None and tensor.role is not Role.SPLAT) and (
                tensor.role is Role.STORED or grouping.stored_by.get(tensor, group) is not group
            ):
                self.arguments[value] = None
            elif value not in defined:
                op = ir.OpResult(value).owner.operation
                if is_ready:
                    self.operations.append((op, tensor))
                    defined.update(op.results)
                else:
                    needs = [*op.operands, *(tensor.captured if tensor else ())]
                    pending += [(value, True), *((need, False) for need in reversed(needs))]
        self.renewed = self._renewed(graph)

    def _renewed(self, graph: TensorGraph) -> tuple[int, ...]:
        """The argument, if any, that is a loop's state, and that the result could overwrite."""
        end, tensors = graph.operations[-1], [tensor for _, tensor in self.operations if tensor]
        is_body = end.name == "scf.yield" and end.parent.name == "scf.while"
        if not is_body or len(self.results) > 1 or any(t.role in ANCHORS for t in tensors):
            return ()
        for old, new in zip(end.block.arguments, end.operands, strict=False):
            is_next = new == self.results[0] and new.type == old.type and old in self.arguments
            if is_next and can_overwrite(tensors, graph[old]):
                return (list(self.arguments).index(old),)
        return ()

    @property
    def _computed(self) -> list[Tensor]:
        tensors = [t for _, t in self.operations if t and t.role is not Role.SPLAT]
        return [tensor for tensor in tensors if tensor.role is not Role.VIEW] or tensors

    @property
    def location(self) -> ir.Location:
        sources = dict.fromkeys(tensor.value.location for tensor in self._computed)
        return ir.Location.fused(list(sources)) if sources else self.results[0].location

    @property
    def stem(self) -> str:
        """The start of the kernel's name: its anchor, and the first other things that it does."""
        ranked = sorted(self._computed, key=lambda tensor: tensor.role not in ANCHORS)
        labels = dict.fromkeys(
            t.label for t in ranked if t.label.isidentifier() and t.label.isascii()
        )
        return "_".join(list(labels)[:3]) or "kernel"

    @property
    def tied(self) -> list[int] | None:
        """A scatter works in place, if its input is in memory and is not otherwise read."""
        *_, (_, last) = self.operations
        if last is None or last.op_name != "rabbet.scatter":
            return None
        source = last.operands[0]
        reads = sum(t.sources.count(source) for _, t in self.operations if t)
        if reads > 1 or source.value not in self.arguments or _is_constant(source.value):
            return None
        return [list(self.arguments).index(source.value)]

    def build(self, name: str) -> ir.OpView:
        inputs = [value.type for value in self.arguments]
        signature = ir.TypeAttr.get(ir.FunctionType.get(inputs, [v.type for v in self.results]))
        constants = [i for i, value in enumerate(self.arguments) if _is_constant(value)]
        function: ir.OpView = rabbet.KernelOp(name, signature, constants=constants or None)
        block = function.regions[0].blocks.append(*inputs)
        renamed = dict(zip(self.arguments, block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for op, tensor in self.operations:
                clone = op.clone().operation
                users = [clone]
                if tensor is not None and tensor.captured:
                    users += nested_operations(clone.regions[0].blocks[0], set())
                for user in users:
                    for position, operand in enumerate(user.operands):
                        user.operands[position] = renamed.get(operand, operand)
                renamed.update(zip(op.results, clone.results, strict=True))
            rabbet.YieldOp([renamed[value] for value in self.results])
        return function


def _holds_data(value: ir.Value) -> bool:
    """False for scalars, and for the list of sizes that `tensor.reshape` takes."""
    type_ = value.type
    return isinstance(type_, ir.RankedTensorType) and not isinstance(
        type_.element_type, ir.IndexType
    )


def _is_constant(value: ir.Value) -> bool:
    return isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant"


class _KernelTable:
    """The module's kernels, by their text, and by the argument that their result may overwrite."""

    def __init__(self, entry: ir.Operation) -> None:
        self._entry = entry
        self._names: dict[tuple[bytes, tuple[int, ...]], str] = {}

    def launch(self, outline: _Outline) -> ir.OpView:
        with ir.InsertionPoint(self._entry):
            function = outline.build(outline.stem)
        key = operation_text(function.operation), outline.renewed
        if key in self._names:
            function.erase()
        else:
            name = f"{outline.stem}_{len(self._names)}"
            if name == ir.StringAttr(self._entry.attributes["sym_name"]).value:
                name += "_kernel"
            function.attributes["sym_name"] = ir.StringAttr.get(name)
            self._names[key] = name
        types = [value.type for value in outline.results]
        operands = list(outline.arguments)
        launch: ir.OpView = rabbet.LaunchOp(types, self._names[key], operands, tied=outline.tied)
        return launch
