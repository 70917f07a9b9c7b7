"""The one question that schedules ask: what is this tensor at these indices?

The answer composes the producers' indexing maps and inlines their bodies, down to loads from the
kernel's arguments. So a schedule never knows what was fused around its anchor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from mlir import ir

from rabbet_dialect.types import extent_of
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import (
    Val,
    any_lane,
    apply,
    both,
    constant,
    create,
    is_float,
    select,
)
from rabbet_lowering.kernel.body import (
    CAST,
    constant_of,
    made_by,
    number_of,
    uncast,
    unsupported,
    yielded,
)
from rabbet_lowering.kernel.indices import SCALAR, Indices, Lanes
from rabbet_lowering.kernel.layout import Index, flatten, reshape_index
from rabbet_lowering.kernel.memory import Buffer
from rabbet_lowering.kernel.tensor import Role, Tensor, TensorGraph, is_known_scalar
from rabbet_runtime.extent import Extent, floordiv

Expansions: TypeAlias = Mapping[tuple[str, str, str], Callable[..., Val]]
"""A target's own code for scalar ops, by (op name, operand element, result element)."""

Loader: TypeAlias = Callable[[Index, Lanes], Val]

_Item: TypeAlias = Val | Extent  # a body's value; a Python bool for a comparison that is proved

_INDEX_OPS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divui": floordiv,
    "arith.floordivsi": floordiv,
    "arith.remui": lambda a, b: a - floordiv(a, b) * b,
}


@dataclass(frozen=True)
class Memory:
    """What all readers in one kernel share."""

    graph: TensorGraph
    indices: Indices
    expansions: Expansions
    buffers: dict[Tensor, Buffer]
    loaders: dict[Tensor, Loader] = field(default_factory=dict)  # for what a schedule has moved


@dataclass(frozen=True)
class Reader:
    """Emits reads at the insertion point. It reuses its values, so keep it to one block.

    `known` holds the anchors' elements at the current point, which the schedule has computed.
    """

    memory: Memory
    lanes: Lanes = SCALAR
    known: Mapping[Tensor, Val] = field(default_factory=dict)
    seen: dict[tuple[Tensor, Index], Val] = field(default_factory=dict)
    offsets: list[Extent] = field(default_factory=list)  # of every load so far
    compared: list[Extent] = field(default_factory=list)  # of each two indices, their difference
    ahead: Extent = 0  # Each contiguous load also prefetches so many elements further on.

    def read(self, tensor: Tensor, index: Index) -> Val:
        """The elements at `index`: a scalar, if they are the same in every lane."""
        if tensor in self.known:
            return self.known[tensor]
        if (tensor, index) in self.seen:
            return self.seen[tensor, index]
        if tensor.size == 0:  # in code that never runs
            value = constant(0, tensor.element)
        elif tensor in self.memory.loaders:
            value = self.memory.loaders[tensor](index, self.lanes)
            if tensor.role is Role.STORED and tensor.element == "i4":  # as before it was packed
                self.offsets.append(flatten(index, tensor.shape))
        elif tensor.role is Role.STORED:
            self.offsets.append(flatten(index, tensor.shape))
            value = self.memory.buffers[tensor].load(self.offsets[-1], self.lanes)
            step = self.ahead != 0 and self.memory.indices.progression(self.offsets[-1])
            if step and step[1] == 1:
                self.memory.buffers[tensor].prefetch(step[0] + self.ahead, locality=2)
        elif tensor.role is Role.SPLAT:
            value = _splat_value(tensor)
        elif tensor.role is Role.VIEW and (source := view_source(self.memory, tensor, index)):
            value = self.read(*source)
        else:
            value = self.evaluate(tensor, index, yielded(tensor.body)[0])
        self.seen[tensor, index] = value
        return value

    def operand(self, anchor: Tensor, position: int, loops: Index) -> Val:
        """A factor of a contraction at one point of its loops, in the accumulator's type."""
        value = self.read(anchor.operands[position], anchor.maps[position](loops))
        return self.convert(value, anchor.element, anchor.is_unsigned_factor(position))

    def term(self, anchor: Tensor, loops: Index) -> Val:
        """What one point of a reduction's loops contributes to the accumulator."""
        assert anchor.combination is not None
        return self.evaluate(anchor, loops, anchor.combination.term)

    def combine(self, anchor: Tensor, a: Val, b: Val) -> Val:
        """The associative op of a reduction, in the target's own expansion if it has one."""
        assert anchor.combination is not None
        return self.apply(anchor.combination.op.name, [a, b], a.element)

    def identity(self, anchor: Tensor) -> Val:
        """The value that a reduction starts from."""
        assert anchor.initial is not None
        return _splat_value(anchor.initial)

    def convert(self, value: Val, element: str, is_unsigned: bool = False) -> Val:
        """Widen a number, round a float32 to a half, or take a bool as 0 or 1."""
        if value.element == element:
            return value
        if value.element == "i1":
            return select(value, constant(1, element), 0)
        if not is_float(element):
            return value.convert("extui" if is_unsigned else "extsi", element)
        return self.apply("arith.extf" if element == "f32" else "arith.truncf", [value], element)

    def apply(self, name: str, operands: list[Val], element: str, **attrs: ir.Attribute) -> Val:
        """An elementwise op, in the target's own expansion if it has one."""
        expand = self.memory.expansions.get((name, operands[0].element, element))
        return expand(*operands) if expand else apply(name, *operands, element=element, **attrs)

    def evaluate(self, tensor: Tensor, loops: Index, wanted: ir.Value) -> Val:
        """Inline a generic's body at one point of its loops, as far as the value `wanted`."""
        values: dict[ir.Value, _Item] = {}
        arguments = tensor.body.arguments
        for argument, operand, at in zip(arguments, tensor.operands, tensor.maps, strict=False):
            values[argument] = self.read(operand, at(loops))
        body = _Body(self.memory, loops, values, self, tensor.is_padding)
        for op in tensor.body.operations:
            if wanted in values or (tensor.combination and op == tensor.combination.op):
                break
            if tensor.initial is None or arguments[-1] not in map(uncast, op.operands):
                body.step(op.operation)
        return body.value(wanted)


def combiner(anchor: Tensor) -> Callable[[Val, Val], Val]:
    """The associative op of a reduction."""
    assert anchor.combination is not None
    name = anchor.combination.op.name
    return lambda a, b: apply(name, a, b)


def view_source(memory: Memory, view: Tensor, index: Index) -> tuple[Tensor, Index] | None:
    """The element that a view shows at `index`, if it shows another tensor's. Emits nothing."""
    if view.is_reshape:
        return view.operands[0], reshape_index(index, view.shape, view.operands[0].shape)
    shown = yielded(view.body)[0]
    if view.operands and shown == view.body.arguments[0]:
        return view.operands[0], view.maps[0](index)
    if made_by(shown, "tensor.extract") is not None:
        body = _Body(memory, index, {}, None)
        return view.extracted[0], tuple(map(body.extent, list(_producer(shown).operands)[1:]))
    return None


def locate(memory: Memory, tensor: Tensor, index: Index) -> tuple[Tensor, Extent] | None:
    """The argument and the offset in it, if reading this element is nothing but a load."""
    while tensor.role is Role.VIEW and (source := view_source(memory, tensor, index)):
        tensor, index = source
    return (tensor, flatten(index, tensor.shape)) if tensor.role is Role.STORED else None


def locate_padded(
    reader: Reader, tensor: Tensor, index: Index
) -> tuple[Tensor, Extent, Val | bool] | None:
    """Like `locate`, but sees through padding with zeros. Also says whether the load happens."""
    memory = reader.memory
    is_loaded: Val | bool = True
    while (found := locate(memory, tensor, index)) is None:
        if tensor.role is Role.VIEW and (source := view_source(memory, tensor, index)):
            tensor, index = source
        elif padding := _zero_padding(tensor):
            body = _Body(memory, index, {}, reader)
            condition, read = padding
            is_loaded = both(is_loaded, body.condition(condition))
            tensor = memory.graph[read.operands[0]]
            index = tuple(map(body.extent, list(read.operands)[1:]))
        else:
            return None
    return *found, is_loaded


def _zero_padding(tensor: Tensor) -> tuple[ir.Value, ir.Operation] | None:
    """The condition and the read, if the body is `read if condition else 0`."""
    choice = made_by(yielded(tensor.body)[0], "scf.if") if tensor.is_padding else None
    if choice is None or len(choice.results) != 1:
        return None
    inside, outside = (yielded(region.blocks[0])[0] for region in choice.regions)
    if (padding := made_by(outside, "tensor.extract")) is not None:
        outside = padding.operands[0]
    read, number = made_by(inside, "tensor.extract"), number_of(outside)
    is_zero = number == 0 and math.copysign(1, number) > 0
    return (choice.operands[0], read) if read is not None and is_zero else None


@dataclass(frozen=True)
class _Body:
    """One evaluation of a generic's body. Values of type `index` stay expressions."""

    memory: Memory
    loops: Index
    values: dict[ir.Value, _Item]
    reader: Reader | None
    is_padding: bool = False

    def item(self, value: ir.Value) -> _Item:
        if value not in self.values:  # defined outside the body, or asked for out of order
            self.step(_producer(value))
        return self.values[value]

    def extent(self, value: ir.Value) -> Extent:
        item = self.item(value)
        return self.memory.indices.variable(item) if isinstance(item, Val) else item

    def value(self, value: ir.Value) -> Val:
        item = self.item(value)
        if isinstance(item, bool):
            return constant(item, "i1")
        return item if isinstance(item, Val) else self.memory.indices.emit(item)

    def step(self, op: ir.Operation) -> None:
        if op.name == "scf.if":
            self.values.update(zip(op.results, self._choose(op), strict=True))
        elif op.name == "scf.for":
            self.values.update(zip(op.results, self._repeat(op), strict=True))
        elif len(op.results) == 1:
            self.values[op.result] = self._compute(op)

    def _compute(self, op: ir.Operation) -> _Item:
        name, operands, element = op.name, list(op.operands), str(op.result.type)
        element = element.removeprefix("u")
        if name == "linalg.index":
            return self.loops[int(ir.IntegerAttr(op.attributes["dim"]).value)]
        if name == "rabbet.dim":
            return extent_of(op.attributes["value"])
        if name == "arith.constant" and element == "index":
            return int(ir.IntegerAttr(op.attributes["value"]).value)
        if name == "arith.constant":
            return create(name, [], element, value=op.attributes["value"])
        if name == CAST:
            return self.item(operands[0])
        if name in _INDEX_OPS and element == "index":
            return _INDEX_OPS[name](*map(self.extent, operands))

        assert self.reader is not None
        if name == "tensor.extract":
            index = tuple(map(self.extent, operands[1:]))
            return self.reader.read(self.memory.graph[operands[0]], index)
        if name == "arith.cmpi" and str(operands[0].type) == "index":
            return self._compare(op, self.reader.lanes)
        if name == "arith.andi" and element == "i1":
            return both(self.condition(operands[0]), self.condition(operands[1]))
        attributes = {key: op.attributes[key] for key in op.attributes}
        result = self.reader.apply(name, [self.value(v) for v in operands], element, **attributes)
        return self.memory.indices.variable(result) if element == "index" else result

    def condition(self, value: ir.Value) -> Val | bool:
        item = self.item(value)
        return item if isinstance(item, Val) else bool(item)

    def _compare(self, op: ir.Operation, lanes: Lanes) -> Val | bool:
        a, b = map(self.extent, op.operands)
        less = self.memory.indices.less
        assert self.reader is not None
        self.reader.compared.append(a - b)
        eq, _, lt, le, gt, ge = range(6)
        predicate = ir.IntegerAttr(op.attributes["predicate"]).value
        if predicate not in (eq, lt, le, gt, ge):
            values = map(self.value, op.operands)
            return apply(op.name, *values, element="i1", predicate=op.attributes["predicate"])
        if predicate == eq:
            return both(less(a, b + 1, lanes), less(b, a + 1, lanes))
        return less(*{lt: (a, b), le: (a, b + 1), gt: (b, a), ge: (b, a + 1)}[predicate], lanes)

    def _choose(self, op: ir.Operation) -> list[Val]:
        """An `scf.if` becomes a branch, or two masked halves if the lanes may disagree."""
        assert self.reader is not None
        lanes, condition = self.reader.lanes, self.condition(op.operands[0])
        then, otherwise = (region.blocks[0] for region in op.regions)
        if isinstance(condition, bool) or condition.lanes == 1:
            return branch(
                condition, lambda: self._enter(then, lanes), lambda: self._enter(otherwise, lanes)
            )
        zeros = [constant(0, str(r.type).removeprefix("u")) for r in op.results]

        def masked(block: ir.Block, on: Val) -> list[Val]:
            mask = on if lanes.mask is None else on & lanes.mask
            if len(block.operations) == 1:
                return self._enter(block, lanes)
            if self.is_padding and self._is_contiguous_load(block):
                return self._enter(block, Lanes(lanes.width, mask))  # Seldom is no lane on.
            some = any_lane(mask)
            return branch(some, lambda: self._enter(block, Lanes(lanes.width, mask)), lambda: zeros)

        sides = zip(masked(then, condition), masked(otherwise, ~condition), strict=True)
        return [select(condition, a, b) for a, b in sides]

    def _is_contiguous_load(self, block: ir.Block) -> bool:
        """Whether that is all it yields. Under a mask, such a load is safe at any address."""
        first, *others = yielded(block)
        if others or (read := made_by(first, "tensor.extract")) is None:
            return False
        memory, body = self.memory, replace(self, values=dict(self.values))
        tensor, *index = read.operands
        found = locate(memory, memory.graph[tensor], tuple(map(body.extent, index)))
        step = found and found[0] not in memory.loaders and memory.indices.progression(found[1])
        return bool(step and step[1] == 1)

    def _repeat(self, op: ir.Operation) -> list[Val]:
        """An `scf.for` runs in order, with a state for each lane."""
        assert self.reader is not None
        lanes, (start, stop, step, *initial) = self.reader.lanes, op.operands
        if (self.extent(start), self.extent(step)) != (0, 1) or not is_known_scalar(stop):
            raise unsupported(op, "in a body must count from 0 to an extent, in steps of 1")
        state = [self.value(value).broadcast(lanes.width) for value in initial]
        with self.memory.indices.loops([self.extent(stop)], state) as nest:
            nest.carried = self._enter(op.regions[0].blocks[0], lanes, *nest.index, *nest.carried)
        return nest.carried

    def _enter(self, block: ir.Block, lanes: Lanes, *arguments: _Item) -> list[Val]:
        assert self.reader is not None
        reader = replace(self.reader, lanes=lanes, seen=dict(self.reader.seen))
        values = self.values | dict(zip(block.arguments, arguments, strict=True))
        inner = replace(self, values=values, reader=reader)
        for op in block.operations:
            inner.step(op.operation)
        return [inner.value(value) for value in yielded(block)]


def _producer(value: ir.Value) -> ir.Operation:
    return ir.OpResult(value).owner.operation


def _splat_value(tensor: Tensor) -> Val:
    value = constant_of(tensor.value)
    if value is None:  # a tensor.empty
        return constant(0, tensor.element)
    if isinstance(value, ir.IntegerAttr):
        return constant(value.value, tensor.element)
    return create("arith.constant", [], tensor.element, value=value)
