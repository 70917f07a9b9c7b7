"""A kernel's arguments, results and locals: memory that is read and written by tiles."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph.builder import adopt, check_usable, current_graph, known
from rabbet._graph.dtypes import DType, as_dtype, name_of
from rabbet._graph.operands import as_tensor, reshaped, stretched
from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import Shape, ShapeLike, as_integer
from rabbet._graph.state import Scope
from rabbet._graph.tensor import Operand, Tensor, value_of
from rabbet.kernel._tile import Tile, plain, position
from rabbet.kernel._trace import at_users_line, build
from rabbet_dialect import rabbet
from rabbet_dialect.types import (
    buffer_type,
    dtype_of,
    element_type,
    shape_of,
    tensor_in,
    tensor_type,
)
from rabbet_runtime.extent import Expr, Extent, ceildiv, is_nonnegative


def local(shape: ShapeLike, dtype: DTypeLike = "float32") -> Buffer:
    """A buffer of zeros, from here to the end of the loop's body. Each tile has its own."""

    def allocate() -> Buffer:
        scope, element = current_graph()._scope, element_type(name_of(as_dtype(dtype)))
        op = rabbet.LocalOp(buffer_type(tensor_type(known(shape), element)))
        scope.uncommitted.append(op.operation)
        op.verify()
        return Buffer("local", op.result, scope)

    return build("kernel.local", allocate)


class _Span(NamedTuple):
    start: Extent
    size: Extent
    stride: int = 1


class Buffer:
    """Indexing one gives a `Tensor` of what it holds at that point, and assigning stores one.

    An index is a `Tile`, an integer or an extent, a slice, `...` or None. A read may also be
    indexed by tensors. Nothing is clamped: what reaches outside the buffer is an error.
    """

    __array_ufunc__ = None

    shape: Shape
    dtype: DType

    def __init__(self, name: str, value: ir.Value[Any], scope: Scope) -> None:
        tensor = tensor_in(value.type)
        self.shape, self.dtype = tuple(map(position, shape_of(tensor))), dtype_of(tensor)
        self._name, self._value, self._scope = name, value, scope

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __getitem__(self, key: Any) -> Tensor:
        def read() -> Tensor:
            spans, rest = self._select(key)
            starts, sizes, strides = ([span[part] for span in spans] for part in range(3))
            type_ = tensor_type(sizes, tensor_in(self._value.type).element_type)
            op = rabbet.ReadOp(type_, self._value, starts, strides)
            (tile,) = adopt(op)
            op.verify()
            return tile[rest] if any(map(_is_array, rest)) else reshaped(tile, _shape(spans, rest))

        return build(f"{self._name}.__getitem__", read)

    def __setitem__(self, key: Any, value: Operand) -> None:
        def write() -> None:
            spans, rest = self._select(key)
            if any(map(_is_array, rest)):
                problem = "a store cannot be indexed by a tensor, as tiles could then collide"
                raise usage_error("index.kind", problem, "scatter after the kernel, with Tensor.at")
            starts, sizes, strides = ([span[part] for span in spans] for part in range(3))
            tile, shape = as_tensor(plain(value), self.dtype), _shape(spans, rest)
            check_usable(tile)
            extra = max(tile.ndim - len(shape), 0)
            if all(extent == 1 for extent in tile.shape[:extra]):
                tile = reshaped(tile, tile.shape[extra:])
            tile = reshaped(stretched(tile, shape), sizes)
            op = rabbet.WriteOp(self._value, value_of(tile), starts, strides)
            adopt(op)
            op.verify()

        build(f"{self._name}.__setitem__", write)

    def _select(self, key: Any) -> tuple[list[_Span], tuple[Any, ...]]:
        """A span of each axis, and the index that makes what `key` asks for out of those."""
        if self._scope not in current_graph()._scope.enclosing():
            problem = f"{self!r} belongs to a loop or a kernel that has ended"
            raise usage_error("buffer.scope", problem, "make it before that loop")
        parts = list(key) if isinstance(key, tuple) else [key]
        gaps = [place for place, part in enumerate(parts) if part is ...] or [len(parts)]
        spare = self.ndim - sum(part is not None and part is not ... for part in parts)
        if spare < 0 or len(gaps) > 1:
            problem = f"there are too many indices for {self!r}"
            raise shape_error("index.count", problem, "give at most one for each axis")
        parts[gaps[0] : gaps[0] + 1] = [slice(None)] * spare
        indices = [part for part in parts if part is not None]
        spans = [
            _span(part, plain(extent)) for part, extent in zip(indices, self.shape, strict=True)
        ]
        return spans, tuple(map(_rest, parts))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        problem = f"{self!r} is memory, not a tensor"
        fix = "index it, as in `x[...]` or `total[...] += y`"
        raise at_users_line(usage_error("buffer.index", problem, fix))

    T = property(_refuse)
    __array__ = __iter__ = __len__ = __bool__ = __neg__ = __abs__ = __pow__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __repr__(self) -> str:
        return f"Buffer({self._name}: {self.dtype}[{', '.join(map(str, self.shape))}])"


def _is_array(part: object) -> bool:
    return isinstance(part, Tensor | np.ndarray | list)


def _rest(part: Any) -> Any:
    if isinstance(part, Tile | slice):
        return slice(None)
    return part if part is None or _is_array(part) else 0


def _shape(spans: list[_Span], rest: tuple[Any, ...]) -> list[Extent]:
    sizes = iter(span.size for span in spans)
    every = [(part, 1 if part is None else next(sizes)) for part in rest]
    return [size for part, size in every if not isinstance(part, int)]


def _span(part: Any, extent: Extent) -> _Span:
    def place(index: Any) -> Extent:
        number = (
            plain(known([index])[0]) if isinstance(index, Expr) else as_integer(index, "an index")
        )
        return number + extent if is_nonnegative(-1 - number) else number

    if isinstance(part, Tile):
        return _Span(*map(plain, known([part.start, part.size])))
    if _is_array(part):
        if isinstance(part, Tensor):
            check_usable(part)
        return _Span(0, extent)
    if not isinstance(part, slice):
        return _Span(place(part), 1)
    stride = 1 if part.step is None else as_integer(part.step, "a slice's step")
    if stride < 1:
        problem = f"a slice of a buffer has the step {stride}"
        raise shape_error("index.step", problem, "use a positive one, and ops.flip on the tile")
    start = 0 if part.start is None else place(part.start)
    stop = extent if part.stop is None else place(part.stop)
    return _Span(start, ceildiv(stop - start, stride), stride)
