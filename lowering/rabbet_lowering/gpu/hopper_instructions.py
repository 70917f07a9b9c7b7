"""Hopper's own instructions: barriers in shared memory, tensor copies, and warpgroup products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from mlir import ir
from mlir.dialects import llvm, nvvm

from rabbet_lowering.emit.control import repeat, when
from rabbet_lowering.emit.scalar import Val, constant, ir_type
from rabbet_lowering.gpu.block import Block
from rabbet_lowering.gpu.instructions import address, struct_of, unpacked
from rabbet_lowering.gpu.machine import WARP
from rabbet_lowering.gpu.multipliers import MmaTile
from rabbet_lowering.gpu.shared_tiles import BANKS_BYTES, TileLayout
from rabbet_lowering.gpu.warp_tiles import Factor
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_runtime.extent import Extent

GROUP_WARPS = 4
_CLUSTER_SPACE = 7
_SWIZZLE_128 = 1 << 62
_REGISTER_KINDS = {"f32": "f", "i32": "r", "i64": "l"}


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


@dataclass(frozen=True)
class Turns:
    """A block's first `count` warpgroups take turns, each waiting on a named barrier of its own."""

    block: Block
    count: int

    @contextmanager
    def around(self) -> Iterator[None]:
        """All the turns. The last warpgroup gives the first its first, which takes one too many."""
        if self.count == 1:
            yield
            return
        with when(self.block.indices.less(self.count - 2, self._group)):
            self._pass_on()
        yield
        with when(self.block.indices.less(self._group, 1)):
            self._wait()

    @contextmanager
    def mine(self) -> Iterator[None]:
        self._wait()
        yield
        self._pass_on()

    @property
    def _group(self) -> Extent:
        return self.block.warp // GROUP_WARPS

    def _wait(self) -> None:
        if self.count > 1:
            number, threads = self._barrier(self._group)
            nvvm.barrier(None, barrier_id=number, number_of_threads=threads)

    def _pass_on(self) -> None:
        if self.count > 1:
            number, threads = self._barrier((self._group + 1) % self.count)
            nvvm.barrier_arrive(threads, barrier_id=number)

    def _barrier(self, group: Extent) -> tuple[ir.Value, ir.Value]:
        """Barrier 0 is the whole block's."""
        number = self.block.indices.emit(group + 1).convert("index_cast", "i32")
        return number.ir, constant(2 * GROUP_WARPS * WARP, "i32").ir


def publish_barriers() -> None:
    """Make initialised barriers visible to the tensor memory accelerator."""
    nvvm.fence_mbarrier_init()


def publish_to_accelerators() -> None:
    """Make what threads or cp.async wrote to shared memory visible to wgmma and to bulk copies."""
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


def store_box(source: ir.Value, tensor_map: ir.Value, corner: Sequence[Val]) -> None:
    """Start copying a box from shared memory to a tensor."""
    coordinates = [x.convert("index_cast", "i32").ir for x in corner]
    nvvm.cp_async_bulk_tensor_global_shared_cta(tensor_map, source, coordinates)


def commit_stores() -> None:
    nvvm.cp_async_bulk_commit_group()


def wait_for_stores_to_read(pending: int) -> None:
    """After this, only the latest `pending` groups may still need their shared memory."""
    nvvm.cp_async_bulk_wait_group(pending, read=True)


def wait_for_stores() -> None:
    nvvm.cp_async_bulk_wait_group(0)


def start_product(
    mine: MmaTile, totals: Sequence[Val] | None, lhs: Factor | Sequence[Val], rhs: Factor
) -> list[Val]:
    """Start adding `lhs` times `rhs` to `totals`, or to nothing, as one group.

    `lhs` is in shared memory, where the warpgroup takes 64 rows for each 16 of a warp's. Or it is
    four registers of halves for each 16 of the depth, and then there must be `totals`.
    """
    block, width = mine.block, len(mine.columns)
    depth = 32 // element_bytes(rhs.tile.layout.element)
    bands, rights = range(mine.rows.extent // 16), _descriptors(block, rhs, depth)
    # Operands must be written before the fence. Unpinned, LLVM sinks a first step's zeros below.
    if isinstance(lhs, Factor):
        lefts = [_descriptors(block, Factor(lhs.tile, lhs.first + 64 * i), depth) for i in bands]
    else:
        held = pinned(lhs)
    # wgmma lists a thread's totals by eight columns, two from each of its two rows.
    order = [at + row + i for at in range(0, width, 2) for row in (0, width) for i in (0, 1)]
    orders = [[2 * width * band + i for i in order] for band in bands]
    sums = [pinned([totals[i] for i in each]) if totals else [] for each in orders]

    nvvm.wgmma_fence_aligned()
    for band in bands:
        if isinstance(lhs, Factor):
            descriptors = list(zip(lefts[band], rights, strict=True))
            sums[band] = _from_shared(
                mine, sums[band], descriptors, lhs.tile.layout, rhs.tile.layout
            )
        else:
            for k, right in enumerate(rights):
                sums[band] = _from_registers(
                    mine, sums[band], held[4 * k : 4 * k + 4], right, rhs.tile.layout
                )
    nvvm.wgmma_commit_group_sync_aligned()
    by_place = dict(zip(chain(*orders), chain(*sums), strict=True))
    return [by_place[i] for i in range(len(by_place))]


def _from_shared(
    mine: MmaTile,
    sums: list[Val],
    steps: Sequence[tuple[Val, Val]],
    left: TileLayout,
    right: TileLayout,
) -> list[Val]:
    element, count, depth = mine.element, right.outer // 2, 32 // element_bytes(right.element)
    shape = ir.Attribute.parse(f"#nvvm.shape<m = 64, n = {right.outer}, k = {depth}>")
    majors = "row" if left.along_depth else "col", "col" if right.along_depth else "row"
    types = *mine.kinds, "s32" if element == "i32" else element
    struct = llvm.mlir_poison(type_ := struct_of(element, count))
    for position, total in enumerate(sums):
        struct = llvm.insertvalue(struct, total.ir, [position])
    for number, (a, b) in enumerate(steps):
        scales = "one" if sums or number else "zero", "one", "one"
        struct = nvvm.wgmma_mma_async(type_, struct, a.ir, b.ir, shape, *types, *scales, *majors)
    return unpacked(struct, element, count)


def _from_registers(
    mine: MmaTile, sums: list[Val], left: Sequence[Val], descriptor: Val, right: TileLayout
) -> list[Val]:
    """For halves. The nvvm dialect has no op for this form."""
    count = len(sums)
    d, a = _registers(0, count), _registers(2 * count, 4)
    opcode = f"wgmma.mma_async.sync.aligned.m64n{right.outer}k16.f32.{'.'.join(mine.kinds)}"
    text = f"{opcode} {d}, {a}, ${2 * count + 4}, 1, 1, 1, {int(not right.along_depth)};"
    return _assembly(text, sums, [*left, descriptor])


def wait_for_earlier_products() -> None:
    """Wait for all groups but the latest."""
    nvvm.wgmma_wait_group_sync_aligned(1)


def finish_products(totals: Sequence[Val], pending: int = 0) -> list[Val]:
    """Wait for all groups but the latest `pending`. No use of the totals is moved above that."""
    return pinned(totals, f"wgmma.wait_group.sync.aligned {pending};")


def pinned(values: Sequence[Val], instruction: str = "") -> list[Val]:
    """The values, in registers that LLVM must write before this point and read after it."""
    return _assembly(instruction, values)


def _assembly(text: str, updated: Sequence[Val], read: Sequence[Val] = ()) -> list[Val]:
    """Its operands are numbered: the results, what those start as, and then the others."""
    count, element = len(updated), updated[0].element
    constraints = [f"={_REGISTER_KINDS[element]}"] * count + list(map(str, range(count)))
    constraints += [_REGISTER_KINDS[value.element] for value in read]
    struct = llvm.inline_asm(
        struct_of(element, count),
        [value.ir for value in (*updated, *read)],
        text,
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    return unpacked(struct, element, count)


def _registers(first: int, count: int) -> str:
    return f"{{{', '.join(f'${first + i}' for i in range(count))}}}"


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
    offsets = (layout.unswizzled(0, k) for k in range(0, layout.depth, depth))
    lows = (start + (leading << 16 | at * element_bytes(layout.element) // 16) for at in offsets)
    return [low.convert("extui", "i64") | (_SWIZZLE_128 | stride << 32) for low in lows]
