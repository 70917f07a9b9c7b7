"""Making shapes fit where the dialect cannot prove that they do.

ONNX and PyTorch settle at run time whether `n` and `m` broadcast, or whether a reshape keeps the
number of elements. Here the usual answer is assumed, and becomes a check on each call.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from rabbet._frontend.size_arithmetic import has_comparison, is_at_least, maximum, minimum
from rabbet._graph import primitives as prim
from rabbet._graph.clamps import clamped
from rabbet._graph.graph import Graph
from rabbet._graph.operands import reshaped, stretched
from rabbet._graph.shapes import Shape
from rabbet._graph.state import bound_symbols, input_symbols
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import Extent, product, symbols

Relation = Literal["==", "<="]


def may_be_equal(a: Extent, b: Extent) -> bool:
    """Whether some values of the symbols could make two extents equal."""
    return is_at_least(a, b) is not False and is_at_least(b, a) is not False


class Sizes:
    """The assumptions that one import makes about extents."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.node = ""
        """The node being converted, which a failed check names."""
        self._required: ChainMap[tuple[Extent, Relation], bool] = ChainMap()

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is checked inside a branch or a loop does not hold after it."""
        self._required = self._required.new_child()
        try:
            yield
        finally:
            self._required = self._required.parents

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
        if x.ndim > len(shape) or not all(a == 1 or may_be_equal(a, b) for a, b in pairs):
            raise ShapeError(f"the shape {list(x.shape)} does not broadcast to {list(shape)}")
        own = [1 if have == 1 else want for have, want in pairs]
        return stretched(self.conform(x, own, "shapes must broadcast"), shape)

    def broadcast(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors stretched to their common shape."""
        shape = self.common_shape(*(x.shape for x in tensors))
        return [self.stretch(x, shape) for x in tensors]

    def common_shape(self, *shapes: Sequence[Extent]) -> Shape:
        """What `shapes` broadcast to, if no symbol in them stands for a 1 that is stretched.

        Of two spellings of an extent the larger operand's is kept, so the smaller one is adapted.
        But a number or a plain expression is kept before a comparison.
        """
        rank = max(map(len, shapes))
        common: list[Extent] = [1] * rank
        for shape in sorted(shapes, key=lambda shape: -sum(extent != 1 for extent in shape)):
            for axis, extent in enumerate(shape, rank - len(shape)):
                if extent in (1, common[axis]):
                    continue
                if common[axis] != 1 and not may_be_equal(extent, common[axis]):
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise ShapeError(f"the shapes {listed} do not broadcast")
                is_plainer = has_comparison(common[axis]) and not has_comparison(extent)
                if common[axis] == 1 or isinstance(extent, int) or is_plainer:
                    common[axis] = extent
        return tuple(common)

    def reshape(self, x: Tensor, shape: Sequence[Extent]) -> Tensor:
        """`x` reshaped to `shape`, which must have as many elements on every call."""
        count = product(shape)
        if count != x.size:
            what = f"a reshape of {list(x.shape)} to {list(shape)} must keep the element count"
            self.require(x.size, "==", count, what)
            x = self.conform(reshaped(x, [x.size]), [count], what)
        return reshaped(x, shape)
