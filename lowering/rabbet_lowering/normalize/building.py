"""What the rewrites build with: copies of scalar code, and indices from affine maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from mlir import ir

from rabbet_dialect.types import extent_of, tensor_type
from rabbet_lowering.emit.scalar import Val, apply, constant, ir_type
from rabbet_lowering.kernel.body import made_by, number_of, producer, unsupported
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.kernel.tensor import IndexMap, nested_operations
from rabbet_lowering.linalg.movement import loop_index
from rabbet_lowering.linalg.rewriter import Access, Rewriter, Tensor
from rabbet_runtime.extent import Extent


def rewriter_at(op: ir.OpView | ir.Operation) -> Rewriter:
    r = Rewriter({})
    label = op.operation.name.partition(".")[2]
    if "rabbet.op" in op.attributes:
        label = str(getattr(op.attributes["rabbet.op"], "value", label))
    r.move_to(op.opview, label)
    return r


def indexed(r: Rewriter, shape: Shape, element: str, body: Callable[[list[Val]], Val]) -> Tensor:
    """The tensor whose element at each position is `body(position)`."""
    init = r.empty(tensor_type(shape, ir_type(element)))
    return r.generic([], init, lambda _: body([loop_index(i) for i in range(len(shape))]))


def access(tensor: Tensor, index_map: IndexMap) -> Access:
    zero: ir.AffineExpr = ir.AffineConstantExpr.get(0)
    indices = [
        sum((ir.AffineDimExpr.get(loop) * stride for loop, stride in terms), zero)
        for terms in index_map.dimensions
    ]
    return Access(tensor, indices)


def known_extent(value: ir.Value) -> Extent | None:
    """The extent that a scalar is, once `name_extents` has run."""
    if (dim := made_by(value, "rabbet.dim")) is not None:
        return extent_of(dim.attributes["value"])
    number = number_of(value)
    return number if isinstance(number, int) else None


def affine_value(expression: ir.AffineExpr, operands: Mapping[int, Val], dims: int = 0) -> Val:
    """An affine expression as index arithmetic. Its symbols follow its `dims` in `operands`."""
    match expression:
        case ir.AffineDimExpr(position=position):
            return operands[position]
        case ir.AffineSymbolExpr(position=position):
            return operands[dims + position]
        case ir.AffineConstantExpr(value=number):
            return constant(number, "index")
    binary = ir.AffineBinaryExpr(expression)
    a, b = (affine_value(side, operands, dims) for side in (binary.lhs, binary.rhs))
    match expression:
        case ir.AffineAddExpr():
            return a + b
        case ir.AffineMulExpr():
            return a * b
        case ir.AffineCeilDivExpr():
            return apply("arith.floordivsi", a + b - 1, b)
    quotient = apply("arith.floordivsi", a, b)
    return quotient if isinstance(expression, ir.AffineFloorDivExpr) else a - quotient * b


def operations_in(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op`, and all that is nested in it."""
    yield op
    for region in op.regions:
        for block in region.blocks:
            yield from nested_operations(block, set())


def inputs_of(op: ir.Operation) -> list[ir.Value]:
    """The scalars that `op` and its regions use from outside."""
    defined: set[ir.Value] = set()
    used = list(op.operands)
    for block in (block for region in op.regions for block in region.blocks):
        defined.update(block.arguments)
        for inner in nested_operations(block, defined):
            used += [value for value in inner.operands if value not in defined]
    return [value for value in used if not isinstance(value.type, ir.ShapedType)]


def needed_for(roots: Iterable[ir.Operation], known: Iterable[ir.Value] = ()) -> list[ir.Operation]:
    """These ops and the scalar ops that they depend on, producers first."""
    done: dict[ir.Operation, None] = {}
    given = set(known)
    pending = [(op, False) for op in reversed(list(roots))]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            done[op] = None
        elif op not in done:
            sources = [producer(value) for value in inputs_of(op) if value not in given]
            pending += [(op, True), *((x, False) for x in reversed(sources) if x is not None)]
    return list(done)


def assertions_in(block: ir.Block) -> list[ir.Operation]:
    """The ops of `block` that are a `cf.assert`, or hold one."""
    ops = [view.operation for view in block]
    return [op for op in ops if any(x.name == "cf.assert" for x in operations_in(op))]


class Copier:
    """Copies scalar code to the insertion point, as it is asked for.

    It also copies what a body captures, so that no scalar is computed outside a kernel. `loops`
    stand for `linalg.index`, and `given` for the arguments of the original's block.
    """

    def __init__(self, loops: Mapping[int, Val], given: Mapping[ir.Value, ir.Value]) -> None:
        self._loops, self._values = loops, dict(given)

    def within(self, arguments: Sequence[ir.Value] = (), values: Sequence[Val] = ()) -> Copier:
        """For a nested block, whose values must not be used after it."""
        inner = dict(zip(arguments, (value.ir for value in values), strict=True))
        return Copier(self._loops, self._values | inner)

    def give(self, argument: ir.Value, value: Val) -> None:
        self._values[argument] = value.ir

    def __call__(self, value: ir.Value) -> Val:
        if value not in self._values:
            self.copy([ir.OpResult(value).owner.operation])
        return Val.of(self._values[value])

    def copy(self, roots: Iterable[ir.Operation]) -> None:
        for op in needed_for(roots, self._values):
            if op.name == "linalg.index":
                self._values[op.result] = self._loop(op)
                continue
            clone = op.clone().operation
            for user in list(operations_in(clone)):
                if user.name == "linalg.index":
                    user.result.replace_all_uses_with(self._loop(user))
                    user.erase()
                    continue
                for position, operand in enumerate(user.operands):
                    user.operands[position] = self._values.get(operand, operand)
            self._values.update(zip(op.results, clone.results, strict=True))

    def _loop(self, index: ir.Operation) -> ir.Value:
        number = ir.IntegerAttr(index.attributes["dim"]).value
        if number not in self._loops:
            raise unsupported(index, "names no loop of the op that holds it")
        return self._loops[number].ir
