"""The loops of a kernel. Python runs the body of each once, and that builds an op's region."""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from mlir import ir

from rabbet._graph.builder import adopt, known
from rabbet._graph.origin import Origin
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.regions import nest
from rabbet._graph.shapes import ExtentLike, as_integer
from rabbet._graph.state import Scope, bound_symbols, input_symbols
from rabbet.kernel._rebinding import Variables
from rabbet.kernel._tile import Tile, plain, position
from rabbet.kernel._trace import Trace, at_users_line, build, current_trace
from rabbet_dialect import rabbet
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import Extent, ceildiv, symbol

Sizes = int | Sequence[int | None] | None


def tiles(*extents: ExtentLike, size: Sizes = None) -> Iterable[Any]:
    """Independent tiles, over all cores or blocks: a `Tile`, or a tuple for several extents.

    `size` is one for all extents, or one for each. Where it is None, the compiler chooses.
    """
    return _Loop("kernel.tiles", rabbet.TilesOp, extents, size, _one_or_all)


def steps(*extents: ExtentLike, size: Sizes = None) -> Iterable[Any]:
    """The same tiles, in order."""
    return _Loop("kernel.steps", rabbet.StepsOp, extents, size, _one_or_all)


def range(first: ExtentLike, stop: ExtentLike | None = None, step: int = 1, /) -> Iterable[Any]:
    """Indices in order, as Python's. Each is an extent, which as an index drops its axis."""

    def indices() -> _Range:
        start, end = map(plain, known((0, first) if stop is None else (first, stop)))
        if (stride := as_integer(step, "a range's step")) == 0:
            raise shape_error("loop.sizes", "a range has the step 0", "give another")
        count = ceildiv(end - start if stride > 0 else start - end, abs(stride))
        return _Range(start, stride, max(count, 0) if isinstance(count, int) else count)

    return build("kernel.range", indices)


def _one_or_all(made: list[Tile]) -> Tile | tuple[Tile, ...]:
    return made[0] if len(made) == 1 else tuple(made)


@dataclass(frozen=True)
class _Loop:
    what: str
    op_class: Callable[..., ir.OpView]
    extents: Sequence[ExtentLike]
    size: Sizes
    present: Callable[[list[Tile]], Any]

    def __iter__(self) -> Iterator[Any]:
        return self.started_by(sys._getframe(1))

    def started_by(self, frame: FrameType) -> Iterator[Any]:
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] != "GET_ITER":
            problem = f"{self.what} is traced once, so enumerate, zip or list would see one tile"
            fix = "loop over it with a plain `for`; a tile has its `start`"
            raise at_users_line(usage_error("loop.for", problem, fix))
        return self._traced(current_trace(self.what))

    def _traced(self, trace: Trace) -> Iterator[Any]:
        graph, outer, origin = trace.graph, trace.graph._scope, Origin()
        variables = Variables(_frames(sys._getframe(1), trace.caller), graph)
        made, inner = build(self.what, lambda: self._open(trace))
        graph._scope = inner
        trace.open_loops.append(origin)
        yield self.present(made)
        trace.check_closed(inner)
        trace.open_loops.pop()
        graph._scope = outer
        for scope in inner.enclosing():
            if scope.parent is not None:
                nest(scope.parent, scope.height + 1)
        if (name := variables.first_changed()) is not None:
            problem = f"`{name}` is given a new value in this loop, which is traced only once"
            fix = "carry it in a kernel.local, as in `total[...] += x`, or use another name"
            raise VerifyError(usage_error("loop.rebinding", problem, fix).message, origin)

    def _open(self, trace: Trace) -> tuple[list[Tile], Scope]:
        scope = trace.graph._scope
        made: list[Tile] = []
        extents = [plain(extent) for extent in known(self.extents)]
        for extent, step in zip(extents, self._steps(), strict=True):
            nest(scope, 1)
            start, size = _fresh_names(trace)
            op = self.op_class(start, size, extent, step=step, ip=scope.insertion_point)
            if not made:
                adopt(op)
            block = op.regions[0].blocks.append()
            op.verify()
            scope = Scope(ir.InsertionPoint(block), scope, scope.depth + 1, "loop")
            scope.symbols = {start, size}
            length: Extent = step if step and extent % step == 0 else position(symbol(size))
            made.append(Tile(position(symbol(start)), length))
        return made, scope

    def _steps(self) -> list[int | None]:
        sizes = self.size if isinstance(self.size, Sequence) else [self.size] * len(self.extents)
        if not self.extents or len(sizes) != len(self.extents):
            problem = f"there are {len(self.extents)} extents, and size is {self.size!r}"
            raise shape_error("loop.sizes", problem, "give some extents, and a size for each")
        return [None if size is None else as_integer(size, "a tile's size") for size in sizes]


@dataclass(frozen=True)
class _Range:
    start: Extent
    step: int
    count: Extent

    def __iter__(self) -> Iterator[Any]:
        def index(made: list[Tile]) -> Any:
            return position(self.start + plain(made[0].start) * self.step)

        loop = _Loop("kernel.range", rabbet.StepsOp, (self.count,), 1, index)
        return loop.started_by(sys._getframe(1))

    def __reversed__(self) -> _Range:
        return _Range(self.start + (self.count - 1) * self.step, -self.step, self.count)


def _fresh_names(trace: Trace) -> tuple[str, str]:
    """They count from 0 in each kernel, so that two calls give equal text, and one function."""
    taken = input_symbols(trace.graph) | bound_symbols(trace.graph)
    candidates = ((f"tile{n}_start", f"tile{n}_size") for n in trace.loop_numbers)
    return next(names for names in candidates if taken.isdisjoint(names))


def _frames(first: FrameType | None, stop: FrameType) -> list[FrameType]:
    """From the loop's own out to the body's: a generator may stand between the two."""
    frames = []
    while first is not None and first is not stop:
        frames.append(first)
        first = first.f_back
    return frames
