"""Reductions that are bound by memory, with a group of threads for each point of the result.

This serves softmax and normalisation, sums along any axes, and matrix-vector products. Neighbouring
threads always read neighbouring memory. If that runs along the reduction, they are one group and
combine by shuffles. If it runs across, they are of different groups, which use shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

from rabbet_lowering.emit.control import when
from rabbet_lowering.emit.scalar import Val, fold_lanes, select
from rabbet_lowering.gpu.block import Block, GpuSchedule, all_of
from rabbet_lowering.gpu.machine import WARP, power_of_two_above, typical
from rabbet_lowering.gpu.points import pack_if_depthwise, vector_width
from rabbet_lowering.gpu.product import Product
from rabbet_lowering.gpu.splitting import can_split
from rabbet_lowering.gpu.warp import combine_across
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, Shape, flatten, unflatten
from rabbet_lowering.kernel.reader import Reader, combiner
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, ceildiv, product

_THREADS = 128  # unless one group is larger
_LARGEST_GROUP = 512
_THREADS_PER_SM = 512  # enough to keep memory busy
_KEPT_VECTORS, _KEPT_ELEMENTS = 8, 32
_STEPS_WORTH_A_LAUNCH = 32
_SHORT_WINDOW = 64
_TYPICAL_POINTS, _TYPICAL_ROW, _TYPICAL_TOTAL = 1024, 256, 1 << 20

_Visit = Callable[[Reader, Index, Val | bool, list[Val]], list[Val]]


@register
@dataclass(frozen=True)
class GroupReduction(GpuSchedule):
    mnemonic = "group_reduction"
    benefit = 1
    along: bool  # whether lanes and neighbouring threads run along the reduction, or across it
    lanes: int
    threads: int
    split_k: int

    @classmethod
    def applies(cls, block: Block) -> bool:
        return bool(block.kernel.stages) and product(block.kernel.reduced) not in (0, 1)

    @classmethod
    def candidates(cls, block: Block) -> list[GroupReduction]:
        is_packed_along = block.once(_pack)
        kernel = block.kernel
        parallel, reduced = kernel.frame.parallel, kernel.reduced
        points = typical(product(parallel), _TYPICAL_POINTS)
        # With few points, the reduction is what is large; unless it only checks a lookup's indices.
        is_check = not parallel and kernel.anchor.computations >= {"arith.select", "arith.maxsi"}
        guess = _TYPICAL_ROW if is_check else max(_TYPICAL_ROW, _TYPICAL_TOTAL // points**2)
        length = typical(product(reduced), guess)
        is_window = kernel.anchor.role is Role.WINDOW or kernel.anchor.is_convolution
        if length <= 1 or (is_window and length <= _SHORT_WINDOW and points >= length):
            return []

        return [cls.sized(block, is_packed_along or _runs_along(block), points, length)]

    @classmethod
    def alternatives(cls, block: Block) -> list[GroupReduction]:
        usual = cls.candidates(block)
        return usual + [other for each in usual for other in each.neighbours(block.kernel)]

    def neighbours(self, kernel: Kernel, most_rows: int | None = None) -> Iterator[Self]:
        """With groups of other sizes, or other splits."""
        for times, over in ((2, 1), (1, 2), (4, 1), (1, 4)):
            if 1 <= (threads := self.threads * times // over) <= _LARGEST_GROUP:
                yield replace(self, threads=threads)
            if (pieces := self.split_k * times // over) and can_split(kernel, pieces, most_rows):
                yield replace(self, split_k=pieces)

    @classmethod
    def sized(cls, block: Block, along: bool, points: int, length: int) -> Self:
        """For about so many points, each of which reduces `length` terms."""
        kernel = block.kernel
        parallel, reduced = kernel.frame.parallel, kernel.reduced
        if along:
            width = vector_width(block, range(len(parallel), len(parallel) + len(reduced)), reduced)
            groups, length = points, length // width
            members = _members_along(block, groups, length, width)
        else:
            width = vector_width(block, range(len(parallel)), parallel)
            groups = max(points // width, 1)
            members = _members_across(block, groups, length)

        wanted = block.gpu.sms * _THREADS_PER_SM // (groups * members)
        steps = length // members
        split_k = max(1, min(wanted, steps // 8)) if steps >= _STEPS_WORTH_A_LAUNCH else 1
        return cls(along, width, members, split_k if can_split(kernel, split_k) else 1)

    def objection(self, block: Block) -> str | None:
        count = product(block.kernel.reduced if self.along else block.kernel.frame.parallel)
        return None if count % self.lanes == 0 else f"lanes must divide {count}"

    def pack(self, block: Block) -> None:
        block.once(_pack)

    def emit(self, block: Block) -> None:
        self.pack(block)
        _Group(block, self, block.kernel.reduced).compute()


class FewRows(GroupReduction):
    """A matmul's second schedule. It reads a weight in the layout that the tiles have chosen."""

    @classmethod
    def beside_tiles(cls, block: Block) -> Self:
        of, weight = Contraction(block), block.once(Product).weight
        points = typical(product((*of.batch, of.columns)), _TYPICAL_POINTS)
        length = typical(product(of.depth), _TYPICAL_ROW)
        return cls.sized(block, weight.access.along_depth, points, length)

    def pack(self, block: Block) -> None:
        block.once(Product)


def combine_partials(block: Block, length: int) -> None:
    """The second launch of a split kernel, whose last arguments are the first one's results."""
    kernel = block.kernel
    partials = dict(zip(kernel.anchors, kernel.partials, strict=True))
    innermost = next((n for n in reversed(kernel.frame.parallel) if n != 1), 1)
    width = next(w for w in (4, 2, 1) if innermost % w == 0)
    members = _members_across(block, typical(kernel.anchor.size, _TYPICAL_TOTAL) // width, length)
    _Group(block, GroupReduction(False, width, members, 1), (length,), partials).compute()


def _pack(block: Block) -> bool:
    """Returns whether it has laid a quantised weight out along the depth, as its scales run."""
    block.once(pack_if_depthwise)
    anchor = block.kernel.anchor
    if anchor.role is not Role.CONTRACTION or anchor.is_convolution:
        return False
    of = Contraction(block)
    return of.quantised(1) is not None and of.pack_rhs(1) is not None


def _runs_along(block: Block) -> bool:
    """Whether memory is more nearly contiguous along the reduction than across it."""
    kernel = block.kernel
    shape, rank = kernel.frame.parallel + kernel.reduced, len(kernel.frame.parallel)
    across = [axis for axis in range(rank) if shape[axis] != 1]
    if not across:
        return True
    along = max(axis for axis in range(rank, len(shape)) if shape[axis] != 1)
    scattered = [block.count_scattered(range(axis, axis + 1), 2) for axis in (along, across[-1])]
    return scattered[0] < scattered[1]


def _kept_vectors(width: int) -> int:
    """How much of a row one thread holds in registers from pass to pass."""
    return min(_KEPT_VECTORS, _KEPT_ELEMENTS // width)


def _members_along(block: Block, groups: int, vectors: int, width: int) -> int:
    """A warp at most, unless a row would not fit in its registers or the chip would stand idle."""
    members = min(power_of_two_above(vectors), WARP)
    while members < _LARGEST_GROUP and vectors > 2 * members:
        fits = vectors <= members * _kept_vectors(width) or len(block.kernel.stages) == 1
        if fits and groups * members >= block.gpu.sms * _THREADS:
            break
        members *= 2
    return members


def _members_across(block: Block, groups: int, length: int) -> int:
    """As many as fill the chip, while eight groups to a block still read whole sectors."""
    most = 2 * _THREADS // min(power_of_two_above(groups), 8)
    wanted = block.gpu.sms * _THREADS_PER_SM // max(groups, 1)
    return min(most, power_of_two_above(min(wanted, length // 4)))


class _Group:
    """Threads that have no point, or no more of its row, repeat the last and store nothing.

    So all of a block takes the same path, as shuffles and barriers need.
    """

    def __init__(
        self,
        block: Block,
        plan: GroupReduction,
        reduced: Shape,
        partials: dict[Tensor, Tensor] | None = None,
    ) -> None:
        self._block, self._plan, self._reduced, self._partials = block, plan, reduced, partials
        self._lanes = lanes = Lanes(plan.lanes)
        self._point_lanes, self._row_lanes = (SCALAR, lanes) if plan.along else (lanes, SCALAR)
        parallel = block.kernel.frame.parallel
        groups = product(parallel) // self._point_lanes.width

        most = (_THREADS if plan.along else 2 * _THREADS) // plan.threads
        self._slots = max(min(most, power_of_two_above(typical(groups, most))), 1)
        self._slots = max(self._slots, WARP // plan.threads)
        counts = plan.split_k, ceildiv(groups, self._slots)
        self._part, number = block.launch(counts, self._slots * plan.threads)
        if plan.along:
            self._slot, self._member = block.digits(block.thread, (self._slots, plan.threads))
        else:
            self._member, self._slot = block.digits(block.thread, (plan.threads, self._slots))
        group, self._has_point = self._clamp(number * self._slots + self._slot, groups)
        self._point = unflatten(group * self._point_lanes.width + self._point_lanes.lane, parallel)

        self._vectors = product(reduced) // self._row_lanes.width
        self._steps = ceildiv(self._vectors, plan.threads * plan.split_k)
        self._known: dict[Tensor, Val] = {}
        # A reader remembers its values, so one for each step keeps the row in registers.
        self._unrolled: list[tuple[Reader, Index, Val | bool]] | None = None
        if isinstance(self._steps, int) and self._steps <= _kept_vectors(plan.lanes):
            self._unrolled = [self._step(step) for step in range(self._steps)]

    def compute(self) -> None:
        block, kernel = self._block, self._block.kernel
        for stage in kernel.stages:
            self._reduce(stage)

        with when(all_of([self._has_point, block.indices.less(self._member, 1)])):
            if self._plan.split_k == 1:
                reader = block.reader(self._point_lanes, self._known)
                block.store(reader, self._point, kernel.point_results)
            else:
                for number, anchor in enumerate(kernel.anchors):
                    total = self._known[anchor]
                    block.store_partial(number, self._part, self._point, total, self._point_lanes)

        def store(reader: Reader, point: Index, is_inside: Val | bool, _: list[Val]) -> list[Val]:
            with when(all_of([self._has_point, is_inside])):
                block.store(reader, point, kernel.row_results)
            return []

        if self._plan.split_k == 1 and kernel.row_results:
            self._traverse(store, [])

    def _clamp(self, position: Extent, count: Extent) -> tuple[Extent, Val | bool]:
        indices = self._block.indices
        is_inside = indices.less(position, count)
        return position if is_inside is True else indices.minimum(position, count - 1), is_inside

    def _step(self, step: Extent) -> tuple[Reader, Index, Val | bool]:
        position = (self._part * self._steps + step) * self._plan.threads + self._member
        vector, is_inside = self._clamp(position, self._vectors)
        at = unflatten(vector * self._row_lanes.width + self._row_lanes.lane, self._reduced)
        return Reader(self._block.memory, self._lanes, self._known), self._point + at, is_inside

    def _traverse(self, visit: _Visit, carried: list[Val]) -> list[Val]:
        if self._unrolled is not None:
            for step in self._unrolled:
                carried = visit(*step, carried)
            return carried
        with self._block.indices.loops([self._steps], carried) as nest:
            nest.carried = visit(*self._step(nest.index[0]), nest.carried)
        return nest.carried

    def _term(self, reader: Reader, anchor: Tensor, point: Index) -> Val:
        if self._partials is None:
            return reader.term(anchor, point)
        return reader.read(self._partials[anchor], (point[-1], *point[:-1]))

    def _reduce(self, stage: Sequence[Tensor]) -> None:
        def add(
            reader: Reader, point: Index, is_inside: Val | bool, totals: list[Val]
        ) -> list[Val]:
            updated = []
            for anchor, total in zip(stage, totals, strict=True):
                new = combiner(anchor)(total, self._term(reader, anchor, point))
                if isinstance(is_inside, Val):
                    new = select(is_inside, new, total)
                updated.append(total if is_inside is False else new)
            return updated

        start = [self._block.reader().identity(a).broadcast(self._plan.lanes) for a in stage]
        combine = self._combine_along if self._plan.along else self._combine_across
        for anchor, total in zip(stage, self._traverse(add, start), strict=True):
            self._known[anchor] = combine(combiner(anchor), total)

    def _combine_along(self, combine: Callable[[Val, Val], Val], total: Val) -> Val:
        block, warps = self._block, self._plan.threads // WARP
        total = combine_across(combine, fold_lanes(combine, total), min(self._plan.threads, WARP))
        if warps <= 1:
            return total
        totals = block.shared(total.element, self._slots * warps)
        with when(block.indices.less(self._member % WARP, 1)):
            totals.store(self._slot * warps + self._member // WARP, total)
        block.barrier()
        return combine_across(
            combine, totals.load(self._slot * warps + self._member % warps), warps
        )

    def _combine_across(self, combine: Callable[[Val, Val], Val], total: Val) -> Val:
        """In rounds. In each, a member reads the totals of up to eight runs of members."""
        block, lanes, members = self._block, self._lanes, self._plan.threads
        shape = (members, self._slots, lanes.width)
        distance = 1
        while distance < members:
            if block.shared_bytes:
                block.recycle_shared()
            totals = block.shared(total.element, members * self._slots * lanes.width)
            totals.store(flatten((self._member, self._slot, lanes.lane), shape), total, lanes)
            block.barrier()
            count = min(members // distance, 8)
            first = self._member - self._member % (distance * count)
            places = [(first + i * distance, self._slot, lanes.lane) for i in range(count)]
            total = reduce(combine, [totals.load(flatten(at, shape), lanes) for at in places])
            distance *= count
        return total
