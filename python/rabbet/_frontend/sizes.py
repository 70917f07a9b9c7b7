"""Making shapes fit where the dialect cannot prove that they do.

ONNX and PyTorch settle at run time whether `n` and `m` broadcast, or whether a reshape keeps the
number of elements. Where the inputs' shapes decide, the usual answer is assumed, and becomes a
check on each call. A size that depends on data changes too often for that, so all its cases are
built.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Literal

from rabbet import ops
from rabbet._frontend.size_arithmetic import has_comparison, is_at_least, maximum, minimum
from rabbet._frontend.specialise import GUESSED
from rabbet._graph import primitives as prim
from rabbet._graph.clamps import clamped
from rabbet._graph.graph import Graph
from rabbet._graph.operands import reshaped, sliced, stretched
from rabbet._graph.shapes import Shape, replace
from rabbet._graph.state import bound_symbols, input_symbols
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent, product, symbols, terms_of

Relation = Literal["==", "<="]


def may_be_equal(a: Extent, b: Extent) -> bool:
    """Whether some values of the symbols could make two extents equal."""
    return is_at_least(a, b) is not False and is_at_least(b, a) is not False


def may_be_one(extent: Extent) -> bool:
    """Whether `extent` is symbolic, and some values of its symbols could make it 1."""
    step = math.gcd(*(factor for monomial, factor in terms_of(extent).items() if monomial))
    return step > 0 and terms_of(extent - 1).get((), 0) % step == 0 and may_be_equal(extent, 1)


class Sizes:
    """The assumptions that one import makes about extents."""

    def __init__(self, graph: Graph, wrong_guesses: Set[str] = frozenset()) -> None:
        self.graph = graph
        self.node = ""
        """The node being converted, which a failed check names."""
        self._wrong_guesses = wrong_guesses
        self._required: ChainMap[tuple[Extent, Relation], bool] = ChainMap()
        self._broadcasts: ChainMap[Extent, frozenset[Extent]] = ChainMap()

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is checked or bound inside a branch or a loop does not hold after it."""
        outer = self._required, self._broadcasts
        self._required, self._broadcasts = outer[0].new_child(), outer[1].new_child()
        try:
            yield
        finally:
            self._required, self._broadcasts = outer

    def symbols_so_far(self) -> set[str]:
        """Any other symbol that turns up in a region is bound inside it, and cannot leave it."""
        return {*input_symbols(self.graph), *bound_symbols(self.graph)}

    def is_free(self, *extents: Extent) -> bool:
        """Whether the inputs' shapes alone decide `extents`.

        Only these may be guessed at, since a wrong guess is mended by specialising on the shapes.
        """
        return all(name in input_symbols(self.graph) for e in extents for name in symbols(e))

    def require(self, lhs: Extent, relation: Relation, rhs: Extent, what: str) -> None:
        """Refuse the node if a relation cannot hold, and check it on each call if it may not."""
        holds = is_at_least(rhs, lhs)
        if lhs == rhs or (relation == "<=" and holds) or (rhs - lhs, relation) in self._required:
            return
        if holds is False or (relation == "==" and not may_be_equal(lhs, rhs)):
            raise ShapeError(f"{what}, but {lhs} {relation} {rhs} does not hold")
        self.graph.require(lhs, relation, rhs, f"{self.node}: {what}")
        self._required[rhs - lhs, relation] = True

    def guess(self, small: Extent, large: Extent, what: str) -> bool:
        """Whether to go on as if `small <= large`, where no one program can serve both cases.

        A call that proves the guess wrong gets a variant in which this is False. `what` tells the
        guess from the node's others, so it must not vary between imports, as symbols' names do.
        """
        if is_at_least(large, small) is False or f"{self.node}: {what}" in self._wrong_guesses:
            return False
        self.require(small, "<=", large, what + GUESSED)
        return True

    def are_equal(self, a: Extent, b: Extent) -> bool:
        """Whether two extents are the same, or have been checked to be."""
        return a == b or (a - b, "==") in self._required or (b - a, "==") in self._required

    def at_least_zero(self, extent: Extent, what: str) -> Extent:
        """`extent`, or 0 where it is negative. One that the inputs decide is taken not to be."""
        if is_at_least(extent, 0) is None and not is_at_least(0, extent) and self.is_free(extent):
            self.require(0, "<=", extent, what)
            return extent
        return maximum(extent, 0)

    def smaller(self, usual: Extent, limit: Extent, what: str) -> Extent:
        """The smaller of two extents. Where an op needs to know which, it is `usual`."""
        if is_at_least(limit, usual) is not None or not self.is_free(usual, limit):
            return minimum(usual, limit)
        return clamped(self.graph, usual, limit, f"{self.node}: {what}")

    def conform(self, x: Tensor, shape: Sequence[Extent], what: str) -> Tensor:
        """`x` with `shape` as its shape, which it must equal on every call."""
        if x.shape == tuple(shape):
            return x
        if x.ndim != len(shape) or not all(map(may_be_equal, x.shape, shape)):
            raise ShapeError(f"{what}: expected the shape {list(shape)}, not {list(x.shape)}")
        for have, want in zip(x.shape, shape, strict=True):
            self.require(have, "==", want, what)
        return prim.slice(x, [0] * x.ndim, shape, [1] * x.ndim)

    def stretch(self, x: Tensor, shape: Sequence[Extent]) -> Tensor:
        """`x` broadcast to `shape`."""
        if x.shape == tuple(shape):
            return x
        pairs = list(zip(x.shape[::-1], shape[::-1], strict=False))[::-1]
        fits = (a == 1 or may_be_equal(a, b) or self._may_stretch(a, b) for a, b in pairs)
        if x.ndim > len(shape) or not all(fits):
            raise ShapeError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
        for axis, (have, want) in enumerate(pairs):
            if self._may_stretch(have, want):
                self.require_broadcast(have, want)
                counts = replace([1] * x.ndim, axis, want // have)
                x = sliced(ops.tile(x, counts), axis, 0, want)
        own = [1 if have == 1 else want for have, want in pairs]
        return stretched(self.conform(x, own, "shapes must broadcast"), shape)

    def require_broadcast(self, have: Extent, want: Extent) -> None:
        """Check that `have` broadcasts to `want`."""
        if self._may_stretch(have, want):
            what = f"shapes must broadcast, so {have} must be 1 or {want}"
            self.require((have - 1) * (have - want), "==", 0, what)
        elif have != 1:
            self.require(have, "==", want, "shapes must broadcast")

    def _may_stretch(self, have: Extent, want: Extent) -> bool:
        """Whether only a call can tell if `have` is `want`, or a 1 that is stretched to it."""
        is_open = self._is_loose(have) or have in self._broadcasts.get(want, ())
        is_open = is_open or (may_be_one(have) and not may_be_equal(have, want))
        return is_open and want != 1 and not self.are_equal(have, want)

    def _is_loose(self, extent: Extent) -> bool:
        return not self.is_free(extent) and may_be_one(extent)

    def broadcast_from(self, extent: Extent) -> frozenset[Extent]:
        """The extents that `extent` was bound as the broadcast of, or else itself."""
        return self._broadcasts.get(extent, frozenset([extent]))

    def broadcast(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors stretched to their common shape."""
        shape = self.common_shape(*(x.shape for x in tensors))
        return [self.stretch(x, shape) for x in tensors]

    def common_shape(self, *shapes: Sequence[Extent], is_exact: bool = False) -> Shape:
        """What `shapes` broadcast to, if no free symbol in them stands for a 1 that is stretched.

        With `is_exact`, it may do so where it meets a size that depends on data.

        Of two spellings of an extent the larger operand's is kept, so the smaller one is adapted.
        But a number or a plain expression is kept before a comparison.
        """
        rank = max(map(len, shapes))
        common: list[Extent] = [1] * rank
        for shape in sorted(shapes, key=lambda shape: -sum(extent != 1 for extent in shape)):
            for axis, extent in enumerate(shape, rank - len(shape)):
                if extent in (1, kept := common[axis]):
                    continue
                loose = [self._is_loose(kept), self._is_loose(extent)]
                is_open = is_exact and any(loose) and may_be_one(kept) and may_be_one(extent)
                if all(loose) or is_open:
                    common[axis] = self._bind_broadcast(kept, extent)
                elif kept == 1 or any(loose):
                    common[axis] = extent if kept == 1 or loose[0] else kept
                elif not may_be_equal(extent, kept):
                    small, large = (kept, extent) if is_at_least(extent, kept) else (extent, kept)
                    if not may_be_one(small):
                        listed = " and ".join(str(list(shape)) for shape in shapes)
                        raise ShapeError(f"the shapes {listed} do not broadcast")
                    common[axis] = large
                elif isinstance(extent, int) or has_comparison(kept) > has_comparison(extent):
                    common[axis] = extent
        return tuple(common)

    def _bind_broadcast(self, a: Extent, b: Extent) -> Extent:
        """A symbol for whichever of two extents is not 1."""
        if self.are_equal(a, b):
            return a
        sources = self.broadcast_from(a) | self.broadcast_from(b)
        for extent, its_sources in self._broadcasts.items():
            if its_sources == sources:
                return extent
        first, second = self.graph.extent(a), self.graph.extent(b)
        extent = self.graph.bind(ops.where(first == 1, second, first), "broadcast")
        self._broadcasts[extent] = sources
        return extent

    def reshape(self, x: Tensor, shape: Sequence[Extent]) -> Tensor:
        """`x` reshaped to `shape`, which must have as many elements on every call."""
        count = product(shape)
        if count != x.size:
            what = f"a reshape of {list(x.shape)} to {list(shape)} must keep the element count"
            self.require(x.size, "==", count, what)
            x = self.conform(reshaped(x, [x.size]), [count], what)
        return reshaped(x, shape)
