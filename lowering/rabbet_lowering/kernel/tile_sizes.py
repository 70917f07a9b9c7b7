"""The statements of a `rabbet.tiled` for given sizes of tiles, and a search for the cheapest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import TypeAlias

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.tiles import Loop
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.statements import Statement, Statements
from rabbet_lowering.kernel.tile_extents import largest
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent, evaluate

_TYPICAL = 1024  # what a cost model takes a symbol to be

Choice: TypeAlias = tuple[int, ...]


class Sizing:
    """`sizes` are those of the loops that have none of their own."""

    def __init__(self, statements: Statements, sizes: Sequence[int]) -> None:
        self.statements = statements
        loops = statements.tiled.loops.values()
        self.steps = {loop: loop.step for loop in loops if loop.step is not None}
        self.steps |= dict(zip(statements.free_loops, sizes, strict=True))
        self._capacities: dict[tuple[Extent, tuple[Loop, ...]], Extent] = {}

        # The values in a tile from the middle of each loop.
        outer = dict.fromkeys(statements.kernel.symbols, _TYPICAL)
        self._values: dict[Loop | None, dict[str, int]] = {None: outer}
        self.trips: dict[Loop, float] = {}
        for loop in loops:
            around = (None, *statements.tiled.around[loop.op])[-1]
            extent = max(evaluate(loop.extent, self._values[around]), 1)
            size = min(self.steps[loop], extent)
            tile = {loop.start_name: (extent - size) // 2, loop.size_name: size}
            self._values[loop] = self._values[around] | tile
            self.trips[loop] = extent / size

    def capacity(self, statement: Statement, shape: Shape) -> Shape:
        """The most that each extent of `shape` can be, where `statement` stands."""
        for key in ((extent, statement.loops) for extent in shape):
            if key not in self._capacities:
                most = largest(*key, self.steps)
                self._capacities[key] = max(most, 1) if isinstance(most, int) else most
        return tuple(self._capacities[extent, statement.loops] for extent in shape)

    def typical(self, statement: Statement, shape: Shape) -> list[int]:
        values = self._values[(None, *statement.loops)[-1]]
        return [max(evaluate(extent, values), 1) for extent in shape]

    @property
    def parallel_tiles(self) -> int:
        return math.prod(math.ceil(self.trips[loop]) for loop in self.statements.tiled.grid)

    def runs(self, statement: Statement, whole: Callable[[float], float] = float) -> float:
        """How often one parallel tile runs `statement`. `whole` may round up a loop's trips."""
        inner = statement.loops[len(self.statements.tiled.grid) :]
        return math.prod(whole(self.trips[loop]) for loop in inner)


def size_options(statements: Statements, sizes: Sequence[int]) -> list[list[int]]:
    """For each free loop, `sizes` up to the first that holds it whole."""
    options = []
    for loop in statements.free_loops:
        most = largest(loop.extent, statements.tiled.around[loop.op], {})
        count = sum(size < most for size in sizes) + 1 if isinstance(most, int) else len(sizes)
        options.append(list(sizes[:count]))
    return options


def sizes_objection(statements: Statements, sizes: Sequence[int]) -> str | None:
    count = len(statements.free_loops)
    return None if len(sizes) == count else f"{count} of its loops have no step, and need a size"


def search(
    options: Sequence[Sequence[int]], start: Choice, cost: Callable[[Choice], float]
) -> list[Choice]:
    """The cheapest choice that changing an entry or two at a time leads to, then its neighbours."""
    costs: dict[Choice, float] = {}

    def known(choice: Choice) -> float:
        if choice not in costs:
            costs[choice] = cost(choice)
        return costs[choice]

    pairs = zip(options, start, strict=True)
    best = tuple(min(values, key=lambda value: abs(value - first)) for values, first in pairs)
    while known(better := min(_near(best, options), key=known, default=best)) < known(best):
        best = better
    return [best, *sorted(_near(best, options), key=known)]


def _near(choice: Choice, options: Sequence[Sequence[int]]) -> Iterator[Choice]:
    def moved(*moves: tuple[int, int]) -> Iterator[Choice]:
        places = [values.index(value) for values, value in zip(options, choice, strict=True)]
        for entry, step in moves:
            places[entry] += step
        if all(0 <= place < len(values) for values, place in zip(options, places, strict=True)):
            yield tuple(values[place] for values, place in zip(options, places, strict=True))

    for entry in range(len(options)):
        for step in (-2, -1, 1, 2):
            yield from moved((entry, step))
    for first, second in combinations(range(len(options)), 2):
        for steps in ((1, 1), (-1, -1), (1, -1), (-1, 1)):
            yield from moved(*zip((first, second), steps, strict=True))


def too_large(statement: Statement, reason: str) -> ShapeError:
    shape = ", ".join(map(str, statement.whole_shape))
    message = (
        f"[tiled.too-large] this tile, of shape [{shape}], is too large for the target: {reason}. "
        "Give smaller sizes or none, or go through a long axis with kernel.steps."
    )
    return ShapeError(message, origin_of(statement.op.location))
