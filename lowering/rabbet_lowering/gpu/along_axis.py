"""Ops that go along rows in order. A long row gets a block, and a short one a single thread."""

from __future__ import annotations

from dataclasses import dataclass

from rabbet_lowering.emit.control import repeat, when
from rabbet_lowering.emit.scalar import Val, select
from rabbet_lowering.gpu.block import Block, GpuSchedule
from rabbet_lowering.gpu.index_width import LIMIT
from rabbet_lowering.gpu.machine import WARP, power_of_two_above, typical
from rabbet_lowering.gpu.points import one_thread_each
from rabbet_lowering.gpu.warp import each_that, scan_across
from rabbet_lowering.kernel.along_axis import (
    SERIAL,
    Entries,
    Rows,
    Scatter,
    begin_scan,
    compute_row,
    scattered_axes,
)
from rabbet_lowering.kernel.indices import SCALAR
from rabbet_lowering.kernel.layout import Index, unflatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.suppression import Visit, suppress_row
from rabbet_runtime.extent import Extent, ceildiv, product

_LONG = 32
_MOST_THREADS, _WARPS = 512, 4
_THREADS_PER_SM = 256
_TYPICAL_LENGTH, _TYPICAL_COUNT = 512, 16


def _length(block: Block) -> int:
    return typical(product(Rows.of(block.kernel).along), _TYPICAL_LENGTH)


def _count(block: Block) -> int:
    rows = Rows.of(block.kernel)
    return typical(product(rows.before + rows.after), _TYPICAL_COUNT)


def _spare_threads(block: Block) -> int:
    """How many the chip has for each row."""
    return block.gpu.sms * _THREADS_PER_SM // _count(block)


@register
@dataclass(frozen=True)
class SerialRows(GpuSchedule):
    mnemonic = "serial_rows"

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.op_name in SERIAL

    @classmethod
    def candidates(cls, block: Block) -> list[SerialRows]:
        return [cls()]

    def emit(self, block: Block) -> None:
        rows = Rows.of(block.kernel)
        shape, cut = rows.before + rows.after, len(rows.before)
        with block.below(one_thread_each(block, product(shape)), product(shape)) as row:
            index = unflatten(row, shape)
            compute_row(block, index[:cut], index[cut:], SCALAR)


@register
@dataclass(frozen=True)
class OwnedScatter(GpuSchedule):
    """Each element has one owner, which applies its updates in order. So no atomics are needed."""

    mnemonic = "owned_scatter"
    benefit = 1
    owners: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.op_name == "rabbet.scatter"

    @classmethod
    def candidates(cls, block: Block) -> list[OwnedScatter]:
        anchor = block.kernel.anchor
        indices, length = (
            anchor.operands[2],
            typical(product(scattered_axes(anchor)), _TYPICAL_LENGTH),
        )
        of_row = indices.shape[len(Rows.of(block.kernel).before) :]
        updates = max(typical(product(of_row), _TYPICAL_COUNT), 1)
        owners = min(2 * _spare_threads(block), length // 4, 8 * WARP * length // updates)
        return [cls(power_of_two_above(min(owners, updates) if block.kernel.tied else owners))]

    def objection(self, block: Block) -> str | None:
        is_fine = self.owners == 1 or self.owners * _count(block) <= LIMIT
        return None if is_fine else "there would be more threads than an index can count"

    def emit(self, block: Block) -> None:
        """A warp looks through 32 indices at a time, for those that any of its threads own."""
        if self.owners == 1:
            return SerialRows().emit(block)
        rows, indices = Rows.of(block.kernel), block.indices
        width = product(rows.after)
        shape = (*rows.before, ceildiv(self.owners * width, WARP))
        (number,) = block.launch([ceildiv(product(shape), _WARPS)], _WARPS * WARP)
        with block.below(number * _WARPS + block.warp, product(shape)) as warp:
            *before, part = block.digits(warp, shape)
            row, mine = (
                Scatter(block, tuple(before), SCALAR, self.owners),
                part * WARP + block.thread_in_warp,
            )
            first, last = (indices.emit((part * WARP + i) // width) for i in (0, WARP - 1))
            count, owners = product(row.updates), (self.owners, *rows.after)

            with block.below(mine, product(owners)) as thread:
                owner, *after = block.digits(thread, owners)
                row.copy(tuple(after), owner)
            with indices.loops([ceildiv(count, WARP)]) as nest:
                position = nest.index[0] * WARP + block.thread_in_warp
                whose = row.owner_of(unflatten(indices.minimum(position, count - 1), row.updates))
                is_ours = (
                    (whose >= first)
                    & (whose <= last)
                    & (indices.emit(position) < indices.emit(count))
                )
                with each_that(is_ours) as lane, block.below(mine, product(owners)) as thread:
                    update = indices.named(nest.index[0] * WARP + indices.variable(lane), count)
                    owner, *after = block.digits(thread, owners)
                    row.apply(unflatten(update, row.updates), tuple(after), owner)


def _launch_by_row(block: Block, threads: int) -> tuple[Index, Extent, Index]:
    """The index before this block's row, its length, and the index after it."""
    rows = Rows.of(block.kernel)
    index = block.launch(rows.before + rows.after, threads)
    return index[: len(rows.before)], rows.along[0], index[len(rows.before) :]


@register
@dataclass(frozen=True)
class BlockScan(GpuSchedule):
    """Scans a piece of the row at a time: within each warp, and then over the warps' totals."""

    mnemonic = "block_scan"
    benefit = 1
    threads: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.op_name in ("rabbet.scan", "rabbet.compact")

    @classmethod
    def candidates(cls, block: Block) -> list[BlockScan]:
        length, spare = _length(block), _spare_threads(block)
        if length <= _LONG or (spare <= 1 and product(Rows.of(block.kernel).after) != 1):
            return []
        return [cls(max(WARP, min(power_of_two_above(min(length, spare)), _MOST_THREADS)))]

    def emit(self, block: Block) -> None:
        before, length, after = _launch_by_row(block, self.threads)
        scan, indices = begin_scan(block, before, block.thread, self.threads), block.indices
        combine, identity = scan.combine, scan.identity
        totals = block.shared(identity.element, self.threads // WARP)
        with indices.loops([ceildiv(length, self.threads)], [identity]) as nest:
            position = nest.index[0] * self.threads + block.thread
            # Past the end, a thread repeats the last element. That reaches no total that is used.
            index = (*before, indices.minimum(position, length - 1), *after)
            mine = scan_across(
                combine, scan.term(index, SCALAR), indices.emit(block.thread_in_warp)
            )
            with when(indices.less(WARP - 2, block.thread_in_warp)):
                totals.store(block.warp, mine)
            block.barrier()
            earlier = running = nest.carried[0]
            for warp in range(self.threads // WARP):
                running = combine(running, totals.load(warp))
                earlier = select(indices.emit(block.warp) > warp, running, earlier)
            block.barrier()
            with when(indices.less(position, length)):
                scan.store(index, combine(earlier, mine), SCALAR)
            nest.carried = [running]


@register
@dataclass(frozen=True)
class BlockSuppression(GpuSchedule):
    """All the threads go through the boxes together, and share out those after each one kept."""

    mnemonic = "block_suppression"
    threads: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.op_name == "rabbet.suppress"

    @classmethod
    def candidates(cls, block: Block) -> list[BlockSuppression]:
        return [cls(max(WARP, min(power_of_two_above(_length(block)), _MOST_THREADS)))]

    def emit(self, block: Block) -> None:
        def sweep(count: Extent, visit: Visit) -> None:
            with block.indices.loops([ceildiv(count - block.thread, self.threads)]) as nest:
                visit(nest.index[0] * self.threads + block.thread, SCALAR)
            block.barrier()

        suppress_row(block, _launch_by_row(block, self.threads)[0], sweep)


@register
@dataclass(frozen=True)
class BitonicSort(GpuSchedule):
    """A sorting network, in shared memory if a row fits. Ties go by position, so it is stable.

    Every comparison puts the smaller entry first. The row then behaves as if it were padded to a
    power of two with entries that are larger than all, and those never need to be there.
    """

    mnemonic = "bitonic_sort"
    benefit = 1
    threads: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return block.kernel.anchor.op_name == "rabbet.sort"

    @classmethod
    def candidates(cls, block: Block) -> list[BitonicSort]:
        length = _length(block)
        return [cls(min(power_of_two_above(length) // 2, _MOST_THREADS))] if length > _LONG else []

    def emit(self, block: Block) -> None:
        indices = block.indices
        before, length, after = _launch_by_row(block, self.threads)
        results = entries = Entries(block, before, after)
        end, size = indices.emit(length), element_bytes(results.values.element) + 8
        if isinstance(length, int) and length * size < block.gpu.portable_shared_bytes - 16:
            entries = _SharedEntries(block, length)
        with indices.loops([ceildiv(length - block.thread, self.threads)]) as nest:
            position = indices.named(nest.index[0] * self.threads + block.thread, length)
            entries.put(indices.emit(position), results.given(position))

        def first_of_pair(pair: Val, distance: Val) -> Val:
            return pair * 2 - (pair & distance - 1)

        def compare_all(state: list[Val]) -> list[Val]:
            """One round in merging sorted runs. In the first, a run meets the next one mirrored."""
            run, distance = state
            flipped = select(distance.eq(run), run * 2 - 1, distance)

            def compare(pair: list[Val]) -> list[Val]:
                low = first_of_pair(pair[0], distance)
                high = low ^ flipped
                with when(high < end), when(entries.precedes(entries.get(high), entries.get(low))):
                    entries.swap(low, high)
                return [pair[0] + self.threads]

            block.barrier()
            first = [indices.emit(block.thread)]
            repeat(first, lambda pair: first_of_pair(pair[0], distance) < end, compare)
            is_merged = distance.eq(1)
            return [select(is_merged, run * 2, run), select(is_merged, run * 2, distance >> 1)]

        repeat([indices.emit(1)] * 2, lambda state: state[0] < end, compare_all)
        block.barrier()
        wanted = results.wanted(length)
        with indices.loops([ceildiv(wanted - block.thread, self.threads)]) as nest:
            at = nest.index[0] * self.threads + block.thread
            results.finish(at, entries.get(indices.emit(at))[1])
        if wanted != length:
            with indices.loops([ceildiv(length - wanted - block.thread, self.threads)]) as nest:
                results.clear(wanted + nest.index[0] * self.threads + block.thread)


class _SharedEntries(Entries):
    def __init__(self, block: Block, length: int) -> None:
        super().__init__(block, (), ())
        self._buffers = [block.shared(result.element, length) for result in block.kernel.anchors]

    def _offset(self, position: Val) -> Extent:
        return self._emitter.indices.variable(position)
