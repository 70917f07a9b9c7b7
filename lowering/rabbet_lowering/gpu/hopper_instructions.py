"""Hopper's own instructions: barriers in shared memory, tensor copies, and warpgroup products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import llvm, nvvm

from rabbet_lowering.emit.control import repeat
from rabbet_lowering.emit.scalar import Val, constant, ir_type
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.instructions import address, struct_of, unpacked
from rabbet_lowering.gpu.shared_tiles import BANKS_BYTES
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_runtime.extent import Extent

_CLUSTER_SPACE = 7
_SWIZZLE_128 = 1 << 62


@dataclass(frozen=True)
class Barriers:
    """An array of mbarriers. One completes a phase when its arrivals and its bytes are all in."""

    block: Block
    buffer: Buffer

    def at(self, number: Extent) -> ir.Value:
        return address(self.block, self.buffer, number)

    def initialise(self, number: Extent, arrivals: int) -> None:
        nvvm.mbarrier_init(self.at(number), constant(arrivals, "i32").ir)

    def arrive(self, number: Extent) -> None:
        nvvm.mbarrier_arrive(None, self.at(number))

    def arrive_expecting(self, number: Extent, size: int) -> None:
        nvvm.mbarrier_arrive_expect_tx(None, self.at(number), constant(size, "i32").ir)

    def arrive_after_copies(self, number: Extent) -> None:
        """Arrive once this thread's cp.async copies so far are done, without waiting for them."""
        nvvm.cp_async_mbarrier_arrive(self.at(number), noinc=True)

    def wait(self, number: Extent, phase: Extent) -> None:
        """Wait for the end of a phase, of which only the parity counts. Phase -1 is over."""
        barrier = self.at(number)
        parity = self.block.indices.emit(phase % 2).convert("index_cast", "i32")

        def is_pending(_: list[Val]) -> Val:
            return ~Val(nvvm.mbarrier_try_wait(ir_type("i1"), barrier, parity.ir), "i1")

        repeat([], is_pending, lambda _: [])


def publish_barriers() -> None:
    """Make initialised barriers visible to the tensor memory accelerator."""
    nvvm.fence_mbarrier_init()


def publish_to_products() -> None:
    """Make what threads or cp.async wrote to shared memory visible to wgmma."""
    nvvm.fence_proxy("async.shared", space="cta")


def set_registers(count: int, action: str) -> None:
    """Have this warpgroup's threads "increase" or "decrease" to `count` registers."""
    nvvm.setmaxregister(count, action)


def acquire_tensor_map(tensor_map: ir.Value) -> None:
    """Have the accelerator see a map as the host last wrote it to global memory."""
    scope = ir.Attribute.parse("#nvvm.mem_scope<sys>")
    nvvm.fence_proxy_acquire(scope, tensor_map, constant(128, "i32").ir)


def copy_box(to: ir.Value, tensor_map: ir.Value, corner: Sequence[Val], barrier: ir.Value) -> None:
    """Start copying a box of a tensor to shared memory. Its bytes count towards `barrier`."""
    coordinates = [x.convert("index_cast", "i32").ir for x in corner]
    in_cluster = llvm.addrspacecast(llvm.PointerType.get(_CLUSTER_SPACE), to)
    nvvm.cp_async_bulk_tensor_shared_cluster_global(
        in_cluster, tensor_map, coordinates, barrier, []
    )


def start_product(
    block: Block, kinds: tuple[str, str], totals: Sequence[Val], lhs: Factor, rhs: Factor
) -> list[Val]:
    """Start adding 64 rows of `lhs` times all of `rhs` to `totals`, as one group."""
    left, right = lhs.tile.layout, rhs.tile.layout
    depth = 32 // element_bytes(left.element)
    shape = ir.Attribute.parse(f"#nvvm.shape<m = 64, n = {right.outer}, k = {depth}>")
    majors = "row" if left.along_depth else "col", "col" if right.along_depth else "row"
    steps = list(zip(*(_descriptors(block, f, depth) for f in (lhs, rhs)), strict=True))

    element = totals[0].element
    type_ = struct_of(element, len(totals))
    struct = llvm.mlir_poison(type_)
    # The totals must be written before the fence. Unpinned, LLVM sinks a first step's zeros below.
    for position, total in enumerate(_pinned(totals)):
        struct = llvm.insertvalue(struct, total.ir, [position])
    nvvm.wgmma_fence_aligned()
    for a, b in steps:
        options = *kinds, "s32" if element == "i32" else element, "one", "one", "one", *majors
        struct = nvvm.wgmma_mma_async(type_, struct, a.ir, b.ir, shape, *options)
    nvvm.wgmma_commit_group_sync_aligned()
    return unpacked(struct, element, len(totals))


def wait_for_earlier_products() -> None:
    """Wait for all groups but the latest."""
    nvvm.wgmma_wait_group_sync_aligned(1)


def finish_products(totals: Sequence[Val]) -> list[Val]:
    """Wait for all groups. The totals pass through the wait, so that no use is moved above it."""
    return _pinned(totals, "wgmma.wait_group.sync.aligned 0;")


def _pinned(totals: Sequence[Val], instruction: str = "") -> list[Val]:
    """The totals, in registers that LLVM must write before this point and read after it."""
    count, element = len(totals), totals[0].element
    outputs = ["=f" if element == "f32" else "=r"] * count
    constraints = ",".join(outputs + [str(i) for i in range(count)])
    struct = llvm.inline_asm(
        struct_of(element, count),
        [total.ir for total in totals],
        instruction,
        f"{constraints},~{{memory}}",
        has_side_effects=True,
    )
    return unpacked(struct, element, count)


def _descriptors(block: Block, factor: Factor, depth: int) -> list[Val]:
    """For each `depth` of a factor, where it starts and how it is laid out, in units of 16 bytes.

    The stride offset leads from eight lines to the next eight. The leading offset leads from one
    span to the next, which only a factor whose lines run across the depth needs.
    """
    tile, layout = factor.tile, factor.tile.layout
    pointer = address(block, tile.buffer, tile.offset(factor.first, 0))
    start = Val(llvm.ptrtoint(ir_type("i32"), pointer), "i32") >> 4 & 0x3FFF
    leading = 1 if layout.along_depth else layout.depth * BANKS_BYTES // 16
    stride = 8 * BANKS_BYTES // 16
    step = element_bytes(layout.element) if layout.along_depth else BANKS_BYTES
    lows = (start + (leading << 16 | k * step // 16) for k in range(0, layout.depth, depth))
    return [low.convert("extui", "i64") | (_SWIZZLE_128 | stride << 32) for low in lows]
