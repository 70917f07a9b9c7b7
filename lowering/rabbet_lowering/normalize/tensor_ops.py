"""The tensor dialect, arithmetic on whole tensors and `linalg.softmax`, as generics."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from mlir import ir

from rabbet_dialect.types import shape_of
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import Val, apply, constant, ir_type, maximum, minimum, select
from rabbet_lowering.kernel.body import unsupported, yielded
from rabbet_lowering.linalg.movement import read, spread, zero
from rabbet_lowering.linalg.numbers import computed_in, widened
from rabbet_lowering.linalg.reductions import reduce_axes
from rabbet_lowering.linalg.rewriter import Access, Tensor, element_of, index_of, loops
from rabbet_lowering.normalize import scalars
from rabbet_lowering.normalize.building import (
    Copier,
    affine_value,
    assertions_in,
    indexed,
    known_extent,
    rewriter_at,
)
from rabbet_lowering.patterns import pattern
from rabbet_runtime.extent import Extent


def mixed(static: Iterable[int], dynamic: Iterable[ir.Value]) -> list[int | ir.Value]:
    """Upstream keeps a list's constants apart from its other entries."""
    values = iter(dynamic)
    return [next(values) if ir.ShapedType.is_dynamic_size(n) else n for n in static]


def dropped_axes(op: Any, piece: ir.Value) -> set[int]:
    """The axes of a slice, of size 1, that the type of `piece` leaves out."""
    kept = list(ir.ShapedType(piece.type).shape)
    dropped: set[int] = set()
    spare = len(op.static_sizes) - len(kept)
    for axis, size in enumerate(op.static_sizes):
        if size == 1 and kept[:1] != [1] and len(dropped) < spare:
            dropped.add(axis)
        else:
            del kept[0]
    return dropped


def _each(op: ir.OpView, body: Callable[[list[Val]], Val]) -> Tensor:
    return indexed(rewriter_at(op), shape_of(op.result.type), element_of(op.result), body)


def _index(entry: int | ir.Value) -> Val:
    return constant(entry, "index") if isinstance(entry, int) else Copier({}, {})(entry)


def _where(conditions: Sequence[Val], inside: Callable[[], Val], outside: Val) -> Val:
    if not conditions:
        return inside()
    return branch(reduce(Val.__and__, conditions), lambda: [inside()], lambda: [outside])[0]


def _within(
    at: Val, start: Extent | ir.Value, length: Extent, whole: Extent
) -> tuple[list[Val], Val]:
    """The conditions under which `at` lies in a stretch of an axis, and how far along it is."""
    first = known_extent(start) if isinstance(start, ir.Value) else start
    if first is None:
        assert isinstance(start, ir.Value)
        along = at - _index(start)
        return [along >= 0, along < index_of(length)], along
    conditions = [] if first == 0 else [at >= index_of(first)]
    conditions += [] if first + length == whole else [at < index_of(first + length)]
    return conditions, at if first == 0 else at - index_of(first)


def _generated(op: ir.OpView, at: list[Val]) -> Val:
    block = op.regions[0].blocks[0]
    copier = Copier({}, {}).within(list(block.arguments), at)
    copier.copy(assertions_in(block))
    return copier(yielded(block)[0])


@pattern("tensor.empty")
def _empty(op: ir.OpView) -> Tensor | None:
    """Naming its extents may have made some of them constant."""
    is_stale = len(op.operands) != sum(not isinstance(n, int) for n in shape_of(op.result.type))
    return rewriter_at(op).empty(op.result.type) if is_stale else None


@pattern("tensor.generate")
def _generate(op: ir.OpView) -> Tensor:
    return _each(op, partial(_generated, op))


@pattern("tensor.splat")
def _splat(op: ir.OpView) -> Tensor:
    return _each(op, lambda _: Copier({}, {})(op.operands[0]))


@pattern("tensor.from_elements")
def _from_elements(op: ir.OpView) -> Tensor | None:
    if element_of(op.result) == "index":
        return None

    def body(at: list[Val]) -> Val:
        copier = Copier({}, {})
        first, *others = [copier(value) for value in op.operands] or [zero(element_of(op.result))]
        for position, value in enumerate(others, 1):
            first = select(at[0].eq(position), value, first)
        return first

    r, shape = rewriter_at(op), shape_of(op.result.type)
    flat = indexed(r, (len(op.operands),), element_of(op.result), body)
    return flat if len(shape) == 1 else r.reshape(flat, shape)


@pattern("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape")
def _reshape(op: ir.OpView) -> Tensor | None:
    is_reshape = op.operation.name == "tensor.reshape"
    if is_reshape and element_of(op.operands[1]) == "index":
        return None
    return rewriter_at(op).reshape(op.operands[0], shape_of(op.result.type))


@pattern("tensor.cast")
def _cast(op: ir.OpView) -> Tensor:
    (source,) = op.operands
    return source if source.type == op.result.type else _each(op, partial(read, source))


@pattern("tensor.extract_slice")
def _extract_slice(op: Any) -> Tensor:
    dropped = dropped_axes(op, op.result)
    starts, strides = mixed(op.static_offsets, op.offsets), mixed(op.static_strides, op.strides)

    def body(at: list[Val]) -> Val:
        along = iter(at)
        index = [
            _index(start) if axis in dropped else next(along) * _index(stride) + _index(start)
            for axis, (start, stride) in enumerate(zip(starts, strides, strict=True))
        ]
        return read(op.source, index)

    return _each(op, body)


@pattern("tensor.insert_slice")
def _insert_slice(op: Any) -> Tensor:
    dropped, sizes = dropped_axes(op, op.source), iter(shape_of(op.source.type))
    shape, starts = shape_of(op.result.type), mixed(op.static_offsets, op.offsets)
    given = mixed(op.static_strides, op.strides)
    strides = [known_extent(n) if isinstance(n, ir.Value) else n for n in given]

    def body(at: list[Val]) -> Val:
        inside, index = [], []
        for axis, (start, stride) in enumerate(zip(starts, strides, strict=True)):
            if not isinstance(stride, int) or stride < 1:
                raise unsupported(op, "needs strides that are positive constants")
            span = 1 if axis in dropped else (next(sizes) - 1) * stride + 1
            _assert_fits(start, span, shape[axis])
            conditions, along = _within(at[axis], start, span, shape[axis])
            inside += conditions
            if stride > 1:
                inside.append(apply("arith.remui", along, stride).eq(0))
                along = apply("arith.divui", along, stride)
            index += [] if axis in dropped else [along]
        return _where(inside, lambda: read(op.source, index), read(op.dest, at))

    return _each(op, body)


def _assert_fits(start: int | ir.Value, span: Extent, whole: Extent) -> None:
    first = _index(start)
    fits = (first >= 0) & (first <= index_of(whole - span))
    message = ir.StringAttr.get("what is inserted must lie within its destination")
    ir.Operation.create("cf.assert", [], [fits.ir], {"msg": message})


@pattern("tensor.insert")
def _insert(op: Any) -> Tensor:
    def body(at: list[Val]) -> Val:
        for position, whole in zip(op.indices, shape_of(op.result.type), strict=True):
            _assert_fits(position, 1, whole)
        here = [i.eq(_index(position)) for i, position in zip(at, op.indices, strict=True)]
        return _where(here, lambda: Copier({}, {})(op.scalar), read(op.dest, at))

    return _each(op, body)


@pattern("tensor.pad")
def _pad(op: Any) -> Tensor:
    def body(at: list[Val]) -> Val:
        shapes = shape_of(op.source.type), shape_of(op.result.type)
        axes = list(map(_within, at, mixed(op.static_low, op.low), *shapes))
        inside = [condition for conditions, _ in axes for condition in conditions]

        def source() -> list[Val]:
            return [read(op.source, [along for _, along in axes])]

        if not inside:
            return source()[0]
        return branch(reduce(Val.__and__, inside), source, lambda: [_generated(op, at)])[0]

    return _each(op, body)


@pattern("tensor.concat")
def _concat(op: Any) -> Tensor:
    axis = op.dim.value

    def body(at: list[Val]) -> Val:
        result, whole = zero(element_of(op.result)), shape_of(op.result.type)[axis]
        start: Extent = 0
        for piece in op.operands:
            length = shape_of(piece.type)[axis]
            inside, along = _within(at[axis], start, length, whole)
            index = [*at[:axis], along, *at[axis + 1 :]]
            result, start = _where(inside, partial(read, piece, index), result), start + length
        return result

    return _each(op, body)


@pattern("linalg.softmax")
def _softmax(op: Any) -> Tensor:
    r, axis, element = rewriter_at(op), op.dimension.value, element_of(op.input)
    if not element.startswith(("f", "bf")) or element != element_of(op.results[0]):
        raise unsupported(op, "needs one floating-point type")
    shape, wide = shape_of(op.results[0].type), computed_in(element)
    kept = [other for other in range(len(shape)) if other != axis]
    x = op.input
    if shape_of(x.type) != shape:
        x = indexed(r, shape, element, partial(read, x))
    peak = spread(r, reduce_axes(r, x, "max", [axis]), shape, kept)
    powers = r.elementwise(lambda x, p: apply("math.exp", widened(x) - p), [x, peak], wide)
    total = spread(r, reduce_axes(r, powers, "sum", [axis]), shape, kept)
    return r.elementwise(lambda x, n: (x / n).convert("truncf", element), [powers, total], element)


@pattern(*scalars.NAMES)
def _on_tensors(op: ir.OpView) -> list[Tensor] | None:
    if not isinstance(op.results[0].type, ir.ShapedType):
        return None
    r, shape = rewriter_at(op), shape_of(op.results[0].type)
    tensors = [value for value in op.operands if isinstance(value.type, ir.ShapedType)]
    types = [ir_type(element_of(result)) for result in op.results]

    def body(number: int, *arguments: Val) -> Val:
        copier = Copier({}, {}).within(tensors, arguments[:-1])
        attributes = {name: op.attributes[name] for name in op.attributes}
        operands = [copier(value).ir for value in op.operands]
        scalar = ir.Operation.create(op.operation.name, types, operands, attributes)
        return Val.of(scalar.results[number])

    inputs = [Access(tensor, loops(len(shape))) for tensor in tensors]
    return [
        r.generic(inputs, r.empty(result.type), partial(body, number))
        for number, result in enumerate(op.results)
    ]


@pattern("cf.assert")
def _assert_on_values(op: ir.OpView) -> list[Tensor] | None:
    """Outside any body it moves into one, where `guard_reads` finds it."""
    holder = op.operation.parent
    while holder.name.startswith("scf."):
        holder = holder.parent
    if holder.name not in ("func.func", "rabbet.kernel"):
        return None

    def body(_: list[Val]) -> Val:
        Copier({}, {}).copy([op.operation])
        return zero("i1")

    indexed(rewriter_at(op), (), "i1", body)
    return []


@pattern("affine.apply", "affine.min", "affine.max")
def _affine_apply(op: ir.OpView) -> ir.Value:
    """Upstream's `lower-affine` would hide an index's range in comparisons, and fold other ops."""
    affine = ir.AffineMapAttr(op.attributes["map"]).value
    operands = {position: Val.of(value) for position, value in enumerate(op.operands)}
    values = [affine_value(result, operands, affine.n_dims) for result in affine.results]
    return reduce(minimum if op.operation.name == "affine.min" else maximum, values).ir


PATTERNS = [
    *(_empty, _generate, _splat, _from_elements, _reshape, _cast, _extract_slice, _insert_slice),
    *(_insert, _pad, _concat, _softmax, _on_tensors, _assert_on_values, _affine_apply),
]
NAMES = {str(root) for each in PATTERNS for root in each.roots}
