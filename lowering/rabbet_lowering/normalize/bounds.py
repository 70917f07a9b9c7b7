"""Makes every read safe, and every index one that a kernel can reason about.

An index that provably stays within its axis is left alone. One whose range is arithmetic on the
sizes gets a `rabbet.require`. Any other is clamped, and a reduction beforehand looks for a point
at which it is out of range. A `cf.assert` in a body gets such a reduction too.

A kernel takes an `index` to be a position, and a GPU may give it 32 bits. So whatever else a body
does with indices is done in `i64` instead.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import TypeAlias

from mlir import ir

from rabbet_dialect import rabbet, tiles
from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.types import shape_of, tensor_type
from rabbet_lowering.emit.control import Loop, branch
from rabbet_lowering.emit.scalar import (
    Val,
    apply,
    bits,
    constant,
    ir_type,
    maximum,
    minimum,
)
from rabbet_lowering.graph.conditions import Condition, Facts
from rabbet_lowering.kernel.body import made_by, producer, types_of, unsupported, yielded
from rabbet_lowering.kernel.tensor import IndexMap
from rabbet_lowering.linalg.movement import loop_index
from rabbet_lowering.linalg.rewriter import Access, Tensor, index_of, loops
from rabbet_lowering.normalize import sizes
from rabbet_lowering.normalize.building import Copier, known_extent, operations_in, rewriter_at
from rabbet_lowering.normalize.structured import loop_extents, operands_of
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import (
    Extent,
    floordiv,
    is_nonnegative,
    product,
    substitute,
    symbol,
    symbols,
)

_SUMS: dict[str, Callable[..., Extent]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
}
_DIVISIONS = ("arith.floordivsi", "arith.divui", "arith.remui")

_Counter: TypeAlias = "int | ir.Value"  # a loop of the generic, or the counter of an `scf.for`
_Need = list[Condition]  # any one of them is enough; the last is the weakest


def guard_reads(entry: ir.Operation, kernels: Sequence[ir.Operation]) -> None:
    needs: dict[str, list[_Need]] = {}
    for kernel in kernels:
        ops = [view.operation for view in kernel.regions[0].blocks[0]]
        name = ir.StringAttr(kernel.attributes["sym_name"]).value
        needs[name] = [need for op in ops for need in _needs_of(op, None)]
    bound = {
        str(op.attributes["symbol"]) for op in operations_in(entry) if op.name == "rabbet.bind"
    }
    names = (name for n in count() if f'"{(name := f"failed_check{n}")}"' not in bound)
    _guard_block(entry.regions[0].blocks[0], Facts(), needs, names)


def _guard_block(
    block: ir.Block, facts: Facts, kernels: dict[str, list[_Need]], names: Iterator[str]
) -> None:
    for view in list(block):
        op = view.operation
        if op.name == "rabbet.require":
            facts.learn(Condition.of(view))
        for region in op.regions if op.name.startswith("scf.") else ():
            _guard_block(region.blocks[0], Facts(facts), kernels, names)
        is_launch = isinstance(view, rabbet.LaunchOp)
        for need in kernels[view.kernel.value] if is_launch else _needs_of(op, names):
            if all(Facts(facts).learn(condition) for condition in need):
                if isinstance(need[-1].rhs - need[-1].lhs, int):
                    raise ShapeError(need[-1].message, origin_of(op.location))
                facts.learn(need[-1])
                need[-1].check_before(view)


def _needs_of(op: ir.Operation, names: Iterator[str] | None) -> list[_Need]:
    """`names` are for new symbols. A kernel has none, as it cannot report what it finds."""
    if op.name == "tensor.reshape":
        before, after = (product(shape_of(x.type)) for x in (op.operands[0], op.result))
        return [[Condition(before, after, "a reshape must keep the number of elements", "eq")]]
    if op.name == "rabbet.tiled":
        return _needs_of_tiled(tiles.Tiled(op))
    if op.name != "linalg.generic":
        return []
    with op.location:
        body = _Body(op, is_in_kernel=names is None)
        for check in body.checks:
            if names is None:
                risk = f"needs a check on its values ({check.message})"
                raise unsupported(
                    op, f"{risk}, which a kernel cannot make: edit the phase 'linalg'"
                )
            body.report(check, next(names))
    return body.needs


def _needs_of_tiled(tiled: tiles.Tiled) -> list[_Need]:
    """Those of its accesses, and of the ops between them, over all iterations of its loops."""
    found = tiles.requirements(tiled)
    for op in tiled.around:
        for *_, weakest in _needs_of(op, None):
            slack = weakest.rhs - weakest.lhs
            for claim in (slack, -slack) if weakest.predicate == "eq" else (slack,):
                found += tiles.outside(tiled, op, claim, weakest.message)
    return [[Condition(0, claim, message)] for _, claim, message in found]


@dataclass(frozen=True)
class _Ranges:
    """Where the counters lie at some place in a body. If `is_exact`, they take all those values."""

    counters: dict[_Counter, tuple[Extent, Extent]]
    is_exact: bool = True
    _found: dict[ir.Value, Extent | None] = field(default_factory=dict, init=False)
    _counts: dict[str, Extent] = field(default_factory=dict, init=False)  # of each symbol's values

    def _below(self, name: str, count: Extent) -> Extent:
        self._counts[name] = count
        return symbol(name, count)

    def position(self, counter: _Counter) -> Extent:
        start, stop = self.counters[counter]
        return start + self._below(f"%i{list(self.counters).index(counter)}", stop - start)

    @property
    def is_empty(self) -> bool:
        return any(is_nonnegative(start - stop) for start, stop in self.counters.values())

    def under(self, flag: ir.Value) -> _Ranges:
        """Where they lie if `flag` holds, going by its comparisons of one counter with a size."""
        counters = dict(self.counters)
        for part in sizes.conjuncts(flag):
            op = made_by(part, "arith.cmpi")
            counter = None if op is None else _counter(op.operands[0])
            if op is None or counter not in counters:
                continue
            limit, (start, stop) = known_extent(op.operands[1]), counters[counter]
            predicate = ir.IntegerAttr(op.attributes["predicate"]).value
            if limit is not None and predicate in (sizes.AT_LEAST, sizes.GREATER):
                limit += predicate == sizes.GREATER
                start = start if is_nonnegative(start - limit) else limit
            elif limit is not None and predicate in (sizes.LESS, sizes.AT_MOST):
                limit += predicate == sizes.AT_MOST
                stop = stop if is_nonnegative(limit - stop) else limit
            counters[counter] = start, stop
        return _Ranges(counters, is_exact=False)

    def of(self, value: ir.Value) -> Extent | None:
        """An integer as an expression of bounded symbols, if a kernel reads it as the same one."""
        if value not in self._found:
            self._found[value] = self._expression(value)
        return self._found[value]

    def _expression(self, value: ir.Value) -> Extent | None:
        if (counter := _counter(value)) in self.counters:
            return self.position(counter)
        op, type_ = producer(value), str(value.type)
        if op is None or type_ not in ("index", "i64"):
            return None
        if op.name == "arith.maxsi" and known_extent(op.operands[1]) == 0 and type_ == "i64":
            # A clamp. An empty axis has no position to clamp to, which is checked beforehand.
            capped = made_by(op.operands[0], "arith.minsi")
            last = None if capped is None else self.of(capped.operands[1])
            if last is None or symbols(last) & self._counts.keys():
                return None
            return self._below(f"%clamped{len(self._counts)}", last + 1)
        if op.name not in (*_SUMS, *_DIVISIONS, "arith.index_cast"):
            return known_extent(value)
        operands = [x for x in map(self.of, op.operands) if x is not None]
        if len(operands) < len(op.operands):
            return None
        if op.name in _SUMS:
            return _SUMS[op.name](*operands)
        if op.name == "arith.index_cast":
            return operands[0] if type_ == "i64" or is_nonnegative(operands[0]) else None
        a, b = operands
        is_floor = op.name == "arith.floordivsi" or is_nonnegative(a)
        if type_ != "index" or not (isinstance(b, int) and b > 0 and is_floor):
            return None
        return a - floordiv(a, b) * b if op.name == "arith.remui" else floordiv(a, b)

    def needs(self, index: Extent, extent: Extent, reader: str) -> list[_Need] | None:
        """What keeps `index` within `extent`, or None if that is not a condition on sizes."""
        if self.is_empty or (is_nonnegative(index) and is_nonnegative(extent - 1 - index)):
            return []
        lowest = highest = index
        moving: Extent = 1
        for name in sorted(symbols(index) & self._counts.keys()):
            count = self._counts[name]
            step = substitute(index, {name: symbol(name, count) + 1}) - index
            if not (is_nonnegative(step) or is_nonnegative(-step)):
                return None
            ends = (0, count - 1) if is_nonnegative(step) else (count - 1, 0)
            lowest = substitute(lowest, {name: ends[0]})
            highest = substitute(highest, {name: ends[1]})
            moving *= 1 if isinstance(count, int) else count
        if is_nonnegative(lowest) and is_nonnegative(extent - 1 - highest):
            return []
        if not self.is_exact or any(name.startswith("%clamped") for name in symbols(index)):
            return None
        message = f"{reader} must stay within its tensor: {lowest} to {highest}, of {extent}"
        weights = (
            1,
            moving,
            product(n for _, n in self.counters.values() if not isinstance(n, int)),
        )  # 0 reads nothing
        return [
            [Condition(weight * low, weight * high, message) for weight in weights]
            for low, high in ((0, lowest), (highest + 1, extent))
        ]


def _counter(value: ir.Value) -> _Counter:
    index = made_by(value, "linalg.index")
    return value if index is None else int(ir.IntegerAttr(index.attributes["dim"]).value)


@dataclass(frozen=True)
class _Check:
    """`holds` must be true each time that `block` runs."""

    block: ir.Block
    holds: ir.Value
    message: str


class _Body:
    """Rewrites the indices of one generic, and collects what its reads need."""

    def __init__(self, op: ir.Operation, is_in_kernel: bool) -> None:
        self._is_in_kernel = is_in_kernel
        self._op, self._block = op, op.regions[0].blocks[0]
        self.needs: list[_Need] = []
        self.checks: list[_Check] = []
        operands = operands_of(op)
        extents = loop_extents(operands)
        self._loops = tuple(extents[loop] for loop in range(len(extents)))
        ranges = _Ranges({loop: (0, extent) for loop, extent in enumerate(self._loops)})
        point = tuple(map(ranges.position, ranges.counters))
        for tensor, affine in operands:
            index_map = IndexMap.of(affine)
            assert index_map is not None
            if None in index_map.plain_loops:
                for index, extent in zip(index_map(point), shape_of(tensor.type), strict=True):
                    self.needs += ranges.needs(index, extent, "an indexing map") or []
        self._visit(self._block, ranges)

    def _visit(self, block: ir.Block, ranges: _Ranges) -> None:
        for op in [view.operation for view in block]:
            with ir.InsertionPoint(op):
                if op.name == "tensor.extract":
                    self._extract(op, ranges)
                elif op.name == "cf.assert":
                    self._assert(op, ranges)
                elif op.name == "scf.if":
                    sides = ranges.under(op.operands[0]), replace(ranges, is_exact=False)
                    for region, side in zip(op.regions, sides, strict=True):
                        for inner in region.blocks:
                            self._visit(inner, side)
                elif op.name == "scf.for":
                    start, stop, step = map(known_extent, list(op.operands)[:3])
                    counter = op.regions[0].blocks[0].arguments[0]
                    if (start, step, str(counter.type)) != (0, 1, "index") or stop is None:
                        raise unsupported(op, "in a body must count an index from 0 to a size")
                    counters = ranges.counters | {counter: (0, stop)}
                    self._visit(op.regions[0].blocks[0], replace(ranges, counters=counters))
                elif _leaves_indices(op) and not _is_on_positions(op, ranges):
                    op.result.replace_all_uses_with(_widened(op, {}).ir)

    def _extract(self, op: ir.Operation, ranges: _Ranges) -> None:
        for position, extent in enumerate(shape_of(op.operands[0].type), 1):
            index = ranges.of(op.operands[position])
            needs = None if index is None else ranges.needs(index, extent, "a slice or an extract")
            if needs is not None:
                self.needs += needs
                continue
            is_proved = made_by(op.operands[position], "arith.index_castui") is not None
            wide = _as_i64(op.operands[position], {})
            last = index_of(extent - 1).convert("index_cast", "i64")
            op.operands[position] = (
                maximum(minimum(wide, last), 0).convert("index_cast", "index").ir
            )
            if self._is_in_kernel and is_proved:
                continue  # Other kernels keep it in range. The clamp is for edits to those.
            message = f"an index is out of range for axis {position - 1}, of size {extent}"
            self.checks.append(_Check(op.block, ((wide >= 0) & (wide <= last)).ir, message))

    def _assert(self, op: ir.Operation, ranges: _Ranges) -> None:
        parts = [sizes.comparison(flag, ranges.of) for flag in sizes.conjuncts(op.operands[0])]
        slacks = [part[2] - part[0] for part in parts if part and part[1] == sizes.AT_MOST]
        if len(slacks) < len(parts) or not all(map(is_nonnegative, slacks)):
            message = ir.StringAttr(op.attributes["msg"]).value
            self.checks.append(_Check(op.block, op.operands[0], message))
        op.erase()

    def report(self, check: _Check, name: str) -> None:
        """Stop before the generic if the check fails. `name` is for a new symbol."""
        r = rewriter_at(self._op)
        r.create("rabbet.bind", [], [self._failed(check)], symbol=ir.StringAttr.get(name))
        Condition(symbol(name), 0, check.message, "eq").check_before(self._op.opview)

    def _failed(self, check: _Check) -> Tensor:
        """1 if the check ever fails, and else 0."""
        r, rank = rewriter_at(self._op), len(self._loops)
        *operands, _ = operands_of(self._op)
        inputs = [Access(tensor, list(affine.results)) for tensor, affine in operands]
        inputs.append(Access(r.empty(tensor_type(self._loops, ir_type("i1"))), loops(rank)))
        path = [check.block]
        while path[0] != self._block:
            path.insert(0, path[0].owner.operation.block)

        def body(*values: Val) -> Val:
            copier = Copier({loop: loop_index(loop) for loop in range(rank)}, {})
            copier = copier.within(list(self._block.arguments)[:-1], values[:-2])
            found = _fails(path[1:], copier, check.holds).convert("extui", "i64")
            return values[-1] | found if rank else found

        return r.generic(inputs, r.fill((), "i64", 0), body, rank)


def _fails(path: Sequence[ir.Block], copy: Copier, holds: ir.Value) -> Val:
    """Whether the innermost of these nested blocks runs, and `holds` is false there."""
    if not path:
        return ~copy(holds)
    block, op, never = path[0], path[0].owner.operation, constant(0, "i1")
    if op.name == "scf.if":
        taken = copy(op.operands[0])
        taken = taken if block == op.regions[0].blocks[0] else ~taken
        return branch(taken, lambda: [_fails(path[1:], copy.within(), holds)], lambda: [never])[0]
    start, stop, _, *initial = map(copy, op.operands)
    with Loop(start, stop, [never, *initial]) as loop:
        inner = copy.within(list(block.arguments), [loop.counter, *loop.carried[1:]])
        failed = loop.carried[0] | _fails(path[1:], inner, holds)
        loop.carried = [failed, *map(inner, yielded(block))]
    return loop.carried[0]


def _leaves_indices(op: ir.Operation) -> bool:
    index = ir.IndexType.get()
    return index in types_of(op.operands) and len(op.results) == 1 and op.result.type != index


def _is_on_positions(op: ir.Operation, ranges: _Ranges) -> bool:
    """Whether `op` compares or converts only counters, sizes and remainders, which are small."""
    if op.name == "arith.cmpi":
        if ir.IntegerAttr(op.attributes["predicate"]).value > sizes.AT_LEAST:
            return False
        uses = [(use.owner.operation, use.operand_number) for use in op.result.uses]
        if [(user.name, number) for user, number in uses] == [("arith.andi", 1)]:
            ranges = ranges.under(uses[0][0].operands[0])  # It matters only where that holds.
    elif op.name != "arith.index_cast" or str(op.result.type) != "i64":
        return False
    return all(
        _counter(value) in ranges.counters
        or known_extent(value) is not None
        or (made_by(value, "arith.remui") is not None and ranges.of(value) is not None)
        for value in op.operands
    )


def _as_i64(value: ir.Value, done: dict[ir.Value, Val]) -> Val:
    op = producer(value)
    if not isinstance(value.type, ir.IndexType):
        return Val.of(value)
    if op is None or not op.operands:
        return Val.of(value).convert("index_cast", "i64")
    if value not in done:
        done[value] = _widened(op, done)
    return done[value]


def _widened(op: ir.Operation, done: dict[ir.Value, Val]) -> Val:
    """A copy of `op` that has `i64` for `index`."""
    if len(op.results) != 1:
        raise unsupported(op, "is not supported on indices")
    operands = [_as_i64(value, done) for value in op.operands]
    element = str(op.result.type).replace("index", "i64")
    if op.name.startswith("arith.index_cast"):
        extend = "extui" if op.name.endswith("ui") else "extsi"
        return operands[0].convert(extend if bits(element) == 64 else "trunci", element)
    attributes = {name: op.attributes[name] for name in op.attributes}
    return apply(op.name, *operands, element=element, **attributes)
