"""3×3 convolutions by Winograd's method, where that is faster than multiplying directly.

The image is cut into overlapping square patches. Patches and filters are transformed, multiplied
point by point, and transformed back. Summed over the channels, each point is a matrix product,
with a row for each patch.

Bytes are transformed into 16-bit integers, and their sums are exact.

The transforms mix a patch's pixels, so a float's rounding error is in proportion to the largest
of them, even one outside its window. A patch is therefore computed again, directly, if one of its
windows holds only values far smaller than that. Weights can hide this, so results are judged too.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from rabbet_lowering.cpu.dots import multiply_add_pairs, regrouped
from rabbet_lowering.cpu.task import CACHE_LINE, CpuSchedule, Task
from rabbet_lowering.cpu.tiles import Tile, Upcoming, across, bands, multiply
from rabbet_lowering.cpu.turning import Turned, stores_across
from rabbet_lowering.emit.control import branch, repeat, when
from rabbet_lowering.emit.scalar import (
    Val,
    apply,
    both,
    constant,
    fma,
    fold_lanes,
    maximum,
    minimum,
    select,
)
from rabbet_lowering.graph.exactness import has_exact_filter
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, any_index, flatten, unflatten
from rabbet_lowering.kernel.schedule import register
from rabbet_lowering.kernel.toom_cook import FILTERINGS
from rabbet_runtime.extent import Extent, ceildiv, product
from rabbet_runtime.memory import Array

_BLOCK_PATCHES = 30
_TYPICAL_SIDE = 28  # what the cost model takes a symbolic height or width to be
_WIDEST_RATIO = 16  # of a patch's largest value to that of any of its windows
_WIDEST_OUTPUT_RATIO = 4096  # of a filter's largest output in a patch to its second smallest
_MANY_ZEROS = 1 / 16
_MOST_CHANNELS = 2**31 // (4 * 9 * 255 * 128)  # of bytes, for four times a sum to fit in int32

# The cost model counts vector multiply-adds. These are what else there is, in the same unit.
_COST_OF_TRANSFORM = 8  # for one vector at one point of a patch
_COST_OF_WEIGHT_BYTE = 0.5  # streamed from memory


@register
@dataclass(frozen=True)
class Winograd(CpuSchedule):
    mnemonic = "winograd"
    benefit = 3
    outputs: int  # along each side of a patch
    rows: int
    vectors: int
    lanes: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        anchor = task.kernel.anchor
        if not anchor.is_convolution or len(anchor.loops) != 7:
            return False
        if len(anchor.shape) != 4 or anchor.weight_loops != {3}:
            return False
        n, y, x, _, i, j, c = loops = any_index(anchor.loops, "w")
        of = Contraction(task)
        if anchor.maps[0](loops) != (n, y + i, x + j, c) or of.depth[:2] != (3, 3):
            return False
        is_fixed = isinstance(of.depth[2], int) and isinstance(of.columns, int)
        is_whole = is_fixed and of.depth[2] % (task.machine.lanes("f32") * _step(task)) == 0
        is_plain = of.is_plain(1) if anchor.element == "f32" else _is_of_bytes(of)
        return is_whole and of.has_constant_rhs and is_plain

    @classmethod
    def candidates(cls, task: Task) -> Iterator[Winograd]:
        """Those that clearly beat the direct form."""
        has_faster_unit = _step(task) > 1 and (
            task.machine.dot != "none" or not task.machine.is_x86
        )
        return iter(()) if has_faster_unit else cls._within(task, 0.8)

    @classmethod
    def alternatives(cls, task: Task) -> Iterator[Winograd]:
        usual = list(cls._within(task, math.inf))
        yield from usual
        for each in usual:
            for tile in each.tile.others(task.machine, _patches(task, each.outputs)):
                yield replace(each, rows=tile.rows, vectors=tile.vectors)

    @classmethod
    def _within(cls, task: Task, share: float) -> Iterator[Winograd]:
        """One for each size of patch that costs less than this `share` of the direct form."""
        if (found := Contraction(task).rhs_constant) is None:
            return
        (weight, layout), is_exact, faster = found, _step(task) > 1, []
        for side in [2] if is_exact else FILTERINGS:
            patches, outputs = _patches(task, side), task.kernel.anchor.shape[3]
            tile = Tile.choose(task.machine, "f32", patches, outputs)
            candidate = cls(side, tile.rows, tile.vectors, tile.lanes)
            if candidate.cost(task) < share * _cost(task, 1, 9, 0):
                faster.append(candidate)
        stored = task.launches.contents(task.kernel, weight)
        views = (layout.view(array).reshape(layout.shape[-4:]) for array in stored)
        if faster and (is_exact or not any(map(_invites_exactness, views))):
            yield from faster

    def cost(self, task: Task) -> float:
        return _cost(task, self.outputs, FILTERINGS[self.outputs].inputs ** 2, _COST_OF_TRANSFORM)

    def objection(self, task: Task) -> str | None:
        if _step(task) > 1 and self.outputs != 2:
            return "for bytes, a patch has 2 outputs along each side"
        return self.tile.objection(task.machine)

    def pack(self, task: Task) -> None:
        Contraction(task).pack_rhs(self.tile.columns, _step(task) > 1, self.outputs)

    def emit(self, task: Task) -> None:
        self.pack(task)
        (_OfBytes if _step(task) > 1 else _OfFloats)(task, self).compute()

    @property
    def tile(self) -> Tile:
        return Tile("f32", self.rows, self.vectors, self.lanes)


def _step(task: Task) -> int:
    """How many channels a 32-bit lane holds, once they are transformed."""
    return 1 if task.kernel.anchor.element == "f32" else 2


def _patches(task: Task, side: int) -> Extent:
    images, height, width, _ = task.kernel.anchor.shape
    return images * ceildiv(height, side) * ceildiv(width, side)


def _is_of_bytes(of: Contraction) -> bool:
    """Whether an int32 sum takes bytes, times the signed bytes of a stored weight."""
    image, weight = of.quantised(0), of.quantised(1)
    if not (image and weight and image.bits == weight.bits == 8 and of.anchor.element == "i32"):
        return False
    is_stored = of.depth_strides(1, weight.values) is not None
    is_shallow = isinstance(of.depth[2], int) and of.depth[2] <= _MOST_CHANNELS
    return is_stored and is_shallow and not weight.is_unsigned


def _invites_exactness(weights: Array) -> bool:
    """Whether the direct form ignores many pixels, or sums small integers without rounding.

    `weights` is [3, 3, channels, filters].
    """
    is_zero, many = weights == 0, _MANY_ZEROS * weights.size
    # Nine zeros transform to zeros, and so do ignore their channel.
    if (zeros := np.count_nonzero(is_zero)) > many and zeros - 9 * is_zero.all((0, 1)).sum() > many:
        return True
    return has_exact_filter(weights)


def _cost(task: Task, side: int, points: int, of_transform: float) -> float:
    """With so many `points` to multiply for each patch of `side` squared outputs."""
    images, *sides, outputs = task.kernel.anchor.shape
    channels, lanes = task.kernel.reduced[2] // _step(task), task.machine.lanes("f32")
    assert isinstance(channels, int) and isinstance(outputs, int)
    lengths = (n if isinstance(n, int) else _TYPICAL_SIDE for n in sides)
    patches = (images if isinstance(images, int) else 1) * math.prod(-(-n // side) for n in lengths)
    multiplying = patches * channels * -(-outputs // lanes)
    streaming = channels * outputs * 4 * _COST_OF_WEIGHT_BYTE
    transforming = patches * (channels + outputs) / lanes * of_transform
    return points * (max(multiplying, streaming) + transforming)


class _Convolution(ABC):
    """`_channels` counts lanes of 32 bits."""

    def __init__(
        self, task: Task, schedule: Winograd, multiply_add: Callable[[Val, Val, Val], Val] = fma
    ) -> None:
        self._task = task
        self._filtering = filtering = FILTERINGS[schedule.outputs]
        self._anchor = anchor = task.kernel.anchor
        images, height, width, self._outputs = anchor.shape
        self._channels = task.kernel.reduced[2] // _step(task)
        side = filtering.outputs
        self._grid: Shape = (images, ceildiv(height, side), ceildiv(width, side))
        patches = product(self._grid)
        self._tile = tile = replace(
            schedule.tile, element=anchor.element, multiply_add=multiply_add
        )
        self._points = filtering.inputs**2

        (weight,) = (argument for argument, packing in task.packings.items() if packing.winograd)
        self._weights = task.memory.buffers[weight]
        self._weights_start = task.packings[weight].transformed_start

        # Each group of panels transforms the patches anew, so there are only as many as cores need.
        blocks = ceildiv(patches, _BLOCK_PATCHES)
        self._panels = ceildiv(self._outputs, tile.columns)
        cores = task.machine.cores
        groups = cores // math.gcd(cores, blocks) if isinstance(blocks, int) else cores
        block_patches, group_panels = ceildiv(patches, blocks), ceildiv(self._panels, groups)
        counts = ceildiv(patches, block_patches), ceildiv(self._panels, group_panels)
        block, group = task.split(*counts)
        assert isinstance(group_panels, int)
        part = task.divide(group_panels * ceildiv(block_patches, tile.rows))
        of_panels, of_patches = part.in_two_ways(group_panels)
        own = task.indices.piece(block, block_patches, patches)
        self._first, self._count = of_patches.of(*own, tile.rows)
        own = task.indices.piece(group, group_panels, self._panels)
        self._first_panel, self._panel_count = of_panels.of(*own)

        # A line of padding keeps a patch's points out of each other's cache sets.
        self._input_pitch = block_patches * self._channels + CACHE_LINE // 4
        self._product_pitch = (block_patches + tile.rows + 1) * tile.columns
        self._inputs = task.scratch(tile.element, self._points * self._input_pitch)
        self._products = task.scratch(tile.element, self._points * self._product_pitch)
        widest = max(tile.columns, task.machine.lanes("f32"))
        self._square = task.scratch(tile.element, self._points * widest)
        self._results = task.scratch(tile.element, side * side * tile.columns)
        self._block_patches = block_patches

        self._turned = None
        with task.draft():
            row = task.unknown(anchor.shape[:2])
        if stores_across(task, lambda x, column: (*row, x, column), width, self._outputs):
            most = self._turned_row(0, side) + tile.lanes  # a square may reach past the last
            self._turned = Turned(task, tile.element, most, tile.columns)

    @abstractmethod
    def _pixel(self, point: Extent, pixel: Index, channel: Extent, lanes: Lanes) -> Val:
        """The image's `pixel`, which lies at this `point` of a patch, from a `channel` on."""

    @abstractmethod
    def _transform_input(self, values: Sequence[Val]) -> list[Val]: ...

    @abstractmethod
    def _mend(self, patch: Extent, column: Extent, lanes: Lanes) -> None:
        """Make `_results` right, where they have just been transformed back."""

    def compute(self) -> None:
        task = self._task
        with task.indices.loops([self._count]) as nest:
            self._transform_patch(nest.index[0])
        with task.indices.loops([self._panel_count]) as panels:
            panel = task.indices.named(self._first_panel + panels.index[0], self._panels)
            with task.indices.loops([self._points]) as nest:
                self._multiply(panel, nest.index[0])
            with task.indices.loops([self._count]) as nest:
                start = panel * self._tile.columns
                finish = partial(self._finish_patch, nest.index[0], start)
                across(task, self._tile, start, self._outputs, finish)
            if self._turned is not None:
                self._finish_turned(self._turned, start)

    def _corner(self, patch: Extent) -> Index:
        """The image, row and column at which a patch of the block begins."""
        number = self._task.indices.named(self._first + patch, product(self._grid))
        image, *corner = unflatten(number, self._grid)
        return image, *(position * self._filtering.outputs for position in corner)

    def _transform(
        self,
        transform: Callable[[Sequence[Val]], list[Val]],
        lanes: Lanes,
        read: Callable[[Extent, int], Val],
        write: Callable[[int, Extent, Val], None],
    ) -> None:
        """Transform each row of a square, and then each column."""
        loops, side = self._task.indices.loops, self._filtering.inputs

        def offset(row: Extent, column: Extent) -> Extent:
            return (row * side + column) * lanes.width + lanes.lane

        with loops([side]) as nest:
            row = transform([read(nest.index[0], column) for column in range(side)])
            for column, value in enumerate(row):
                self._square.store(offset(nest.index[0], column), value, lanes)
        with loops([len(row)]) as nest:
            values = [self._square.load(offset(i, nest.index[0]), lanes) for i in range(side)]
            for i, value in enumerate(transform(values)):
                write(i, nest.index[0], value)

    def _transform_patch(self, patch: Extent) -> None:
        task, image = self._task, self._anchor.operands[0]
        lanes, side = Lanes(task.machine.lanes("f32")), self._filtering.inputs
        n, top, left = self._corner(patch)
        # A patch that overhangs repeats the edge, which reaches only outputs that are dropped.
        columns = [task.indices.minimum(left + j, image.shape[2] - 1) for j in range(side)]
        with task.indices.loops([self._channels // lanes.width]) as nest:
            channel = nest.index[0] * lanes.width + lanes.lane

            def read(i: Extent, j: int) -> Val:
                row = task.indices.minimum(top + i, image.shape[1] - 1)
                return self._pixel(i * side + j, (n, row, columns[j]), channel - lanes.lane, lanes)

            def write(i: int, j: Extent, value: Val) -> None:
                offset = (i * side + j) * self._input_pitch + patch * self._channels + channel
                self._inputs.store(offset, value, lanes)

            self._transform(self._transform_input, lanes, read, write)

    def _kept(self, top: Extent, left: Extent) -> Shape:
        """How many of a patch's rows and columns of outputs lie within the result."""
        sides = zip(self._anchor.shape[1:3], (top, left), strict=True)
        return tuple(self._task.indices.minimum(n - at, self._filtering.outputs) for n, at in sides)

    def _multiply(self, panel: Extent, point: Extent) -> None:
        task, tile = self._task, self._tile
        shape = (self._panels, self._points, self._channels, tile.columns)

        def weight(column: Extent, at: Index) -> Extent:
            return self._weights_start + flatten((panel, point, at[0], column), shape)

        with bands(task, tile, 0, self._count) as band:

            def lhs(r: int, at: Index) -> Val:
                offset = point * self._input_pitch + band.rows[r] * self._channels + at[0]
                return self._inputs.load(offset)

            def rhs(column: Extent, at: Index, lanes: Lanes) -> Val:
                return self._weights.load(weight(column, at), lanes)

            def store(r: int, column: Extent, value: Val) -> None:
                offset = point * self._product_pitch + (band.first + r) * tile.columns + column
                self._products.store(offset, value, Lanes(tile.lanes))

            upcoming = Upcoming(self._weights, weight(0, (self._channels,)))
            multiply(task, tile, band, (self._channels,), lhs, rhs, store, upcoming)

    def _finish_patch(self, patch: Extent, start: Extent, column: Extent, lanes: Lanes) -> None:
        """Transform one vector of a patch's products back, and run the epilogue on its pixels."""
        task, whole = self._task, Lanes(lanes.width)

        def read(i: Extent, j: int) -> Val:
            point = i * self._filtering.inputs + j
            at = point * self._product_pitch + patch * self._tile.columns + column
            return self._products.load(at, whole)

        def write(i: int, j: Extent, value: Val) -> None:
            self._results.store(self._place(i, j, whole), value, whole)

        self._transform(self._filtering.transform_output, whole, read, write)
        self._mend(patch, start + column, lanes)
        n, top, left = self._corner(patch)
        with task.indices.loops(self._kept(top, left)) as nest:
            i, j = nest.index
            value = self._results.load(self._place(i, j, whole), whole)
            if self._turned is None:
                point = (n, top + i, left + j, start + column)
                task.store(task.reader(lanes, {self._anchor: value}), point)
            else:
                self._turned.store(self._turned_row(patch, i) + j, column, value, whole.width)

    def _turned_row(self, patch: Extent, i: Extent) -> Extent:
        """Where a patch's row `i` begins. The same row of the next patch follows it."""
        return (i * _BLOCK_PATCHES + patch) * self._filtering.outputs

    def _finish_turned(self, turned: Turned, start: Extent) -> None:
        """The epilogue of the whole block, with the lanes along each row of pixels in it."""
        task, indices, side = self._task, self._task.indices, self._filtering.outputs
        columns = indices.minimum(self._outputs - start, self._tile.columns)

        def along_image(state: list[Val]) -> list[Val]:
            patch = indices.variable(state[0])
            n, top, left = self._corner(patch)
            pixels = indices.minimum((self._count - patch) * side, self._anchor.shape[2] - left)
            with indices.loops(self._kept(top, left)[:1]) as nest:

                def store(x: Extent, column: Extent, value: Val, lanes: Lanes) -> None:
                    point = (n, top + nest.index[0], left + x, start + column)
                    task.store(task.reader(lanes, {self._anchor: value}), point)

                turned.read(pixels, columns, store, self._turned_row(patch, nest.index[0]))
            return [indices.emit(patch + ceildiv(pixels, side))]

        repeat([indices.emit(0)], lambda state: state[0] < indices.emit(self._count), along_image)

    def _place(self, i: Extent, j: Extent, lanes: Lanes) -> Extent:
        """Of an output in `_results`."""
        return (i * self._filtering.outputs + j) * lanes.width + lanes.lane

    def _places(self, lanes: Lanes) -> list[Extent]:
        sides = range(self._filtering.outputs)
        return [self._place(i, j, lanes) for i in sides for j in sides]


class _OfBytes(_Convolution):
    """A lane holds two channels. The filters are stored times 4, which makes them integers."""

    def __init__(self, task: Task, schedule: Winograd) -> None:
        super().__init__(task, schedule, partial(multiply_add_pairs, task.machine))
        self._tile = replace(self._tile, may_unroll=False)  # LLVM would regroup sums, and spill

    def _pixel(self, point: Extent, pixel: Index, channel: Extent, lanes: Lanes) -> Val:
        image, both = Contraction(self._task).quantised(0), Lanes(2 * lanes.width)
        assert image is not None
        reader = self._task.reader(both)
        steps = reader.read(image.values, (*pixel, 2 * channel + both.lane)).broadcast(both.width)
        return regrouped(reader.convert(steps, "i16", image.is_unsigned), "i32", lanes.width)

    def _transform_input(self, values: Sequence[Val]) -> list[Val]:
        halves = self._filtering.transform_input([regrouped(x, "i16", 2 * x.lanes) for x in values])
        return [regrouped(x, "i32", x.lanes // 2) for x in halves]

    def _mend(self, patch: Extent, column: Extent, lanes: Lanes) -> None:
        whole = Lanes(lanes.width)
        for at in self._places(whole):
            self._results.store(at, apply("arith.shrsi", self._results.load(at, whole), 2), whole)


class _OfFloats(_Convolution):
    def __init__(self, task: Task, schedule: Winograd) -> None:
        super().__init__(task, schedule)
        self._magnitudes = task.scratch("i32", self._points * task.machine.lanes("f32"))
        self._is_uneven = task.scratch("i1", self._block_patches)

    def _pixel(self, point: Extent, pixel: Index, channel: Extent, lanes: Lanes) -> Val:
        image, at = self._anchor.operands[0], point * lanes.width + lanes.lane
        value = self._task.reader(lanes).read(image, (*pixel, channel + lanes.lane))
        largest = maximum(self._magnitudes.load(at, lanes), _magnitude(value))
        self._magnitudes.store(at, largest, lanes)
        return value

    def _transform_input(self, values: Sequence[Val]) -> list[Val]:
        return self._filtering.transform_input(values)

    def _transform_patch(self, patch: Extent) -> None:
        lanes = Lanes(self._task.machine.lanes("f32"))
        with self._task.indices.loops([self._points]) as nest:
            at = nest.index[0] * lanes.width + lanes.lane
            self._magnitudes.store(at, constant(0, "i32"), lanes)
        super()._transform_patch(patch)
        self._judge_patch(patch)

    def _judge_patch(self, patch: Extent) -> None:
        """Record whether the patch just transformed has a window that the rest would swamp."""
        lanes, side = Lanes(self._task.machine.lanes("f32")), self._filtering.inputs
        extremes = [constant(2**31 - 1, "i32"), constant(0, "i32")]
        indices, kept = self._task.indices, self._kept(*self._corner(patch)[1:])
        # With so few windows one pixel can be in all, with a weight of 0 in some.
        is_small = both(*(indices.less(count, 4) for count in kept))
        with indices.loops(kept, extremes) as nest:
            (i, j), (least, most) = nest.index, nest.carried
            pixels = [(i + tap // 3) * side + j + tap % 3 for tap in range(9)]
            window = [self._magnitudes.load(p * lanes.width + lanes.lane, lanes) for p in pixels]
            peak = fold_lanes(maximum, reduce(maximum, window))
            (usual,) = branch(
                is_small, lambda: [fold_lanes(maximum, _second_largest(window))], lambda: [peak]
            )
            nest.carried = [minimum(least, usual), maximum(most, peak)]
        least, most = (bits.convert("bitcast", "f32") for bits in nest.carried)
        self._is_uneven.store(patch, least * _WIDEST_RATIO < most)

    def _mend(self, patch: Extent, column: Extent, lanes: Lanes) -> None:
        task, whole = self._task, Lanes(lanes.width)
        pixels = [self._results.load(at, whole) for at in self._places(whole)]
        n, top, left = self._corner(patch)
        kept, sides = self._kept(top, left), range(self._filtering.outputs)
        rows, columns = ([i == 0 or task.indices.less(i, count) for i in sides] for count in kept)
        is_spoilt = _are_spoilt(pixels, [both(a, b) for a in rows for b in columns])
        with when(is_spoilt | self._is_uneven.load(patch)), task.indices.loops(kept) as nest:
            (i, j), zero = nest.index, constant(0, "f32", whole.width)
            point = (n, top + i, left + j, column)
            with task.indices.loops(task.kernel.reduced, [zero]) as taps:
                term = task.reader(lanes).term(self._anchor, point + taps.index)
                taps.carried = [taps.carried[0] + term]
            self._results.store(self._place(i, j, whole), taps.carried[0], whole)


def _magnitude(value: Val) -> Val:
    """The bits of the absolute value, which are in the same order as integers. NaN is last."""
    return abs(value).convert("bitcast", "i32")


def _second_largest(values: Sequence[Val]) -> Val:
    largest, second = maximum(*values[:2]), minimum(*values[:2])
    for value in values[2:]:
        largest, second = maximum(largest, value), maximum(second, minimum(largest, value))
    return second


def _are_spoilt(outputs: Sequence[Val], are_kept: Sequence[Val | bool]) -> Val:
    """Whether in some lane one is not finite, or dwarfs two that are kept.

    One may be small by chance. Those that are dropped often are, as they see only padding.
    """
    magnitudes = list(map(_magnitude, outputs))
    most = reduce(maximum, magnitudes)
    first, second, *rest = (
        select(is_kept, bits, most) if isinstance(is_kept, Val) else bits if is_kept else most
        for bits, is_kept in zip(magnitudes, are_kept, strict=True)
    )
    least, small = minimum(first, second), maximum(first, second)
    for bits in rest:
        least, small = minimum(least, bits), minimum(small, maximum(least, bits))
    small, most = (bits.convert("bitcast", "f32") for bits in (small, most))
    margin = small * _WIDEST_OUTPUT_RATIO - most
    return fold_lanes(Val.__add__, abs(margin) - margin).ne(0)
