"""Gives each kernel the schedule that suits its anchor, in one `gpu.module`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from mlir import ir
from mlir.dialects import gpu, memref

from rabbet_dialect.types import extent_attr
from rabbet_lowering.emit.functions import BFLOAT16_CONVERSIONS, FLOAT32_FUNCTIONS
from rabbet_lowering.emit.library import library_calls
from rabbet_lowering.emit.scalar import ir_type
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.gpu.along_axis import choose_along_axis
from rabbet_lowering.gpu.attention import ATTENTION_TILES, choose_attention
from rabbet_lowering.gpu.block import (
    SHARED_ALIGNMENT,
    SHARED_NAME,
    Block,
    Schedule,
    Target,
    shared_type,
)
from rabbet_lowering.gpu.contraction import choose_contraction
from rabbet_lowering.gpu.index_width import choose_index_bits
from rabbet_lowering.gpu.machine import Gpu, describe
from rabbet_lowering.gpu.points import Points, choose_points
from rabbet_lowering.gpu.reductions import Totals, choose_reduction
from rabbet_lowering.gpu.splitting import split
from rabbet_lowering.gpu.tiling import TILES
from rabbet_lowering.kernel.emitter import parameter_types
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.reader import Expansions
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.phases import PRECISIONS

_TILE_NAMES = dict.fromkeys(
    [tile.name for tiles in TILES.values() for tile in tiles] + [t.name for t in ATTENTION_TILES]
)
_MOST_PARTS = 1024

_LIBRARY_FUNCTIONS = {
    **{
        f"math.{name}": name
        for name in ["exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "atan2"]
    },
    "math.powf": "pow",
    "arith.remf": "fmod",
}
_LIBDEVICE = {
    (op, element): f"__nv_{name}{suffix}"
    for op, name in _LIBRARY_FUNCTIONS.items()
    for element, suffix in (("f32", "f"), ("f64", ""))
}
# Each is one instruction. MLIR would call libdevice for them, which takes time to link.
_INTRINSICS = {
    (f"math.{op}", element): f"llvm.{'fabs' if op == 'absf' else op}.{element}"
    for op in ("absf", "floor", "roundeven", "sqrt")
    for element in ("f32", "f64")
}
_INTRINSICS["math.exp2", "f32"] = "llvm.nvvm.ex2.approx.ftz.f32"  # within 2 ulp; for attention


@register
@dataclass(frozen=True)
class ScheduleGpu(Pass):
    """Turn each kernel into a `gpu.func` for the GPU `arch`.

    With `precision` tf32, float32 contractions may round their operands for the tensor cores.
    The other options overrule the cost model, to test or to tune. Each kernel that can takes the
    `tile` of that name, such as 128x64w4 or q64k32. Each tiled contraction splits its depth into
    `parts`. The chip is taken to have so many `processors`.
    """

    name: ClassVar[str] = "rabbet-schedule-gpu"
    arch: str = "sm_80"
    precision: str = "float32"
    tile: str | None = None
    parts: int | None = None
    processors: int | None = None

    def run(self, module: ir.Module) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        if self.tile is not None:
            check_choice("tile", self.tile, _TILE_NAMES)
        for option, count in (("parts", self.parts), ("processors", self.processors)):
            if count is not None and not 1 <= count <= _MOST_PARTS:
                raise OptionError(f"{option} must be from 1 to {_MOST_PARTS}, given {count}")
        machine = describe(self.arch)
        machine = replace(machine, processors=self.processors or machine.processors)
        launches = Launches(module)
        kernels = list(launches.kernels())
        index_bits = choose_index_bits(launches, kernels)
        code = _add_code_module(module, machine, index_bits)
        allows_tf32, expansions = self.precision == "tf32", _expansions(code, machine)
        target = Target(machine, allows_tf32, index_bits, expansions, self.tile, self.parts)
        for kernel in kernels:
            with ir.InsertionPoint(code), kernel.anchor.value.location:
                schedule = self._plan(kernel, target)
                if schedule.parts == 1:
                    _build(launches, kernel, schedule, target)
                else:
                    first, second = split(launches, kernel, schedule.parts)
                    _build(launches, first, schedule, target)
                    totals = _build(launches, second, Totals(), target)
                    totals.attributes["rabbet.flops"] = extent_attr(0)

    def _plan(self, kernel: Kernel, target: Target) -> Schedule:
        """Choosing means trying out how the kernel reads memory, which is done in a draft."""
        if kernel.is_empty:
            return Points(1)
        draft = _add_function(kernel)
        body = draft.regions[0].blocks[0]
        with ir.InsertionPoint(body):
            schedule = self._choose(Block(kernel, body, target))
        draft.erase()
        return schedule

    def _choose(self, block: Block) -> Schedule:
        match block.kernel.anchor.role:
            case Role.ATTENTION:
                return choose_attention(block)
            case Role.CONTRACTION:
                return choose_contraction(block)
            case Role.ALONG_AXIS:
                return choose_along_axis(block)
        return choose_reduction(block) if block.kernel.anchors else choose_points(block)


def _add_code_module(module: ir.Module, machine: Gpu, index_bits: int) -> ir.Block:
    code = gpu.GPUModuleOp("rabbet.kernels", ip=ir.InsertionPoint(module.body))
    code.attributes["rabbet.arch"] = ir.StringAttr.get(machine.name)
    code.attributes["dlti.dl_spec"] = ir.Attribute.parse(f"#dlti.dl_spec<index = {index_bits}>")
    body: ir.Block = code.regions[0].blocks.append()
    with ir.InsertionPoint(body):
        type_ = shared_type("i8", 0)
        memref.GlobalOp(SHARED_NAME, type_, alignment=SHARED_ALIGNMENT)
    return body


def _expansions(code: ir.Block, machine: Gpu) -> Expansions:
    conversions = BFLOAT16_CONVERSIONS if machine.generation < 80 else {}
    return {**library_calls(code, _LIBDEVICE | _INTRINSICS), **FLOAT32_FUNCTIONS, **conversions}


def _add_function(kernel: Kernel) -> ir.Operation:
    types = parameter_types(kernel)
    attributes = {
        "sym_name": ir.StringAttr.get(kernel.name),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
        "gpu.kernel": ir.UnitAttr.get(),
    }
    function = ir.Operation.create("gpu.func", attributes=attributes, regions=1)
    function.regions[0].blocks.append(*types)
    return function


def _build(launches: Launches, kernel: Kernel, schedule: Schedule, target: Target) -> ir.Operation:
    """Emit the kernel's code, and return the declaration that says how to launch it."""
    function = _add_function(kernel)
    body = function.regions[0].blocks[0]
    with ir.InsertionPoint(body):
        block = Block(kernel, body, target)
        if not kernel.is_empty:
            schedule.emit(block)
        gpu.ReturnOp([])

    types = [argument.type for argument in body.arguments]  # packing may have changed some
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    function.attributes["arg_attrs"] = _parameter_tags(block)
    function.attributes["known_block_size"] = ir.DenseI32ArrayAttr.get([block.threads, 1, 1])
    # Otherwise ptxas may spill registers so that more blocks fit on a processor.
    function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(ir_type("i32"), 1)

    declaration = launches.declare(kernel, (block.count, 1, 1), block.shared_bytes, block.packings)
    declaration.attributes["rabbet.block"] = ir.DenseI64ArrayAttr.get([block.threads, 1, 1])
    declaration.attributes["rabbet.schedule"] = ir.StringAttr.get(repr(schedule))
    if block.is_persistent:
        declaration.attributes["rabbet.persistent"] = ir.UnitAttr.get()
    if block.tensor_maps:
        declaration.attributes["rabbet.tensor_maps"] = ir.ArrayAttr.get(block.tensor_maps)
    return declaration


def _parameter_tags(block: Block) -> ir.ArrayAttr:
    """Operands are never written. Results are left unmarked, as threads may share them."""
    operands = len(block.kernel.arguments)
    tags = [ir.Attribute.parse("{llvm.noalias, llvm.readonly}")] * operands
    return ir.ArrayAttr.get(tags + [ir.DictAttr.get({})] * (len(block.body.arguments) - operands))
