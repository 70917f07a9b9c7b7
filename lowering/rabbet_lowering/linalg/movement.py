"""Constants, and ops that move data: by an indexing map, or by reads at computed indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate

from mlir import ir

from rabbet_dialect.types import shape_of, tensor_type
from rabbet_lowering.emit.scalar import Val, apply, constant, create, ir_type
from rabbet_lowering.graph.node import Node, Shape
from rabbet_lowering.linalg.numbers import convert, stored_as
from rabbet_lowering.linalg.rewriter import (
    Access,
    Rewriter,
    Tensor,
    converts,
    element_of,
    index_of,
    loops,
)
from rabbet_runtime.extent import Extent

_FAN_OUT = 4


def loop_index(axis: int) -> Val:
    return create("linalg.index", [], "index", dim=ir.IntegerAttr.get(ir_type("i64"), axis))


def read(tensor: Tensor, indices: Sequence[Val]) -> Val:
    return create("tensor.extract", [tensor, *(index.ir for index in indices)], element_of(tensor))


def zero(element: str) -> Val:
    return stored_as(constant(0, element.removeprefix("u")), element)


def guarded(conditions: Sequence[Val], then: Callable[[], Val], otherwise: Val) -> Val:
    if not conditions:
        return then()
    holds = reduce(Val.__and__, conditions)
    op = ir.Operation.create("scf.if", [otherwise.ir.type], [holds.ir], regions=2)
    sides: list[Callable[[], Val]] = [then, lambda: otherwise]
    for region, side in zip(op.regions, sides, strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            ir.Operation.create("scf.yield", [], [side().ir])
    return Val(op.result, otherwise.element)


def indexed(r: Rewriter, type_: ir.Type, body: Callable[[list[Val]], Val]) -> Tensor:
    """A generic without inputs, whose body gets the position of the element to make."""
    rank = len(shape_of(type_))
    return r.generic([], r.empty(type_), lambda _: body([loop_index(i) for i in range(rank)]))


def _minus(index: Val, offset: Extent) -> Val:
    return index if offset == 0 else index - index_of(offset)


def positions(r: Rewriter, size: Extent, element: str) -> Tensor:
    def body(at: list[Val]) -> Val:
        return stored_as(convert(at[0].convert("index_cast", "i64"), "i64", element), element)

    return indexed(r, tensor_type((size,), ir_type(element)), body)


def extent_tensor(r: Rewriter, extent: Extent, shape: Shape = ()) -> Tensor:
    type_ = tensor_type(shape, ir_type("i64"))
    return r.generic([], r.empty(type_), lambda _: index_of(extent).convert("index_cast", "i64"))


@converts("constant")
def _constant(r: Rewriter, node: Node) -> Tensor:
    value = node.op.attributes["value"]
    return r.create("arith.constant", [node.value.type], [], value=value).result


@converts("iota")
def _iota(r: Rewriter, node: Node) -> Tensor:
    return positions(r, node.shape[0], element_of(node.value))


@converts("extent")
def _extent(r: Rewriter, node: Node) -> Tensor:
    return extent_tensor(r, node.extent("value"))


@converts("reshape")
def _reshape(r: Rewriter, node: Node) -> Tensor:
    return r.reshape(node.op.operands[0], node.shape)


@converts("broadcast")
def _broadcast(r: Rewriter, node: Node) -> Tensor:
    [source] = node.values
    result = r.repeated(node, (), lambda: r.broadcast(source, node.shape))
    r.broadcasts[result] = r.broadcasts.get(source, source)
    return result


@converts("transpose")
def _transpose(r: Rewriter, node: Node) -> Tensor:
    permutation = node.integers("permutation")

    def build() -> Tensor:
        indices = [ir.AffineDimExpr.get(permutation.index(axis)) for axis in range(node.rank)]
        return r.view(Access(node.op.operands[0], indices), node.shape)

    return r.repeated(node, permutation, build)


@converts("slice")
def _slice(r: Rewriter, node: Node) -> Tensor:
    def source(index: Val, start: Extent, stride: int) -> Val:
        scaled = index if stride == 1 else index * stride
        return scaled if start == 0 else scaled + index_of(start)

    def body(at: list[Val]) -> Val:
        indices = map(source, at, node.extents("starts"), node.integers("strides"))
        return read(node.op.operands[0], list(indices))

    return indexed(r, node.value.type, body)


@converts("reverse")
def _reverse(r: Rewriter, node: Node) -> Tensor:
    def body(at: list[Val]) -> Val:
        for axis in node.integers("axes"):
            at[axis] = index_of(node.shape[axis] - 1) - at[axis]
        return read(node.op.operands[0], at)

    return indexed(r, node.value.type, body)


@converts("pad")
def _pad(r: Rewriter, node: Node) -> Tensor:
    x, value = node.operands
    steps = [interior + 1 for interior in node.integers("interior")]

    def body(at: list[Val]) -> Val:
        padding = read(value.value, [])
        if 0 in x.shape:
            return padding
        inside = []
        for axis, (low, high) in enumerate(zip(*map(node.extents, ("low", "high")), strict=True)):
            if low != 0:
                inside.append(at[axis] >= index_of(low))
            if high != 0:
                inside.append(at[axis] < index_of(node.shape[axis] - high))
            at[axis] = _minus(at[axis], low)
            if steps[axis] > 1:
                inside.append(apply("arith.remui", at[axis], steps[axis]).eq(0))
                at[axis] = apply("arith.divui", at[axis], steps[axis])
        return guarded(inside, lambda: read(x.value, at), padding)

    return indexed(r, node.value.type, body)


@converts("concat")
def _concat(r: Rewriter, node: Node) -> Tensor:
    axis = node.integer("axis")
    pieces = [piece for piece in node.operands if piece.shape[axis] != 0]
    starts = list(accumulate((piece.shape[axis] for piece in pieces), initial=0))

    def read_among(numbers: range, at: list[Val]) -> Val:
        """A tree of tests finds the piece."""
        result, size = zero(element_of(node.value)), -(-len(numbers) // _FAN_OUT) or 1
        for first in numbers[::size]:
            part = range(first, min(first + size, numbers.stop))
            start, end = starts[part.start], starts[part.stop]
            inside = [at[axis] >= index_of(start)] if first != numbers.start else []
            if part.stop != numbers.stop:
                inside.append(at[axis] < index_of(end))
            if len(part) == 1:
                source = [*at[:axis], _minus(at[axis], start), *at[axis + 1 :]]
                result = guarded(inside, partial(read, pieces[first].value, source), result)
            else:
                result = guarded(inside, partial(read_among, part, at), result)
        return result

    return indexed(r, node.value.type, partial(read_among, range(len(pieces))))


def spread(r: Rewriter, tensor: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    """Broadcast a tensor whose axes are these axes of `shape`."""
    indices = loops(len(shape))
    return r.view(Access(tensor, [indices[axis] for axis in axes]), shape)
