"""A module's kernels, their launches, and the declaration that is left of an emitted kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.constants import to_array
from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.module import entry_function
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.packed_layout import Packing
from rabbet_lowering.kernel.tensor import Tensor, nested_operations
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import Extent, symbol
from rabbet_runtime.memory import Array


def refusal(kernel: Kernel, reason: str) -> VerifyError:
    """The error for a kernel whose attributes contradict its body or its target."""
    message = f"'rabbet.kernel' op @{kernel.name}: {reason}."
    return VerifyError(message, origin_of(kernel.function.location))


class Launches:
    """`kernels` has those that are launched and still have bodies, by name."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.of: dict[str, list[Any]] = defaultdict(list)
        self.in_order: list[Any] = []  # as they were before any was split
        for op in nested_operations(entry_function(module).regions[0].blocks[0], set()):
            if op.name == rabbet.LaunchOp.OPERATION_NAME:
                self.of[op.opview.kernel.value].append(op.opview)
                self.in_order.append(op.opview)
        self.kernels = {
            op.sym_name.value: Kernel(op.operation)
            for op in module.body
            if isinstance(op, rabbet.KernelOp) and op.body.blocks and op.sym_name.value in self.of
        }

    def packings(self, kernel: Kernel) -> dict[Tensor, Packing]:
        """How the kernel says that its constants are packed."""
        entries = kernel.function.opview.packings or ()
        return {
            kernel.arguments[int(entry.name.removeprefix("arg"))]: Packing.from_attribute(
                entry.attr
            )
            for entry in entries
        }

    def contents(self, kernel: Kernel, constant: Tensor) -> list[Array]:
        """What each launch passes for one of the kernel's constants."""
        position = kernel.arguments.index(constant)
        owners = (launch.operands[position].owner for launch in self.of[kernel.name])
        return [to_array(owner.attributes["value"]) for owner in owners]

    def ties(self, kernel: Kernel) -> list[Tensor]:
        """The argument in whose memory some launch wants the result, and that result; or neither.

        That is safe if an element of the result depends on only the same one of the argument.
        """
        tied = {i for launch in self.of[kernel.name] for i in launch.tied or () if i >= 0}
        if not tied:
            return []
        if len(tied) > 1 or kernel.anchors or len(kernel.results) > 1:
            raise refusal(kernel, "only an elementwise kernel's one result can be tied, in one way")
        dependent = {argument := kernel.arguments[position := tied.pop()]}
        for tensor in kernel.tensors:
            if not dependent.isdisjoint(tensor.sources):
                if not tensor.is_elementwise or not dependent.isdisjoint(tensor.extracted):
                    reason = f"it reads arg{position} at other elements than it stores"
                    raise refusal(kernel, f"{reason}, so a launch cannot tie the two")
                dependent.add(tensor)
        return [argument, *kernel.results]

    def declare(self, emitter: Emitter, grid: Shape, scratch: Extent, **attributes: Any) -> None:
        """Build the kernel that has been emitted, with no body."""
        kernel, ties = emitter.kernel, self.ties(emitter.kernel)
        sides = ([t.value.type for t in side] for side in (kernel.arguments, kernel.results))
        constants = [i for i, tensor in enumerate(kernel.arguments) if tensor in kernel.constants]
        rabbet.KernelOp(
            kernel.name,
            ir.TypeAttr.get(ir.FunctionType.get(*sides)),
            constants=constants or None,
            packings=packings_attr(kernel, emitter.packings),
            grid=grid,
            scratch=scratch,
            extents=tuple(map(symbol, kernel.symbols)),
            tied=[kernel.arguments.index(ties[0])] if ties else None,
            **attributes,
        )


def packings_attr(kernel: Kernel, packings: Mapping[Tensor, Packing]) -> ir.DictAttr | None:
    entries = {f"arg{kernel.arguments.index(a)}": p.to_attribute() for a, p in packings.items()}
    return ir.DictAttr.get(entries) if entries else None
