"""Reads the `kernels` phase as version 1 wrote it: marked functions, and calls of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.module_state import is_old_kernel
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import apply_in_one_walk, pattern


@register
@dataclass(frozen=True)
class UpgradeKernels(Pass):
    """Rewrite the kernels of version 1, which were functions, as `rabbet.kernel` and launches."""

    name: ClassVar[str] = "rabbet-upgrade-kernels"

    def run(self, module: ir.Module) -> None:
        names = {op.attributes["sym_name"] for op in module.body if is_old_kernel(op)}

        @pattern("func.call")
        def launch(call: Any) -> Any:
            if ir.StringAttr.get(call.callee.value) not in names:
                return None
            return rabbet.LaunchOp(call.results.types, call.callee, list(call.operands)).results

        if names:
            apply_in_one_walk(module, [launch, _kernel])


@pattern("func.func")
def _kernel(function: Any) -> list[ir.Value] | None:
    if not is_old_kernel(function):
        return None
    constants = [i for i, tags in enumerate(function.arg_attrs) if "rabbet.constant" in tags]
    kernel = rabbet.KernelOp(function.sym_name, function.function_type, constants=constants or None)
    function.entry_block.append_to(kernel.body)
    *_, terminator = kernel.body.blocks[0]
    rabbet.YieldOp(terminator.operands, loc=terminator.location, ip=ir.InsertionPoint(terminator))
    terminator.erase()
    return []
