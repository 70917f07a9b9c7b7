"""What a module's own ops say of it: its phase, its target, its precision and its kernels."""

from __future__ import annotations

from typing import Any

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.records import fields_of, mnemonic_of
from rabbet_dialect.types import is_buffer
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import UnsupportedError

# These mean the same in a graph and in linalg.
_IN_BOTH = frozenset(
    {"arith.constant", "builtin.module", "func.call", "func.func", "func.return"}
    | {f"rabbet.{name}" for name in ("allow_tf32", "attention", "bind", "require", "state")}
    | {f"rabbet.{name}" for name in ("compact", "scan", "scatter", "sort", "suppress")}
    | {f"rabbet.{name}" for name in ("tiled", "tiles", "steps", "local", "read", "write")}
)
_IN_LINALG = frozenset({"rabbet.check_index", "rabbet.dim"})


def phase_of(module: ir.Module) -> str | None:
    """The last phase that all of `module` has reached, or None if it is still a graph."""
    kernels, target = kernels_of(module).values(), target_of(module)
    if target is None:
        if code_modules(module) and any("rabbet.grid" in op.attributes for op in module.body):
            raise UnsupportedError(
                "the module has code that an older Rabbet emitted: start from its phase "
                "'kernels', or an earlier one"
            )
        has_kernels = bool(kernels) or any(map(is_old_kernel, module.body))
        return "kernels" if has_kernels else "linalg" if _is_linalg(module) else None
    if any(kernel.body.blocks for kernel in kernels) or not (kernels or is_planned(module)):
        return "scheduled"
    if code_modules(module, "func.func" if target == "cpu" else "gpu.func"):
        return "vector" if target == "cpu" else "gpu"
    return "plan" if is_planned(module) else "llvm" if target == "cpu" else "nvvm"


def _is_linalg(module: ir.Module) -> bool:
    """Whether it has an op or a bare `?` that no graph has, and no op that only a graph has."""
    verdict = any(
        isinstance(type_, ir.RankedTensorType) and not (type_.has_static_shape or type_.encoding)
        for type_ in _signature_types(module)
    )

    def visit(op: ir.Operation) -> ir.WalkResult:
        nonlocal verdict
        if op.name not in _IN_BOTH:
            verdict = op.name in _IN_LINALG or not op.name.startswith("rabbet.")
            if not verdict:
                return ir.WalkResult.INTERRUPT
        return ir.WalkResult.SKIP if op.name == "linalg.generic" else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return verdict


def mark_phase(module: ir.Module, phase: str) -> None:
    """Label `module` with its phase, for whoever reads it. Nothing depends on the label."""
    module.operation.attributes["rabbet.phase"] = ir.StringAttr.get(phase)


def kernels_of(module: ir.Module) -> dict[str, Any]:
    return {op.sym_name.value: op for op in module.body if isinstance(op, rabbet.KernelOp)}


def states_of(module: ir.Module) -> list[Any]:
    return [op for op in module.body if isinstance(op, rabbet.StateOp)]


def is_old_kernel(op: ir.OpView) -> bool:
    """Whether this is a kernel as version 1 wrote one."""
    is_function = op.operation.name == "func.func" and len(op.regions[0].blocks) == 1
    return is_function and "rabbet.kernel" in op.attributes


def code_modules(module: ir.Module, holding: str | None = None) -> list[ir.Operation]:
    """The modules with the kernels' code; or only those with an op of the name `holding`."""
    return [
        op.operation
        for op in module.body
        if op.operation.name in ("builtin.module", "gpu.module")
        and (holding is None or any(x.operation.name == holding for x in op.regions[0].blocks[0]))
    ]


def is_planned(module: ir.Module) -> bool:
    return any(map(is_buffer, _signature_types(module)))


def _signature_types(module: ir.Module) -> list[ir.Type]:
    types = (op.type for op in module.body if op.operation.name == "func.func")
    return [each for type_ in types for each in (*type_.inputs, *type_.results)]


def allows_tf32(module: ir.Module) -> bool:
    return any(isinstance(op, rabbet.AllowTf32Op) for op in module.body)


def machine_of(module: ir.Module) -> ir.Attribute | None:
    """The `#rabbet.cpu` or `#rabbet.gpu` that the module has been scheduled for."""
    return next((op.machine for op in module.body if isinstance(op, rabbet.TargetOp)), None)


def target_of(module: ir.Module) -> str | None:
    machine = machine_of(module)
    return None if machine is None else "cpu" if mnemonic_of(machine) == "cpu" else "cuda"


def check_target(module: ir.Module, target: str | None, arch: str | None) -> None:
    """Refuse options that contradict what the module has been scheduled for."""
    if (machine := machine_of(module)) is None:
        return
    fields = fields_of(machine)
    own = fields.get("arch") or fields["name"]
    if target not in (None, target_of(module)) or arch not in (None, "native", own):
        asked = arch if arch not in (None, "native", own) else f"the target {target!r}"
        raise OptionError(
            f"the kernels were scheduled for {own}, not {asked}: leave that option out, or start "
            "from an earlier phase"
        )


def expect_target(module: ir.Module, target: str) -> None:
    if machine_of(module) is None:
        raise OptionError(
            "the module has code but no rabbet.target: lower it from an earlier phase"
        )
    check_target(module, target, None)
