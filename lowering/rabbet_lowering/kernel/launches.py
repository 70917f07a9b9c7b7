"""After scheduling, a kernel is a declaration that says how to launch it, and code elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping

from mlir import ir

from rabbet_dialect.module import entry_function
from rabbet_dialect.types import extent_attr, shape_attr
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.tensor import Tensor, nested_operations
from rabbet_lowering.packing import Packing
from rabbet_runtime.extent import Extent, symbol


class Launches:
    """The kernels of a module, and the calls to them."""

    def __init__(self, module: ir.Module) -> None:
        self._functions = [
            op.operation for op in module.body.operations if "rabbet.kernel" in op.attributes
        ]
        self.calls: dict[str, list[ir.Operation]] = defaultdict(list)
        self.calls_in_order: list[ir.Operation] = []  # as they were before any scheduling
        self._packed: dict[ir.Value, Packing] = {}  # the layouts chosen so far, by constant
        self._entry = entry_function(module).regions[0].blocks[0]
        for op in nested_operations(self._entry, set()):
            if op.name == "func.call":
                self.calls[ir.FlatSymbolRefAttr(op.attributes["callee"]).value].append(op)
                self.calls_in_order.append(op)

    def kernels(self) -> Iterator[Kernel]:
        return (Kernel(function) for function in self._functions)

    def packed_tables(self, kernel: Kernel) -> dict[Tensor, Packing]:
        """The constants that the kernel only looks rows up in, and that another has packed.

        A language model's embedding is often its last weight too, and a large part of the whole.
        """
        tables = {}
        for position, argument in enumerate(kernel.arguments):
            layouts = {
                self._packed.get(call.operands[position]) for call in self.calls[kernel.name]
            }
            users = [tensor for tensor in kernel.tensors if argument in tensor.sources]
            is_table = all(t.is_look_up and argument not in t.operands for t in users)
            packing = layouts.pop() if len(layouts) == 1 and is_table else None
            if packing is not None and packing.is_permutation_of(argument.size):
                tables[argument] = packing
        return tables

    def declare(
        self, kernel: Kernel, grid: Shape, scratch: Extent, packings: Mapping[Tensor, Packing]
    ) -> ir.Operation:
        """Replace the kernel's function by a declaration, which says how to pack its constants."""
        calls = self.calls[kernel.name]
        inputs = [operand.type for operand in calls[0].operands] if calls else []
        signature = ir.FunctionType.get(inputs, [result.value.type for result in kernel.results])
        attributes = {
            "sym_name": ir.StringAttr.get(kernel.name),
            "sym_visibility": ir.StringAttr.get("private"),
            "function_type": ir.TypeAttr.get(signature),
            "rabbet.grid": shape_attr(grid),
            "rabbet.extents": shape_attr(tuple(map(symbol, kernel.symbols))),
            "rabbet.scratch": extent_attr(scratch),
            "rabbet.flops": extent_attr(kernel.flops),
        }
        if packings:
            numbered = {kernel.arguments.index(a): p for a, p in packings.items()}
            self._packed |= {call.operands[i]: p for call in calls for i, p in numbered.items()}
            entries = {str(i): packing.to_attribute() for i, packing in numbered.items()}
            attributes["rabbet.packings"] = ir.DictAttr.get(entries)
        with ir.InsertionPoint(kernel.function), kernel.function.location:
            declaration = ir.Operation.create("func.func", attributes=attributes, regions=1)
        kernel.function.erase()
        return declaration
