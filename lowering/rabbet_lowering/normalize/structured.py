"""Any structured op, named or generic, as generics with one result each.

An op means its loops run in order. A result that one point decides is elementwise. One that
gathers its terms with an associative op is a reduction, which schedules may regroup; what it
starts from is added afterwards. Any other is computed by loops inside the body, in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from mlir import ir
from mlir.dialects import linalg

from rabbet_dialect.types import shape_of, tensor_type
from rabbet_lowering.emit.control import Loop, branch
from rabbet_lowering.emit.scalar import Val, apply, constant, ir_type
from rabbet_lowering.kernel import body as bodies
from rabbet_lowering.kernel.body import (
    Combination,
    producer,
    types_of,
    uncast,
    unsupported,
    yielded,
)
from rabbet_lowering.kernel.tensor import IndexMap, fits_matrices, is_contraction, is_known_scalar
from rabbet_lowering.linalg.movement import loop_index, read
from rabbet_lowering.linalg.numbers import HALVES, computed_in, signless, stored_as, widened
from rabbet_lowering.linalg.rewriter import Tensor, element_of, index_of
from rabbet_lowering.normalize.building import (
    Copier,
    access,
    affine_value,
    assertions_in,
    indexed,
    inputs_of,
    needed_for,
    operations_in,
    rewriter_at,
)
from rabbet_lowering.patterns import pattern
from rabbet_runtime.extent import Extent

_UNSTRUCTURED = ("index", "yield", "softmax", "pack", "unpack", "winograd")
NAMES = {
    name
    for cls in vars(linalg).values()
    if isinstance(cls, type)
    and (name := getattr(cls, "OPERATION_NAME", "")).startswith("linalg.")
    and not name.removeprefix("linalg.").startswith(_UNSTRUCTURED)
}

_Input = tuple[Tensor, IndexMap]


def operands_of(op: ir.Operation) -> list[tuple[ir.Value, ir.AffineMap]]:
    maps = [ir.AffineMapAttr(item).value for item in linalg.get_indexing_maps(op)]
    return list(zip(op.operands, maps, strict=True))


@pattern(*NAMES)
def _normalize(op: ir.OpView) -> list[Tensor] | None:
    if _is_normal(op.operation):
        return None
    return [_Result(op.operation, number).build() for number in range(len(op.results))]


PATTERNS = [_normalize]


def _is_normal(op: ir.Operation) -> bool:
    if op.name == "linalg.fill":
        is_same = str(op.operands[0].type) == element_of(op.result)
        return is_same and bodies.constant_of(op.result) is not None
    if op.name != "linalg.generic" or len(op.results) != 1:
        return False
    operands = operands_of(op)
    maps = [index_map for _, affine in operands if (index_map := IndexMap.of(affine)) is not None]
    are_tensors = all(isinstance(type_, ir.ShapedType) for type_ in types_of(op.operands))
    if len(maps) < len(operands) or not (are_tensors and maps[-1].is_identity):
        return False
    extents = loop_extents(operands)
    if not all(_agrees(x, m, extents) for x, m in zip(op.operands, maps, strict=True)):
        return False
    if not all(map(is_known_scalar, inputs_of(op))):
        return False

    block, rank = op.regions[0].blocks[0], len(maps.pop().dimensions)
    total, (result,) = block.arguments[len(maps)], yielded(block)
    if len(extents) == rank:
        # Only what is read with the identity map can join the kernel that makes it.
        is_aligned = all(m.is_identity and len(m.dimensions) == rank for m in maps)
        is_view = len(maps) == 1 and result == block.arguments[0]
        return not bodies.is_used(total) and (is_aligned or is_view or _reads_tensors(op))
    combined = bodies.combination(total, result)
    if combined is None or str(result.type) in HALVES:
        return False
    is_product = len(maps) == 2 and bool(bodies.factors(combined))
    is_fast = not is_product or is_contraction(combined, list(block.arguments), maps, rank)
    return is_fast and bodies.is_identity(op.operands[len(maps)], combined.op)


def _reads_tensors(op: ir.Operation) -> bool:
    return any(inner.name == "tensor.extract" for inner in operations_in(op))


def loop_extents(operands: Sequence[tuple[ir.Value, ir.AffineMap]]) -> dict[int, Extent]:
    """As the last operand that has each loop gives it."""
    return {
        index.position: extent
        for operand, affine in operands
        if isinstance(operand.type, ir.ShapedType)
        for index, extent in zip(affine.results, shape_of(operand.type), strict=True)
        if isinstance(index, ir.AffineDimExpr)
    }


def _agrees(tensor: Tensor, index_map: IndexMap, extents: dict[int, Extent]) -> bool:
    pairs = zip(index_map.plain_loops, shape_of(tensor.type), strict=True)
    return all(loop is None or extents[loop] == extent for loop, extent in pairs)


def _plain(loops: Sequence[int]) -> IndexMap:
    return IndexMap(tuple(((loop, 1),) for loop in loops))


def _renumbered(index_map: IndexMap, loops: list[int]) -> IndexMap:
    return IndexMap(tuple(tuple((loops.index(i), n) for i, n in t) for t in index_map.dimensions))


class _Result:
    """Builds one result of a structured op. Maps stay in terms of its loops until `_generic`."""

    def __init__(self, op: ir.Operation, number: int) -> None:
        self._op, self._r, self._block = op, rewriter_at(op), op.regions[0].blocks[0]
        operands = operands_of(op)
        self._operands = dict(zip(self._block.arguments, operands, strict=True))
        totals = list(self._operands)[-len(op.results) :]
        self._updates = dict(zip(totals, yielded(self._block), strict=True))
        self._total = totals[number]
        self._initial, self._map = self._operands[self._total]
        self._shape, self._element = shape_of(self._initial.type), element_of(self._initial)
        self._extents = loop_extents([*operands, (self._initial, self._map)])
        self._assertions = assertions_in(self._block)

        # The loop that each axis is, where it is one that no earlier axis is.
        self._axes: dict[int, int] = {}
        for axis, index in enumerate(self._map.results):
            if isinstance(index, ir.AffineDimExpr):
                self._axes.setdefault(index.position, axis)
        self._reduced = [loop for loop in sorted(self._extents) if loop not in self._axes]

    def build(self) -> Tensor:
        result = self._updates[self._total]
        zero = ir.AffineConstantExpr.get(0)
        is_direct = all(
            axis in self._axes.values() or (index == zero and self._shape[axis] == 1)
            for axis, index in enumerate(self._map.results)
        )
        totals = [self._total]
        for total in totals:  # It grows, by the results that these depend on.
            used = self._arguments_for([self._updates[total]], self._assertions)
            totals += [x for x in used if x in self._updates and x not in totals]
        if any(self._operands[total][1] != self._map for total in totals):
            raise unsupported(self._op, "reads the old value of a result that has another map")
        if is_direct and not self._reduced:
            return self._reshaped(self._elementwise(result))
        combined = bodies.last_step(self._total, result) if is_direct else None
        used = self._arguments_for([combined.term], self._assertions) if combined else []
        if combined and self._updates.keys().isdisjoint(used):
            return self._reduction(combined)
        return indexed(self._r, self._shape, self._element, partial(self._in_order, totals))

    def _arguments_for(
        self, values: Sequence[ir.Value], ops: Sequence[ir.Operation] = ()
    ) -> list[ir.Value]:
        """The body's arguments that these values and ops depend on."""
        roots = [*ops, *(op for op in map(producer, values) if op is not None)]
        used = {*values, *(value for op in needed_for(roots) for value in inputs_of(op))}
        return [argument for argument in self._operands if argument in used]

    def _input(self, argument: ir.Value) -> _Input:
        """An operand that a weighted sum cannot index is first viewed as one that it can."""
        tensor, affine = self._operands[argument]
        index_map = IndexMap.of(affine)
        if index_map is not None and _agrees(tensor, index_map, self._extents):
            return tensor, index_map
        loops = [loop for loop in self._extents if _mentions(affine, loop)]

        def body(at: list[Val]) -> Val:
            return self._read(argument, dict(zip(sorted(loops), at, strict=True)))

        shape = tuple(self._extents[loop] for loop in sorted(loops))
        return indexed(self._r, shape, element_of(tensor), body), _plain(sorted(loops))

    def _read(self, argument: ir.Value, point: dict[int, Val]) -> Val:
        operand, affine = self._operands[argument]
        if not isinstance(operand.type, ir.ShapedType):
            return Copier({}, {})(operand)
        return read(operand, [affine_value(index, point) for index in affine.results])

    def _tensors(self, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        return [x for x in arguments if isinstance(self._operands[x][0].type, ir.ShapedType)]

    def _copier(self, loops: Sequence[int], given: dict[ir.Value, Val]) -> Copier:
        point = {loop: loop_index(position) for position, loop in enumerate(loops)}
        copier = Copier(point, {argument: value.ir for argument, value in given.items()})
        for argument, (operand, _) in self._operands.items():
            if not isinstance(operand.type, ir.ShapedType):
                copier.give(argument, self._read(argument, {}))
        return copier

    def _generic(
        self, inputs: Sequence[_Input], init: Tensor, loops: list[int], body: Callable[..., Val]
    ) -> Tensor:
        """A generic whose loops are these of the op, in this order."""
        accesses = [access(tensor, _renumbered(index_map, loops)) for tensor, index_map in inputs]
        return self._r.generic(accesses, init, body, len(loops) - len(shape_of(init.type)))

    def _empty(self, loops: Sequence[int], element: str) -> Tensor:
        return self._r.empty(tensor_type([self._extents[i] for i in loops], ir_type(element)))

    def _reshaped(self, tensor: Tensor) -> Tensor:
        is_same = shape_of(tensor.type) == self._shape
        return tensor if is_same else self._r.reshape(tensor, self._shape)

    def _elementwise(self, value: ir.Value) -> Tensor:
        loops, assertions = list(self._axes), self._assertions
        arguments = self._tensors(self._arguments_for([value], assertions))
        inputs = []
        for tensor, index_map in map(self._input, arguments):
            if index_map != _plain(loops):
                empty = self._empty(loops, element_of(tensor))
                tensor = self._generic([(tensor, index_map)], empty, loops, lambda x, _: x)
            inputs.append((tensor, _plain(loops)))
        if arguments == [value] and not assertions:
            return inputs[0][0]

        def body(*values: Val) -> Val:
            copier = self._copier(loops, dict(zip(arguments, values, strict=False)))
            copier.copy(assertions)
            return copier(value)

        return self._generic(inputs, self._empty(loops, str(value.type)), loops, body)

    def _reduction(self, combined: Combination) -> Tensor:
        """Halves accumulate in float32."""
        wide, kept, reduced = computed_in(self._element), list(self._axes), list(self._reduced)
        arguments = self._tensors(self._arguments_for([combined.term], self._assertions))
        factors = self._factors(combined, kept, reduced)
        inputs = factors or [self._input(argument) for argument in arguments]
        sized = {loop for _, index_map in inputs for loop in index_map.plain_loops}
        if unsized := [loop for loop in reduced if loop not in sized]:
            inputs = [*inputs, (self._empty(unsized, wide), _plain(unsized))]

        def body(*values: Val) -> Val:
            if factors:
                term = widened(signless(values[0])) * widened(signless(values[1]))
            else:
                copier = self._copier(kept + reduced, dict(zip(arguments, values, strict=False)))
                copier.copy(self._assertions)
                term = widened(copier(combined.term))
            return stored_as(apply(combined.op.name, signless(values[-1]), term), wide)

        shape = tuple(self._extents[loop] for loop in kept)
        start = self._r.fill(shape, wide, bodies.identity(combined.op))
        totals = self._reshaped(self._generic(inputs, start, kept + reduced, body))

        def finish(total: Val, *initial: Val) -> Val:
            total = apply(combined.op.name, widened(*initial), total) if initial else total
            return total.convert("truncf", self._element) if wide != self._element else total

        if not bodies.is_identity(self._initial, combined.op):
            return self._r.elementwise(finish, [totals, self._initial], self._element)
        if wide != self._element:
            return self._r.elementwise(finish, [totals], self._element)
        return totals

    def _factors(self, combined: Combination, kept: list[int], reduced: list[int]) -> list[_Input]:
        """The operands of a contraction, if the op is one. It may gain loops of one step."""
        pair = bodies.factors(combined)
        if pair and pair[0].type != combined.term.type and str(pair[0].type) not in HALVES:
            pair = list(ir.OpResult(combined.term).owner.operands)  # Each is widened on its own.
        sources = [self._tensors(self._arguments_for([factor])) for factor in pair]
        is_indexed = any(op.name == "linalg.index" for op in operations_in(self._op))
        if list(map(len, sources)) != [1, 1] or self._assertions or is_indexed:
            return []
        left, right = map(self._factor, pair, (source[0] for source in sources))
        if element_of(left[0]) != element_of(right[0]):
            return []
        loops = kept + reduced

        def fits(a: _Input, b: _Input) -> bool:
            return fits_matrices(_renumbered(a[1], loops), _renumbered(b[1], loops), len(kept))

        if not fits(left, right) and fits(right, left):
            return [right, left]
        is_sliding = any(len(terms) > 1 for terms in left[1].dimensions)
        if not is_sliding or not right[1].used_loops <= left[1].used_loops:
            return [left, right]
        # A depthwise convolution is a grouped one with one channel in, and one out, for each group.
        column, depth = len(loops), len(loops) + 1
        self._extents |= {column: 1, depth: 1}
        kept.append(column)
        reduced.append(depth)
        weight = self._r.reshape(right[0], (*shape_of(right[0].type), 1, 1))
        *outer, channel = left[1].dimensions
        return [
            (left[0], IndexMap((*outer, (*channel, (depth, 1))))),
            (weight, IndexMap(right[1].dimensions + _plain([column, depth]).dimensions)),
        ]

    def _factor(self, factor: ir.Value, argument: ir.Value) -> _Input:
        """What is done to an operand before it is multiplied, as a tensor of its own."""
        tensor, index_map = self._input(argument)
        if uncast(factor) == argument:
            return tensor, index_map

        def body(x: Val) -> Val:
            return self._copier([], {argument: stored_as(x, str(argument.type))})(factor)

        return self._r.elementwise(body, [tensor], str(factor.type)), index_map

    def _in_order(self, totals: list[ir.Value], at: list[Val]) -> Val:
        """One element of the first of `totals`, from every point of the loops that updates it."""
        updates = [self._updates[total] for total in totals]
        point = {loop: at[axis] for loop, axis in self._axes.items()}

        def step(state: list[Val]) -> list[Val]:
            copier = Copier(point, {}).within(totals, state)
            for argument in self._arguments_for(updates, self._assertions):
                if argument not in totals:
                    copier.give(argument, self._read(argument, point))
            copier.copy(self._assertions)
            return [copier(update) for update in updates]

        def run(loops: Sequence[int], state: list[Val]) -> list[Val]:
            if loops:
                with Loop(constant(0, "index"), index_of(self._extents[loops[0]]), state) as loop:
                    point[loops[0]] = loop.counter
                    loop.carried = run(loops[1:], loop.carried)
                return loop.carried
            self._read(self._total, point)  # only so that the map's bounds are checked
            is_mine = [
                affine_value(index, point).eq(at[axis])
                for axis, index in enumerate(self._map.results)
                if axis not in self._axes.values()
            ]
            return branch(
                not is_mine or reduce(Val.__and__, is_mine), lambda: step(state), lambda: state
            )

        return run(self._reduced, [read(self._operands[total][0], at) for total in totals])[0]


def _mentions(affine: ir.AffineMap, loop: int) -> bool:
    pending = list(affine.results)
    while pending:
        match pending.pop():
            case ir.AffineDimExpr(position=position) if position == loop:
                return True
            case ir.AffineBinaryExpr(lhs=lhs, rhs=rhs):
                pending += [lhs, rhs]
    return False
