"""Depthwise convolution, with the lanes across channels.

A task copies the box of input that its pixels see, which settles padding and any prologue once for
each element rather than once for each tap. It then computes runs of neighbouring pixels together,
so that a run shares its loads.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from operator import add

from rabbet_lowering.cpu.dots import multiply_add_pairs
from rabbet_lowering.cpu.task import CpuSchedule, Task
from rabbet_lowering.cpu.turning import Turned, stores_across
from rabbet_lowering.emit.scalar import Val, constant, fma
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, flatten
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.packing import pack_depthwise_weight
from rabbet_lowering.kernel.schedule import register
from rabbet_runtime.extent import Extent, ceildiv, product
from rabbet_runtime.memory import align

_RUN = 8  # pixels, each with an accumulator
_MAX_RUNS, _ROWS, _MAX_ROWS = 4, 8, 32  # in a task
_MAX_UNROLLED_TAPS = 7
_MAX_BOX_PIXELS = 4096
_WINDOW_BYTES = 26 << 10


@register
@dataclass(frozen=True)
class Depthwise(CpuSchedule):
    mnemonic = "depthwise"
    benefit = 2
    channels: int

    @classmethod
    def applies(cls, task: Task) -> bool:
        """Whether the loops are n, spatial.., group, 1; taps.., 1, over a box of fixed size."""
        anchor, taps = task.kernel.anchor, task.kernel.reduced
        if not anchor.is_convolution:
            return False
        rank = len(anchor.shape)
        if (anchor.shape[-1], taps[-1]) != (1, 1) or rank != len(taps) + 2:
            return False
        if anchor.maps[0].dimensions[-1] != ((rank - 2, 1), (len(anchor.loops) - 1, 1)):
            return False
        uses = [loop for terms in anchor.maps[0].dimensions for loop, _ in terms]
        if anchor.weight_loops != {rank - 2, rank - 1} or len(uses) != len(set(uses)):
            return False
        pixels = product(_box(task, _block(task, 1)))
        return isinstance(pixels, int) and 0 < pixels <= _MAX_BOX_PIXELS

    @classmethod
    def candidates(cls, task: Task) -> list[Depthwise]:
        """Several registers' worth if that divides the channels, since only one can be masked."""
        anchor = task.kernel.anchor
        native = task.machine.lanes(anchor.element)
        whole = [width for width in (4 * native, 2 * native) if anchor.shape[-2] % width == 0]
        return [cls(width) for width in (*whole, native)]

    def cost(self, task: Task) -> float:
        """More if the rows under a window do not stay in the L1 cache."""
        box = _box(task, _block(task, self.channels, most_rows=1))
        size = product(box) * element_bytes(task.kernel.anchor.element)
        return max(size / _WINDOW_BYTES, 1) if isinstance(size, int) else 1

    def objection(self, task: Task) -> str | None:
        options = self.candidates(task)
        return None if self in options else f"channels may be {[x.channels for x in options]}"

    def pack(self, task: Task) -> None:
        pack_depthwise_weight(task, self.channels)

    def emit(self, task: Task) -> None:
        self.pack(task)
        _Depthwise(task, self.channels).compute()


def _even(extent: Extent, limit: int) -> int:
    """The size of equal pieces of `extent`, of at most `limit`."""
    return -(-extent // -(-extent // limit)) if isinstance(extent, int) else limit


def _run(task: Task) -> int:
    return _even(task.kernel.anchor.shape[-3], _RUN)


def _rows(task: Task) -> int:
    """More for a tall window, as a task also copies the rows that it shares with the next."""
    *_, taps, _, _ = 1, *task.kernel.reduced
    rows = min(max(taps * taps - 1, _ROWS), _MAX_ROWS) if isinstance(taps, int) else _ROWS
    pixels = product(_box(task, _block(task, 1, rows)))
    return rows if isinstance(pixels, int) and 2 * pixels <= _MAX_BOX_PIXELS else _ROWS


def _block(task: Task, channels: int, most_rows: int = _ROWS) -> tuple[int, ...]:
    """How much of each parallel loop a task takes."""
    *outer, width, _, _ = task.kernel.anchor.shape
    rows = [_even(outer[-1], most_rows)] if len(outer) > 1 else []
    runs = _even(ceildiv(width, _run(task)), _MAX_RUNS)
    return (*[1] * (len(outer) - len(rows)), *rows, runs * _run(task), channels, 1)


def _box(task: Task, block: Index) -> Index:
    """The shape of the input that a block sees."""
    last = tuple(extent - 1 for extent in block + task.kernel.reduced)
    return tuple(index + 1 for index in task.kernel.anchor.maps[0](last))


class _Depthwise:
    def __init__(self, task: Task, width: int) -> None:
        self._task = task
        self._anchor = anchor = task.kernel.anchor
        channels, native = anchor.shape[-2], task.machine.lanes(anchor.element)
        self._native = Lanes(native)

        block = _block(task, width, _rows(task))
        pairs = list(zip(anchor.shape, block, strict=True))
        numbers = task.split(*(ceildiv(extent, size) for extent, size in pairs))
        pieces = [
            task.indices.piece(n, size, extent)
            for n, (extent, size) in zip(numbers, pairs, strict=True)
        ]
        own: list[Extent] = list(block)
        if len(block) > 4 and block[-4] > _ROWS:
            pieces[-4] = task.divide(ceildiv(block[-4], _ROWS)).of(*pieces[-4])
            own[-4] = pieces[-4][1]
        self._start, self._counts = zip(*pieces, strict=True)
        is_whole = channels % width == 0
        self._lanes = (
            Lanes(width) if is_whole else task.indices.within(self._start[-2], channels, width)
        )
        self._box, self._seen = _box(task, block), _box(task, tuple(own))
        self._inputs = task.scratch(anchor.element, product(self._box))
        self._results = task.scratch(anchor.element, block[-3] * width)

    def compute(self) -> None:
        loops, run = self._task.indices.loops, _run(self._task)
        self._copy_box()
        with loops(self._counts[:-3]) as rows:
            vectors = self._lanes.width // self._native.width
            with loops([vectors, ceildiv(self._counts[-3], run)]) as nest:
                channel = nest.index[0] * self._native.width + self._native.lane
                self._convolve(rows.index, [nest.index[1] * run + i for i in range(run)], channel)
            self._finish(rows.index)

    def _copy_box(self) -> None:
        task, image, lanes = self._task, self._anchor.operands[0], self._lanes
        *corner, channel = self._anchor.maps[0](self._start + (0,) * len(task.kernel.reduced))
        sides = zip(image.shape, corner, self._seen, strict=False)
        counts = [task.indices.minimum(extent - start, size) for extent, start, size in sides]

        def read(at: Index, lanes: Lanes) -> Val:
            reader, index = task.reader(lanes), map(add, (*corner, channel), at)
            value = reader.read(image, tuple(index))
            return reader.convert(value, self._anchor.element, self._anchor.is_unsigned_factor(0))

        def write(at: Index, value: Val, lanes: Lanes) -> None:
            self._inputs.store(flatten(at, self._box), value, Lanes(lanes.width))

        if not image.is_transposed:
            with task.indices.loops(counts) as nest:
                write((*nest.index, lanes.lane), read((*nest.index, lanes.lane), lanes), lanes)
            return
        *_, pixels, _ = self._box
        assert isinstance(pixels, int)
        pitch = align(pixels, task.machine.lanes(self._anchor.element))
        turned, channels = Turned(task, self._anchor.element, lanes.width, pitch), self._counts[-2]
        with task.indices.loops(counts[:-1]) as rows:
            with task.indices.loops([channels]) as nest:

                def keep(x: Extent, on: Lanes, _: list[Val]) -> None:
                    turned.store(
                        nest.index[0], x, read((*rows.index, x, *nest.index), on), on.width
                    )

                task.sweep(counts[-1], turned.width, keep)
            turned.read(channels, counts[-1], lambda c, x, *rest: write((*rows.index, x, c), *rest))

    def _convolve(self, row: Index, run: list[Extent], channel: Extent) -> None:
        """One vector of channels for a run of pixels. Any past the edge compute on stale memory."""
        task, anchor, lanes = self._task, self._anchor, self._native
        *outer, last, _ = task.kernel.reduced
        unrolled = last if isinstance(last, int) and last <= _MAX_UNROLLED_TAPS else 1
        reader = task.reader(lanes if self._lanes.mask is None else self._lanes)
        zeros = [constant(0, anchor.element, lanes.width)] * len(run)
        # x86 multiplies pairs faster than whole words. A weight's second half is made 0.
        in_pairs = anchor.operands[1].element == "i8" != anchor.element and task.machine.is_x86
        multiply_add = partial(multiply_add_pairs, task.machine) if in_pairs else fma
        with task.indices.loops([*outer, last // unrolled], zeros) as nest:
            for tap in range(unrolled):
                taps = (*nest.index[:-1], nest.index[-1] * unrolled + tap, 0)
                weight = reader.operand(anchor, 1, (*row, 0, self._start[-2] + channel, 0, *taps))
                weight = (weight & 0xFFFF).broadcast(lanes.width) if in_pairs else weight
                for i, x in enumerate(run):
                    offset = flatten(anchor.maps[0]((*row, x, channel, 0, *taps)), self._box)
                    pixel = self._inputs.load(offset, lanes)
                    nest.carried[i] = multiply_add(pixel, weight, nest.carried[i])
        for x, total in zip(run, nest.carried, strict=True):
            self._results.store(x * self._lanes.width + channel, total, lanes)

    def _finish(self, row: Index) -> None:
        task, lanes, (pixels, channels, _) = self._task, self._lanes, self._counts[-3:]
        whole = Lanes(lanes.width)

        def point(x: Extent, channel: Extent) -> Index:
            return tuple(map(add, self._start, (*row, x, channel, 0)))

        def store(x: Extent, channel: Extent, value: Val, on: Lanes) -> None:
            task.store(task.reader(on, {self._anchor: value}), point(x, channel))

        turned = None
        if stores_across(task, point, pixels, channels):
            turned = Turned(task, self._anchor.element, _block(task, 1)[-3], lanes.width)
        with task.indices.loops([pixels]) as nest:
            value = self._results.load(nest.index[0] * lanes.width + lanes.lane, whole)
            if turned is None:
                store(nest.index[0], lanes.lane, value, lanes)
            else:
                turned.store(nest.index[0], lanes.lane, value, lanes.width)
        if turned is not None:
            turned.read(pixels, channels, store)
