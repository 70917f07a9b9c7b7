"""Emits the statements of a `rabbet.tiled`. A target says where tiles lie and who computes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic

from rabbet_dialect.tiles import Access, Loop
from rabbet_lowering.emit.scalar import Val, constant
from rabbet_lowering.kernel.frame import Frames
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.memory import Buffer
from rabbet_lowering.kernel.schedule import E
from rabbet_lowering.kernel.statements import Statement, expanded
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_lowering.kernel.tile_sizes import Sizing
from rabbet_runtime.extent import Extent, ceildiv, maximum, substitute, terms_of


@dataclass(frozen=True)
class TileBuffer:
    """A tile in memory of the given `shape`, whose axes lie in `order`."""

    buffer: Buffer
    shape: Shape
    order: Sequence[int]

    def offset(self, index: Index) -> Extent:
        return flatten([index[a] for a in self.order], [self.shape[a] for a in self.order])


class TileRunner(ABC, Generic[E]):
    def __init__(self, emitter: E, sizing: Sizing) -> None:
        self.emitter, self.indices, self.sizing = emitter, emitter.indices, sizing
        self.statements, self.tiled = sizing.statements, sizing.statements.tiled
        self.buffers: dict[Hashable, TileBuffer] = {}
        self._values: dict[str, Extent] = {}
        kernel = emitter.kernel
        self._results = dict(zip(self.tiled.outputs, kernel.anchors, strict=True))
        for buffer, result in self._results.items():
            if result in kernel.ties:
                memory = emitter.memory.buffers[result]
                self.buffers[buffer] = TileBuffer(memory, result.shape, range(len(result.shape)))
        for read in (access for access in self.tiled.accesses.values() if not access.is_write):
            emitter.memory.loaders[kernel.graph[read.op.result]] = partial(self._read, read)

    @abstractmethod
    def launch(self, counts: Shape) -> Index:
        """Make a task or a block for each index into `counts`, and return this one's."""

    @abstractmethod
    def compute(self, statement: Statement) -> None:
        """Emit one statement."""

    @abstractmethod
    def repeat(self, loop: Loop, count: Extent) -> None:
        """Emit a loop, in which `iterate` emits the body."""

    def emit(self) -> None:
        grid = self.tiled.grid
        numbers = self.launch(tuple(maximum(self._count(loop), 0) for loop in grid))
        self._numbers = dict(zip(grid, numbers, strict=True))
        self._run(None)

    def iterate(self, loop: Loop, number: Extent) -> None:
        """Emit the body for the tile `number`. What divides all sizes stays evident."""
        extent, step = self.now(loop.extent), self.sizing.steps[loop]
        unit = math.gcd(step, *terms_of(extent).values())
        start, size = self.indices.piece(number, step // unit, extent // unit)
        for name, value in ((loop.start_name, start * unit), (loop.size_name, size * unit)):
            self._values[name] = value
            self.indices.bind(name, self.indices.emit(value))
        self._run(loop)

    def _run(self, loop: Loop | None) -> None:
        for item in self.statements.inside[loop]:
            with item.op.location:
                if isinstance(item, Statement):
                    self.compute(item)
                    if isinstance(kept := item.memory, Tensor):
                        self.emitter.memory.loaders[kept] = partial(self._reload, kept)
                elif isinstance(count := self._count(item), int) and count <= 0:
                    continue
                elif item in self._numbers:
                    self.iterate(item, self._numbers[item])
                else:
                    self.repeat(item, count)

    def _count(self, loop: Loop) -> Extent:
        return ceildiv(self.now(loop.extent), self.sizing.steps[loop])

    def now(self, extent: Extent) -> Extent:
        """`extent` in the current iteration."""
        return substitute(extent, self._values)

    def shape_now(self, shape: Shape) -> Shape:
        return tuple(map(self.now, shape))

    def place(self, access: Access, index: Index) -> Index:
        """Where an element of an access lies in its buffer."""
        spans = zip(access.starts, index, access.strides, strict=True)
        return tuple(self.now(start) + i * stride for start, i, stride in spans)

    def _read(self, read: Access, index: Index, lanes: Lanes) -> Val:
        return self.load(read.buffer, read, read.sizes, index, lanes)

    def _reload(self, kept: Tensor, index: Index, lanes: Lanes) -> Val:
        return self.load(kept, None, kept.shape, index, lanes)

    def load(
        self, memory: Hashable, read: Access | None, shape: Shape, index: Index, lanes: Lanes
    ) -> Val:
        """An element of a tile of `shape`: one that is kept, or else what `read` takes."""
        at = index if read is None else self.place(read, index)
        if read is not None and self.tiled.is_read_only(read.buffer):
            return self.emitter.reader(lanes).read(self.statements.operands[read.buffer], at)
        tile = self.buffers[memory]
        return tile.buffer.load(tile.offset(at), lanes)

    def value(
        self, statement: Statement, point: Index, lanes: Lanes, known: Mapping[Tensor, Val]
    ) -> Val:
        if statement.value is None:
            return constant(0, statement.element)
        index = expanded(point, statement.whole_shape)
        return self.emitter.reader(lanes, known).read(statement.value, index)

    def store(self, statement: Statement, point: Index, value: Val, lanes: Lanes) -> None:
        """A store to a new result runs the kernel's epilogue."""
        index = expanded(point, statement.whole_shape)
        at = index if statement.write is None else self.place(statement.write, index)
        if (tile := self.buffers.get(statement.memory)) is not None:
            tile.buffer.store(tile.offset(at), value, lanes)
            return
        assert statement.write is not None
        kernel, anchor = self.emitter.kernel, self._results[statement.write.buffer]
        assert isinstance(kernel.frame, Frames)
        results = [x for x in kernel.results if kernel.frame.anchor_of[x] is anchor]
        self.emitter.store(self.emitter.reader(lanes, {anchor: value}), at, results)
