"""A GPU kernel becomes a `gpu.func`, and all of a program's share one `gpu.module`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from mlir import ir
from mlir.dialects import gpu, memref

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.functions import BFLOAT16_CONVERSIONS, FLOAT32_FUNCTIONS
from rabbet_lowering.emit.library import library_calls
from rabbet_lowering.emit.scalar import function_body
from rabbet_lowering.emit.small_floats import FLOAT8_CONVERSIONS
from rabbet_lowering.errors import OptionError, check_choice
from rabbet_lowering.gpu.attention import ATTENTION_TILES
from rabbet_lowering.gpu.block import (
    SHARED_ALIGNMENT,
    SHARED_NAME,
    Block,
    GpuSchedule,
    Target,
    parameter_types,
    shared_type,
)
from rabbet_lowering.gpu.contraction import TiledProduct
from rabbet_lowering.gpu.hopper_attention import WARPGROUP_TILES
from rabbet_lowering.gpu.index_width import index_bits_for, require_narrow_indices
from rabbet_lowering.gpu.machine import Gpu, describe
from rabbet_lowering.gpu.overlap import overlapping
from rabbet_lowering.gpu.points import Points
from rabbet_lowering.gpu.reductions import combine_partials
from rabbet_lowering.gpu.size_classes import alternatives_in_class, choose_classes, classes_of
from rabbet_lowering.gpu.splitting import by_rows, free_rows, split
from rabbet_lowering.gpu.tiling import TILES
from rabbet_lowering.kernel.backend import Backend
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches, refusal
from rabbet_lowering.kernel.schedule import Schedule
from rabbet_lowering.kernel.tensor import Role
from rabbet_lowering.module_state import allows_tf32, states_of
from rabbet_lowering.settings import DEFAULT_GPU_ARCH
from rabbet_runtime.extent import Extent

_ATTENTION_TILE_NAMES = [tile.tile_name for tile in ATTENTION_TILES]
_ATTENTION_TILE_NAMES += [tile.tile_name for tile in WARPGROUP_TILES]
_TILE_NAMES = dict.fromkeys(
    [tile.name for tiles in TILES.values() for tile in tiles] + _ATTENTION_TILE_NAMES
)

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


class GpuBackend(Backend[Block]):
    """`tile` and `split_k`, if given, overrule the cost model."""

    target = "cuda"
    idle = Points(1)
    tiled_schedules = "rabbet_lowering.gpu.block_tiles"

    def __init__(
        self, launches: Launches, tile: str | None = None, split_k: int | None = None
    ) -> None:
        super().__init__(launches)
        if tile is not None:
            check_choice("tile", tile, _TILE_NAMES)
        self._target = Target(Gpu.of(launches.module), allows_tf32(launches.module), tile, split_k)
        self._has_state = bool(states_of(launches.module))

    @staticmethod
    def describe(launches: Launches, arch: str | None, sms: int | None) -> ir.Attribute:
        machine = describe(arch or DEFAULT_GPU_ARCH)
        index_bits = index_bits_for(launches.kernels.values())
        return replace(machine, sms=sms or machine.sms, index_bits=index_bits).to_attribute()

    def review(self, chosen: Mapping[str, Schedule[Block]]) -> None:
        tile, split_k = self._target.tile, self._target.split_k
        tiled = {n: s for n, s in chosen.items() if isinstance(s, GpuSchedule) and s.tile_name}
        products = {n: s for n, s in tiled.items() if self._role(n) is Role.CONTRACTION}
        if tile is not None:
            is_of_attention = tile in _ATTENTION_TILE_NAMES
            meant = {n: s for n, s in tiled.items() if (n in products) != is_of_attention}
            others = {name: s for name, s in meant.items() if s.tile_name != tile}
            if others and others == meant:
                reason = f"the tile {tile} suits no kernel's types and operands"
                raise OptionError(f"{reason}. Without it, {_listed(others)}")
            _warn(f"the tile {tile}", others)
        if split_k is not None:
            others = {name: s for name, s in products.items() if s.split_k != split_k}
            _warn(f"a split into {split_k}", others)

    def by_size(
        self, schedule: Schedule[Block], block: Block
    ) -> tuple[Schedule[Block], Mapping[int, Schedule[Block]]]:
        """Only a model with state is expected to decode."""
        if not isinstance(schedule, TiledProduct) or free_rows(block.kernel) is None:
            return schedule, {}
        return choose_classes(schedule, block, decodes=self._has_state)

    def alternatives(
        self, chosen: Schedule[Block], block: Block, most: int | None
    ) -> list[Schedule[Block]]:
        if block.kernel.function.opview.size_classes is None:
            return super().alternatives(chosen, block, most)
        return [*alternatives_in_class(chosen, block, most)]

    def _role(self, name: str) -> Role:
        return self.launches.kernels[name].anchor.role

    def begin_emitting(self) -> None:
        if not self.launches.kernels:
            return
        if self._target.gpu.index_bits == 32:
            require_narrow_indices(self.launches)
        code = gpu.GPUModuleOp("rabbet.kernels", ip=ir.InsertionPoint(self.launches.module.body))
        self._code: ir.Block = code.regions[0].blocks.append()
        with ir.InsertionPoint(self._code):
            memref.GlobalOp(SHARED_NAME, shared_type("i8", 0), alignment=SHARED_ALIGNMENT)

    @contextmanager
    def function(self, kernel: Kernel, code: ir.Block) -> Iterator[Block]:
        types = parameter_types(kernel)
        attributes = {
            "sym_name": ir.StringAttr.get(kernel.name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            "gpu.kernel": ir.UnitAttr.get(),
        }
        function = ir.Operation.create(
            "gpu.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(code)
        )
        body = function.regions[0].blocks.append(*types)
        conversions = BFLOAT16_CONVERSIONS if self._target.gpu.generation < 80 else {}
        expansions = {**library_calls(code, _LIBDEVICE | _INTRINSICS), **FLOAT32_FUNCTIONS}
        with function_body(body):
            block = Block(
                kernel, body, {**expansions, **conversions, **FLOAT8_CONVERSIONS}, self._target
            )
            with overlapping(block), when(block.is_needed):
                yield block
            gpu.ReturnOp([])

        types = [argument.type for argument in body.arguments]  # packing may have changed some
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
        function.attributes["arg_attrs"] = self._parameter_tags(block)
        function.attributes["known_block_size"] = ir.DenseI32ArrayAttr.get([block.threads, 1, 1])

    def emit(self, kernel: Kernel, schedule: Schedule[Block]) -> None:
        assert isinstance(schedule, GpuSchedule)
        copies = []
        for most, each in classes_of(kernel, schedule).items():
            part, kernel = by_rows(self.launches, kernel, most)
            self._emit_part(part, each)
            copies.append(kernel.function)
        self._emit_part(kernel, schedule)
        for function in copies:
            function.erase()

    def _emit_part(self, kernel: Kernel, schedule: GpuSchedule) -> None:
        if schedule.split_k == 1 or kernel.is_empty:
            self._declare(self._filled(kernel, schedule), kernel.flops)
            return
        first, second = split(self.launches, kernel, schedule.split_k)
        self._declare(self._filled(first, schedule), kernel.flops)
        with kernel.anchor.value.location, self.function(second, self._code) as block:
            combine_partials(block, schedule.split_k)
        self._declare(block, 0)
        second.function.erase()

    def _filled(self, kernel: Kernel, schedule: GpuSchedule) -> Block:
        with kernel.anchor.value.location, self.function(kernel, self._code) as block:
            if not kernel.is_empty:
                self.check(schedule, block)
            self.fill(schedule, block)
        if block.shared_bytes > (most := block.gpu.portable_shared_bytes):
            reason = f"it needs {block.shared_bytes} bytes of shared memory, and may have {most}"
            raise refusal(kernel, f"{schedule} does not suit it: {reason}")
        return block

    def _declare(self, block: Block, flops: Extent) -> None:
        # Attention's two launches have grids of their own for few queries.
        share = block.kernel.share if block.kernel.anchor.role is Role.CONTRACTION else 1
        self.launches.declare(
            block,
            (block.count * share,),
            block.shared_bytes,
            threads=block.threads,
            tensor_maps=ir.ArrayAttr.get(block.tensor_maps) if block.tensor_maps else None,
            persistent=block.is_persistent,
            dependent=block.gpu.overlaps_launches,
            flops=flops,
        )

    def _parameter_tags(self, block: Block) -> ir.ArrayAttr:
        """Extents are never written, nor are operands unless tied. Threads may share results.

        A read-only load is outside the memory model, and may be moved above a wait. So where an
        earlier kernel may still be writing, only weights have it.
        """
        kernel = block.kernel
        read_only, plain = ir.Attribute.parse("{llvm.noalias, llvm.readonly}"), ir.DictAttr.get({})
        unwritten = kernel.constants if block.gpu.overlaps_launches else kernel.arguments
        tags = [
            read_only if x in unwritten and x not in kernel.ties.values() else plain
            for x in kernel.arguments
        ]
        tags += [plain] * len(kernel.results) + [read_only] * bool(kernel.symbols)
        return ir.ArrayAttr.get(tags + [plain] * len(block.tensor_maps))


def _listed(chosen: Mapping[str, GpuSchedule]) -> str:
    return "; ".join(f"@{name} takes {schedule}" for name, schedule in chosen.items())


def _warn(option: str, others: Mapping[str, GpuSchedule]) -> None:
    if others:
        warnings.warn(f"{option} does not suit every kernel: {_listed(others)}", stacklevel=1)
