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
from rabbet_lowering.kernel.tensor import Tensor, can_overwrite, nested_operations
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
        for name, kernel in self.kernels.items():
            kernel.tied = _tied_argument(kernel, self.of[name])
            kernel.is_in_loop = any(op.operation.parent.name == "scf.while" for op in self.of[name])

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

    def declare(self, emitter: Emitter, grid: Shape, scratch: Extent, **attributes: Any) -> None:
        """Build the kernel that has been emitted, with no body."""
        kernel = emitter.kernel
        positions = {result: kernel.arguments.index(x) for result, x in kernel.ties.items()}
        tied = [positions.get(result, -1) for result in kernel.results] if positions else None
        for launch in self.of[kernel.name] if tied else ():
            launch.tied = ir.DenseI64ArrayAttr.get(tied or [])
        for condition in emitter.conditions:
            for launch in self.of[kernel.name]:
                condition.check_before(launch)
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
            tied=tied,
            **attributes,
        )


def _tied_argument(kernel: Kernel, launches: list[Any]) -> Tensor | None:
    """The argument in whose memory some launch wants the result, and so all launches get it.

    That is safe if an element of the result depends on only the same one of the argument.
    """
    tied = {i for launch in launches for i in launch.tied or () if i >= 0}
    if not tied:
        return None
    is_scatter = kernel.anchor.op_name == "rabbet.scatter"
    if len(tied) > 1 or (kernel.anchors and not is_scatter) or len(kernel.results) > 1:
        reason = "only the one result of an elementwise kernel or a scatter can be tied, in one way"
        raise refusal(kernel, reason)
    position: int = tied.pop()
    if not can_overwrite(kernel.tensors, argument := kernel.arguments[position]):
        reason = f"it reads arg{position} at other elements than it stores"
        raise refusal(kernel, f"{reason}, so a launch cannot tie the two")
    if is_scatter and kernel.anchor.operands[0] is not argument:
        raise refusal(kernel, f"arg{position} is not what it updates, so the two cannot be tied")
    return argument


def packings_attr(kernel: Kernel, packings: Mapping[Tensor, Packing]) -> ir.DictAttr | None:
    entries = {f"arg{kernel.arguments.index(a)}": p.to_attribute() for a, p in packings.items()}
    return ir.DictAttr.get(entries) if entries else None
