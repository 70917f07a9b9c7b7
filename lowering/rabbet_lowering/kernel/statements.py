"""The body of a `rabbet.tiled` as statements, each of which fills one tile of memory.

A tile is no more than a recipe, which a reader follows at each element, unless it is *kept*. One
sweep from the last op to the first decides which are: those that a later write would change, those
that cost much and are needed often, and reductions that no one statement can take in.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mlir import ir

from rabbet_dialect.tiles import Access, Loop, Tiled
from rabbet_lowering.emit.scalar import bits, is_float
from rabbet_lowering.kernel.indices import Indices
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.layout import Index, Shape, any_index
from rabbet_lowering.kernel.memory import element_bytes
from rabbet_lowering.kernel.reader import Memory, view_source
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_lowering.kernel.tile_extents import largest
from rabbet_runtime.extent import Extent, product, symbols

_WORTH_KEEPING = 3  # ops, of a tile that is needed more than once
_COSTLY = 8  # what a division or an exponential counts as
_DEEPEST = 32  # ops in a row, since a reader recurses through them
_NOMINAL_STEP = 16


class StagedFactor(NamedTuple):
    """The memory in which a product wants its left (0) or right (1) operand."""

    product: Tensor
    side: int


@dataclass(frozen=True)
class Source:
    """A statement's read of a `rabbet.read` or of a kept tile, at an index in its own symbols."""

    tensor: Tensor
    memory: Hashable
    access: Access | None
    index: Index | None  # None if it depends on data, or on a condition


@dataclass(frozen=True)
class Shown:
    """An input of the kernel, and its index in terms of a statement's and the loops' symbols."""

    operand: Tensor
    index: Index


@dataclass(eq=False)
class Statement:
    """`memory` is a buffer, a kept tensor or a `StagedFactor`. With no `value`, it gets zeros."""

    op: ir.Operation
    loops: tuple[Loop, ...]
    memory: Hashable
    whole_shape: Shape
    element: str
    value: Tensor | None
    write: Access | None = None
    anchor: Tensor | None = None  # the one reduction or product that it computes on the way
    is_product: bool = False
    sources: list[Source] = field(default_factory=list)
    work: int = 1  # about how many ops make an element
    is_view: bool = True  # whether it only moves the elements of one source
    shown: Shown | None = None  # that source, if it is an input

    @property
    def shape(self) -> Shape:
        """Its own loops, which leave out extents of 1."""
        return squeezed(self.whole_shape, self.whole_shape)

    @property
    def reduced(self) -> Shape:
        """Further loops, for its anchor."""
        loops = self.anchor.loops[len(self.anchor.shape) :] if self.anchor else ()
        return squeezed(loops, loops)

    @property
    def point(self) -> Index:
        """A symbol for each of its loops, and then for each of the reduced."""
        return any_index(self.shape + self.reduced, "s")

    def runs_along(self, loop: int) -> bool:
        """Whether a source lies in memory along this loop."""
        ends = [squeezed(x.index, x.tensor.shape)[-1:] for x in self.sources if x.index]
        return any(symbols(self.point[loop]) <= symbols(end) for (end,) in filter(None, ends))


def squeezed(index: Sequence[Extent], shape: Shape) -> Index:
    return tuple(i for i, extent in zip(index, shape, strict=True) if extent != 1)


def expanded(point: Sequence[Extent], shape: Shape) -> Index:
    """The inverse of `squeezed`, of as much of `point` as it takes."""
    rest = iter(point)
    return tuple(0 if extent == 1 else next(rest) for extent in shape)


@dataclass(frozen=True)
class _Use:
    statement: Statement
    index: Index | None
    is_in_anchor: bool = False

    @property
    def is_repeated(self) -> bool:
        """Whether one run of the statement asks for an element many times."""
        point = self.statement.point
        loops = point if self.is_in_anchor else point[: len(self.statement.shape)]
        mentioned = {name for i in self.index or () for name in symbols(i)}
        return self.index is not None and any(mentioned.isdisjoint(symbols(i)) for i in loops)


class Statements:
    """`inside[loop]` lists the statements and loops of a loop's body, or with None the outermost.

    A tile that need not be kept is kept only if it has at most `room` bytes. `can_stage` says
    whether the target can hold a product's factors, given the most rows, columns and depth.
    """

    def __init__(self, kernel: Kernel, room: int, can_stage: Callable[[Shape], bool]) -> None:
        assert kernel.tiled is not None
        self.kernel, self._room, self._can_stage = kernel, room, can_stage
        self.tiled: Tiled = kernel.tiled
        self.operands = dict(zip(self.tiled.inputs, kernel.anchor.operands, strict=True))
        self._memory = Memory(kernel.graph, Indices({}), {}, {})
        self._position = {op: number for number, op in enumerate(self.tiled.around)}
        self._uses: dict[Tensor, dict[_Use, None]] = defaultdict(dict)
        self._after: dict[ir.Operation, list[Statement]] = defaultdict(list)
        self._tensors = {op: kernel.graph.include(op) for op in self.tiled.around}
        self._work, self._too_deep = self._measure()
        for op in reversed(self.tiled.around):
            self._visit(op)

        self.inside: dict[Loop | None, list[Statement | Loop]] = defaultdict(list)
        self.all = [each for op in self.tiled.around for each in reversed(self._after[op])]
        for op, loops in self.tiled.around.items():
            loop = [self.tiled.loops[op]] if op in self.tiled.loops else []
            self.inside[loops[-1] if loops else None] += [*loop, *reversed(self._after[op])]

    def statements_in(self, loop: Loop) -> Iterator[Statement]:
        return (statement for statement in self.all if loop in statement.loops)

    @property
    def free_loops(self) -> list[Loop]:
        """Those whose tiles have no size yet."""
        return [loop for loop in self.tiled.loops.values() if loop.step is None]

    def _measure(self) -> tuple[dict[Tensor, int], set[Tensor]]:
        """The ops that only each tensor needs, and where to cut the long chains."""
        work: dict[Tensor, int] = defaultdict(int)
        depths: dict[Tensor, int] = defaultdict(int)
        too_deep = set()
        for tensor in filter(None, self._tensors.values()):
            if tensor.role in (Role.MAP, Role.VIEW) and not tensor.is_repetitive:
                own = [x for x in tensor.sources if len(list(x.value.uses)) == 1]
                work[tensor] = _work_of(tensor) + sum(work[source] for source in own)
            depths[tensor] = 1 + max((depths[source] for source in tensor.sources), default=0)
            if depths[tensor] >= _DEEPEST and not tensor.is_repetitive:
                too_deep.add(tensor)
                depths[tensor] = work[tensor] = 0
        return work, too_deep

    def _visit(self, op: ir.Operation) -> None:
        graph, access = self.kernel.graph, self.tiled.accesses.get(op)
        if op.name == "rabbet.local":
            element = str(self.tiled.type_of(op.result).element_type).removeprefix("u")
            self._add(op, op.result, self.tiled.shape_of(op.result), element, None)
        elif access is not None and access.is_write:
            value = graph[op.operands[1]]
            self._compute(op, access.buffer, value, access)
        elif access is not None:
            self._visit_read(access, graph[op.result])
        elif (tensor := self._tensors[op]) is not None and tensor.role is not Role.SPLAT:
            uses = list(self._uses.pop(tensor, ()))
            if uses and tensor.initial is not None:
                self._visit_anchor(op, tensor, uses)
            elif uses:
                self._visit_map(op, tensor, uses)

    def _visit_read(self, read: Access, tensor: Tensor) -> None:
        uses = list(self._uses.pop(tensor, ()))
        if self.tiled.is_read_only(read.buffer):
            # A piece of one stored row is as near in the cache as a copy of it would be.
            is_row = (
                product(read.sizes[:-1]) == 1 and self.operands[read.buffer].role is Role.STORED
            )
            again = any(
                use.statement.loops != read.loops or (use.is_repeated and not is_row)
                for use in uses
                if use.index
            )
            is_kept = again and tensor.size != 1 and self._has_room(read.op, tensor)
        else:
            is_kept = any(self._is_overwritten(read, use) for use in uses)
        for use in self._keep(read.op, tensor, uses) if is_kept else uses:
            statement = use.statement
            statement.sources.append(Source(tensor, read.buffer, read, use.index))
            if statement.is_view and use.index and self.tiled.is_read_only(read.buffer):
                spans = zip(read.starts, use.index, read.strides, strict=True)
                index = tuple(start + i * stride for start, i, stride in spans)
                statement.shown = Shown(self.operands[read.buffer], index)

    def _visit_map(self, op: ir.Operation, tensor: Tensor, uses: list[_Use]) -> None:
        again = len(uses) > 1 or self._is_repeated(op, uses[0])
        pays = again and tensor.role is Role.MAP and self._work[tensor] >= _WORTH_KEEPING
        if tensor in self._too_deep or (pays and self._has_room(op, tensor)):
            uses = self._keep(op, tensor, uses)
        for use in uses:
            use.statement.work += _work_of(tensor)
            is_view = tensor.role is Role.VIEW and use.index is not None
            shown = view_source(self._memory, tensor, use.index or ()) if is_view else None
            use.statement.is_view &= shown is not None
            if shown is not None:
                self._use(shown[0], replace(use, index=shown[1]))
            else:
                self._use_sources(tensor, use)

    def _visit_anchor(self, op: ir.Operation, tensor: Tensor, uses: list[_Use]) -> None:
        statement, index = uses[0].statement, uses[0].index
        own = squeezed(tensor.shape, tensor.shape)
        is_taken_in = (
            len(uses) == 1
            and (statement.anchor, statement.loops) == (None, self.tiled.around[op])
            and not (uses[0].is_in_anchor or isinstance(statement.memory, StagedFactor))
            and (statement.shape, index) == (own, expanded(any_index(own, "s"), tensor.shape))
        )
        if not is_taken_in:
            statement = self._keep(op, tensor, uses)[0].statement
        statement.anchor, statement.is_view = tensor, False
        statement.is_product = self._is_product(op, tensor)
        if not statement.is_product:
            loops = expanded(statement.point, tensor.loops)
            self._use_sources(tensor, _Use(statement, loops, is_in_anchor=True))
            return
        for side, operand in enumerate(tensor.operands):
            made = ir.OpResult(operand.value).owner.operation
            place = op if self.tiled.around[made] == self.tiled.around[op] else made
            self._compute(place, StagedFactor(tensor, side), operand)

    def _is_product(self, op: ir.Operation, tensor: Tensor) -> bool:
        """Whether it is one matrix times another, in floats."""
        rank = len(tensor.shape)
        if tensor.role is not Role.CONTRACTION or rank < 2 or len(tensor.loops) != rank + 1:
            return False
        sizes, (left, right) = tensor.loops[-3:], tensor.operands
        ends = [index_map.plain_loops[-2:] for index_map in tensor.maps]
        return (
            ends == [(rank - 2, rank), (rank, rank - 1)]
            and all(extent == 1 for extent in tensor.loops[:-3])
            and not any(extent in (0, 1) for extent in sizes)
            and left.element == right.element
            and is_float(left.element)
            and bits(left.element) > 8
            and self._can_stage(self._nominal(op, sizes))
        )

    def _add(
        self, op: ir.Operation, memory: Hashable, shape: Shape, element: str, value: Tensor | None
    ) -> Statement:
        statement = Statement(op, self.tiled.around[op], memory, shape, element, value)
        if 0 not in shape:
            self._after[op].append(statement)
        return statement

    def _compute(
        self, op: ir.Operation, memory: Hashable, value: Tensor, write: Access | None = None
    ) -> None:
        statement = self._add(op, memory, value.shape, value.element, value)
        statement.write = write
        self._use(value, _Use(statement, expanded(statement.point, value.shape)))

    def _keep(self, op: ir.Operation, tensor: Tensor, uses: list[_Use]) -> list[_Use]:
        """Have `uses` read the tensor from memory. Returns the one left, its own statement's."""
        for use in uses:
            use.statement.sources.append(Source(tensor, tensor, None, use.index))
        statement = self._add(op, tensor, tensor.shape, tensor.element, tensor)
        return [_Use(statement, expanded(statement.point, tensor.shape))]

    def _use(self, tensor: Tensor, use: _Use) -> None:
        if tensor.size != 0:
            self._uses[tensor][use] = None

    def _use_sources(self, tensor: Tensor, use: _Use) -> None:
        for position, source in enumerate(tensor.sources):
            is_mapped = use.index is not None and position < len(tensor.maps)
            index = tensor.maps[position](use.index or ()) if is_mapped else None
            self._use(source, replace(use, index=index))

    def _is_repeated(self, op: ir.Operation, use: _Use) -> bool:
        return use.is_repeated or use.statement.loops != self.tiled.around[op]

    def _is_overwritten(self, read: Access, use: _Use) -> bool:
        """Whether an element may have changed by the time that the statement reads it."""
        statement = use.statement
        first, last = self._position[read.op], self._position[statement.op]
        inner = statement.loops[len(read.loops) :]
        for write in (x for x in self.tiled.accesses_of(read.buffer) if x.is_write):
            if first < self._position[write.op] < last or (inner and inner[0] in write.loops):
                return True
        if statement.write is None or statement.write.buffer != read.buffer:
            return False
        own = expanded(statement.point, statement.whole_shape)
        return use.is_in_anchor or (statement.write.region, use.index) != (read.region, own)

    def _nominal(self, op: ir.Operation, shape: Shape) -> Shape:
        steps = dict.fromkeys(self.free_loops, _NOMINAL_STEP)
        return tuple(largest(extent, self.tiled.around[op], steps) for extent in shape)

    def _has_room(self, op: ir.Operation, tensor: Tensor) -> bool:
        size = product(self._nominal(op, tensor.shape)) * element_bytes(tensor.element)
        return isinstance(size, int) and size <= self._room


def _work_of(tensor: Tensor) -> int:
    return 0 if tensor.role is Role.VIEW else 1 if tensor.is_cheap else _COSTLY
