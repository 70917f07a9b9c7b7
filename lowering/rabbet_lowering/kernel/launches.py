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
        self._entry = entry_function(module).regions[0].blocks[0]
        for op in nested_operations(self._entry, set()):
            if op.name == "func.call":
                self.calls[ir.FlatSymbolRefAttr(op.attributes["callee"]).value].append(op)
                self.calls_in_order.append(op)

    def kernels(self) -> Iterator[Kernel]:
        return (Kernel(function) for function in self._functions)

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
            numbered = {str(kernel.arguments.index(a)): p for a, p in packings.items()}
            entries = {number: packing.to_attribute() for number, packing in numbered.items()}
            attributes["rabbet.packings"] = ir.DictAttr.get(entries)
        with ir.InsertionPoint(kernel.function), kernel.function.location:
            declaration = ir.Operation.create("func.func", attributes=attributes, regions=1)
        kernel.function.erase()
        return declaration
