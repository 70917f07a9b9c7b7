"""Gives each kernel the schedule that suits its anchor, and a module of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from mlir import ir
from mlir.dialects import builtin, func

from rabbet_lowering.cpu import halves
from rabbet_lowering.cpu.attention import schedule_attention
from rabbet_lowering.cpu.contraction import schedule_contraction, suits_tiles
from rabbet_lowering.cpu.depthwise import is_depthwise, schedule_depthwise
from rabbet_lowering.cpu.loops import schedule_along_axis, schedule_loops
from rabbet_lowering.cpu.machine import Machine, describe
from rabbet_lowering.cpu.task import Task
from rabbet_lowering.cpu.winograd import best_filtering, schedule_winograd
from rabbet_lowering.emit.functions import FLOAT32_FUNCTIONS
from rabbet_lowering.emit.library import library_calls
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.kernel.emitter import parameter_types
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.packing import read_as_packed
from rabbet_lowering.kernel.reader import Expansions
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_lowering.packing import Packing
from rabbet_lowering.passes import Pass, register

# LLVM has no instruction for these, and MLIR would spell them as exp(x) - 1 and log(1 + x).
_LIBM = {
    ("math.expm1", "f32"): "expm1f",
    ("math.expm1", "f64"): "expm1",
    ("math.log1p", "f32"): "log1pf",
    ("math.log1p", "f64"): "log1p",
    ("math.erf", "f64"): "erf",
}


@register
@dataclass(frozen=True)
class ScheduleCpu(Pass):
    """Turn each kernel into loops over vectors, for the CPU `arch` (default: this machine's)."""

    name: ClassVar[str] = "rabbet-schedule-cpu"
    arch: str | None = None

    def run(self, module: ir.Module) -> None:
        machine = describe(self.arch)
        launches = Launches(module)
        # Look-ups come last, since they can read a table in the layout that a product chose.
        for kernel in sorted(launches.kernels(), key=_has_look_up):
            with ir.InsertionPoint(module.body), kernel.anchor.value.location:
                code = builtin.ModuleOp()
                code.attributes["rabbet.arch"] = ir.StringAttr.get(self.arch or "")
                task = _emit(kernel, code.body, machine, launches.packed_tables(kernel))
            is_heavy = kernel.flops != 0
            declaration = launches.declare(kernel, (task.count,), task.scratch_bytes, task.packings)
            if is_heavy:  # a denormal can slow a multiply-add a hundredfold
                declaration.attributes["rabbet.flush_denormals"] = ir.UnitAttr.get()


def _has_look_up(kernel: Kernel) -> bool:
    return any(tensor.is_look_up for tensor in kernel.tensors)


def _schedule_for(task: Task) -> Callable[[Task], None]:
    match task.kernel.anchor.role:
        case Role.CONTRACTION if filtering := best_filtering(task):
            return partial(schedule_winograd, filtering=filtering)
        case Role.CONTRACTION if is_depthwise(task):
            return schedule_depthwise
        case Role.CONTRACTION if suits_tiles(task):
            return schedule_contraction
        case Role.ATTENTION:
            return schedule_attention
        case Role.ALONG_AXIS:
            return schedule_along_axis
    return schedule_loops


def _emit(
    kernel: Kernel, code: ir.Block, machine: Machine, tables: Mapping[Tensor, Packing]
) -> Task:
    types = [*parameter_types(kernel), ir_type("index"), ir.MemRefType.get([], ir_type("i8"))]
    function = func.FuncOp(kernel.name, (types, []), ip=ir.InsertionPoint(code))
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        task = Task(kernel, block, _expansions(code, machine), machine)
        for table, packing in tables.items():
            read_as_packed(task, table, packing)
        if not kernel.is_empty:
            _schedule_for(task)(task)
        func.ReturnOp([])
    elements = {tensor.element for tensor in kernel.arguments + kernel.tensors}
    if emulated := elements & halves.emulated_halves(machine):
        halves.carry_as_integers(block, emulated)

    types = [argument.type for argument in block.arguments]  # some have changed
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    noalias = ir.DictAttr.get({"llvm.noalias": ir.UnitAttr.get()})
    tags = [noalias if isinstance(t, ir.MemRefType) else ir.DictAttr.get({}) for t in types]
    function.arg_attrs = ir.ArrayAttr.get(tags)
    return task


def _expansions(code: ir.Block, machine: Machine) -> Expansions:
    return {**FLOAT32_FUNCTIONS, **halves.conversions(machine), **library_calls(code, _LIBM)}
