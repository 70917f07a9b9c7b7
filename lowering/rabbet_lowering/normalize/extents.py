"""Names every `?`: an input's by a fresh symbol, and any other by the op that makes it.

Where two extents must be equal, a fresh symbol gives way to the other, so that the signature
checks them on each call. Any other condition becomes a `rabbet.require`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.module import input_names
from rabbet_dialect.types import extent_of, shape_of, tensor_type
from rabbet_lowering.graph.conditions import Condition, Facts
from rabbet_lowering.kernel.body import made_by, number_of, unsupported, yielded
from rabbet_lowering.kernel.layout import Shape
from rabbet_lowering.linalg.rewriter import index_of
from rabbet_lowering.normalize import sizes, structured
from rabbet_lowering.normalize.building import known_extent, operations_in
from rabbet_lowering.normalize.tensor_ops import dropped_axes, mixed
from rabbet_runtime.errors import ShapeError
from rabbet_runtime.extent import (
    Extent,
    product,
    substitute,
    symbol,
    symbol_name,
    symbols,
)


def name_extents(entry: ir.Operation, kernels: Sequence[ir.Operation]) -> None:
    for kernel in kernels:  # Their signatures are settled, and `guard_reads` checks their reads.
        arguments = kernel.regions[0].blocks[0].arguments
        _Inference(kernel, [shape_of(value.type) for value in arguments], set()).apply()

    shapes, fresh = _input_shapes(entry)
    while (inference := _Inference(entry, shapes, fresh)).unified:
        shapes = [tuple(map(inference.resolved, shape)) for shape in shapes]
    inference.apply()
    for op, condition in inference.conditions:
        condition.check_before(op.opview)
    for assertion in inference.assertions:
        assertion.erase()
    block = entry.regions[0].blocks[0]
    signature = ir.FunctionType.get(block.arguments.types, [x.type for x in yielded(block)])
    entry.attributes["function_type"] = ir.TypeAttr.get(signature)


def _declared(value: ir.Value) -> list[Extent | None]:
    type_ = ir.RankedTensorType(value.type)
    if type_.encoding is not None:
        return list(shape_of(type_))
    return [None if size < 0 else size for size in type_.shape]


def _input_shapes(entry: ir.Operation) -> tuple[list[Shape], set[str]]:
    declared = [_declared(value) for value in entry.regions[0].blocks[0].arguments]
    taken = {name for shape in declared for extent in shape for name in symbols(extent or 0)}
    fresh: set[str] = set()

    def new(stem: str) -> Extent:
        names = (stem + "_" * n for n in count())
        fresh.add(name := next(name for name in names if name not in taken | fresh))
        return symbol(name)

    shapes = [
        tuple(new(f"{name}_dim{axis}") if n is None else n for axis, n in enumerate(shape))
        for name, shape in zip(input_names(entry.opview), declared, strict=True)
    ]
    return shapes, fresh


class _Inference:
    """One walk over a function. It changes nothing until `apply`."""

    def __init__(self, function: ir.Operation, shapes: Sequence[Shape], fresh: set[str]) -> None:
        self.unified: dict[str, Extent] = {}
        self.conditions: list[tuple[ir.Operation, Condition]] = []
        self.assertions: list[ir.Operation] = []  # those that the conditions replace
        self._top = function.regions[0].blocks[0]
        self._shapes: dict[ir.Value, Shape] = dict(zip(self._top.arguments, shapes, strict=True))
        self._scalars: dict[ir.Value, Extent] = {}
        self._fresh = fresh
        self._inputs = {name for shape in shapes for n in shape for name in symbols(n)}
        self._is_entry = function.name == "func.func"
        self._walk(self._top, Facts(), set(self._inputs))

    def apply(self) -> None:
        for value, shape in self._shapes.items():
            if self._is_entry or value not in self._top.arguments:
                value.set_type(tensor_type(shape, ir.ShapedType(value.type).element_type))
        for value, extent in self._scalars.items():
            if isinstance(value.type, ir.IndexType) and known_extent(value) is None:
                with ir.InsertionPoint(value.owner):
                    value.replace_all_uses_with(index_of(extent).ir)

    def resolved(self, extent: Extent) -> Extent:
        while symbols(extent) & self.unified.keys():
            extent = substitute(extent, self.unified)
        return extent

    def _walk(self, block: ir.Block, facts: Facts, bound: set[str]) -> None:
        for view in block:
            self._op, self._facts, self._bound = view.operation, facts, bound
            op = view.operation
            if op.name in ("scf.if", "scf.while"):
                self._control_flow(op, facts, bound)
            elif op.name == "rabbet.require":
                condition = Condition.of(view)
                self._check_bound(condition.lhs, condition.rhs)
                facts.learn(condition)
            elif op.name == "rabbet.bind":
                bound.add(ir.StringAttr(op.attributes["symbol"]).value)
            elif op.name == "cf.assert":
                self._assert(op)
            else:
                for inner in operations_in(op) if op.name != "rabbet.tiled" else ():
                    self._scalar(inner)
                if any(isinstance(type_, ir.ShapedType) for type_ in op.results.types):
                    self._settle(op.results, self._result_shapes(op))

    def _control_flow(self, op: ir.Operation, facts: Facts, bound: set[str]) -> None:
        first, second = (region.blocks[0] for region in op.regions)

        def walk(block: ir.Block, arguments: list[Shape]) -> list[Shape]:
            self._settle(block.arguments, arguments)
            self._walk(block, Facts(facts), set(bound))
            self._op, self._facts, self._bound = op, facts, bound
            return self._shapes_of(yielded(block))

        if op.name == "scf.if":
            results = expected = walk(first, [])
            given = walk(second, [])
        else:
            expected = self._shapes_of(op.operands)
            results = walk(first, expected)
            given = walk(second, results)
        if given != expected and not self.unified:
            raise unsupported(op, f"must keep its shapes, but has {expected} and {given}")
        self._settle(op.results, results)

    def _shapes_of(self, values: Sequence[ir.Value]) -> list[Shape]:
        return [self._shapes[value] for value in values if value in self._shapes]

    def _scalar(self, op: ir.Operation) -> None:
        if len(op.results) != 1 or not isinstance(op.result.type, ir.IndexType | ir.IntegerType):
            return
        extent: Extent | None = None
        if op.name == "rabbet.dim":
            self._check_bound(extent := extent_of(op.attributes["value"]))
        elif op.name == "arith.constant":
            number = int(number_of(op.result) or 0)
            extent = number & 1 if str(op.result.type) == "i1" else number
        elif op.name == "tensor.rank":
            extent = len(self._shapes[op.operands[0]])
        elif op.name == "tensor.dim":
            shape, axis = self._shapes[op.operands[0]], self._scalars.get(op.operands[1])
            if not isinstance(axis, int) or not 0 <= axis < len(shape):
                raise unsupported(op, "needs a constant axis of its tensor")
            extent = shape[axis]
        elif op.name.startswith(("arith.", "affine.")):
            extent = sizes.computed(op, self._scalars.get)
        if extent is not None:
            self._scalars[op.result] = extent

    def _assert(self, op: ir.Operation) -> None:
        """One on values, not sizes, is left for a kernel to compute."""
        if op.operands[0] not in self._scalars or not self._is_entry:
            return
        message = ir.StringAttr(op.attributes["msg"]).value
        for flag in sizes.conjuncts(op.operands[0]):
            match sizes.comparison(flag, self._scalars.get):
                case a, sizes.EQUAL, b:
                    self._equate(a, b, message)
                case a, sizes.AT_MOST, b:
                    self._require(Condition(a, b, message))
                case _:
                    self._require(Condition(1, self._scalars[flag], message))
        self.assertions.append(op)

    def _settle(self, values: Sequence[ir.Value], shapes: Sequence[Shape]) -> None:
        """What a type says of an extent wins, and must agree with what the op makes."""
        for value, shape in zip(values, shapes, strict=True):
            pairs = list(zip(_declared(value), shape, strict=True))
            self._shapes[value] = tuple(made if said is None else said for said, made in pairs)
            self._check_bound(*self._shapes[value])
            for said, made in pairs:
                if said is None:
                    self._require(Condition(0, made, "a size cannot be negative"))
                else:
                    self._equate(said, made)

    def _check_bound(self, *extents: Extent) -> None:
        unbound = {name for extent in extents for name in symbols(extent)} - self._bound
        if unbound and self._is_entry:
            raise self._misfit(f"uses the symbol {min(unbound)!r} where it is not bound")

    def _equate(self, a: Extent, b: Extent, message: str = "") -> None:
        a, b = self.resolved(a), self.resolved(b)
        if a == b:
            return
        for old, new in ((b, a), (a, b)) if self._op.block == self._top else ():
            name = symbol_name(old)
            is_plain = new >= 0 if isinstance(new, int) else symbol_name(new) in self._inputs
            if name is not None and name in self._fresh and is_plain:
                self.unified[name] = new
                return
        self._require(Condition(a, b, message or f"the sizes of {self._op.name} must agree", "eq"))

    def _require(self, condition: Condition) -> None:
        if self._facts.learn(condition):
            is_certain = self._op.block == self._top or self._op.name != "cf.assert"
            if isinstance(condition.rhs - condition.lhs, int) and is_certain:
                sides = f"{condition.lhs} against {condition.rhs}"
                raise self._misfit(f"can never run: {condition.message} ({sides})")
            self.conditions.append((self._op, condition))

    def _misfit(self, fault: str) -> ShapeError:
        return ShapeError(f"'{self._op.name}' op {fault}", origin_of(self._op.location))

    def _size(self, size: int | ir.Value) -> Extent:
        if isinstance(size, int):
            return size
        if size not in self._scalars:
            raise unsupported(self._op, "has a size that is not arithmetic on other sizes")
        return self._scalars[size]

    def _sizes(self, static: str | Sequence[int], dynamic: Sequence[ir.Value]) -> Shape:
        numbers = self._op.attributes[static] if isinstance(static, str) else static
        return tuple(map(self._size, mixed(numbers, dynamic)))

    def _result_shapes(self, op: ir.Operation) -> list[Shape]:
        if op.name in _RULES:
            return [_RULES[op.name](self, op.opview)]
        if op.name in structured.NAMES:
            extents: dict[int, Extent] = {}
            for operand, affine in reversed(structured.operands_of(op)):
                for index, extent in zip(
                    affine.results, self._shapes.get(operand, ()), strict=True
                ):
                    if isinstance(index, ir.AffineDimExpr):
                        self._equate(extents.setdefault(index.position, extent), extent)
            return self._shapes_of(list(op.operands)[-len(op.results) :])
        shapes = self._shapes_of(op.operands)
        if op.name.startswith(("arith.", "math.")) and shapes:
            return [self._alike(shapes)] * len(op.results)
        return [shape_of(type_) for type_ in op.results.types]

    def _alike(self, shapes: Sequence[Shape], but: int | None = None) -> Shape:
        for shape in shapes[1:]:
            for axis, pair in enumerate(zip(shapes[0], shape, strict=True)):
                if axis != but:
                    self._equate(*pair)
        return shapes[0]

    def _of_operand(self, op: ir.OpView) -> Shape:
        return self._alike(self._shapes_of(op.operands))

    def _from_sizes(self, op: ir.OpView) -> Shape:
        dynamic = [value for value in op.operands if isinstance(value.type, ir.IndexType)]
        return self._sizes(ir.ShapedType(op.result.type).shape, dynamic)

    def _concat(self, op: ir.OpView) -> Shape:
        axis, pieces = ir.IntegerAttr(op.attributes["dim"]).value, self._shapes_of(op.operands)
        shape = self._alike(pieces, but=axis)
        return (*shape[:axis], sum(piece[axis] for piece in pieces), *shape[axis + 1 :])

    def _pad(self, op: ir.OpView) -> Shape:
        low, high = self._sizes("static_low", op.low), self._sizes("static_high", op.high)
        return tuple(map(sum, zip(low, self._shapes[op.source], high, strict=True)))

    def _slice(self, op: ir.OpView, piece: ir.Value | None = None) -> Shape:
        dropped = dropped_axes(op, op.result if piece is None else piece)
        shape = self._sizes("static_sizes", op.sizes)
        return tuple(extent for axis, extent in enumerate(shape) if axis not in dropped)

    def _insert_slice(self, op: ir.OpView) -> Shape:
        self._alike([self._slice(op, op.source), self._shapes[op.source]])
        return self._shapes[op.dest]

    def _collapse(self, op: ir.OpView) -> Shape:
        return _collapsed(op, self._shapes[op.src])

    def _expand(self, op: ir.OpView) -> Shape:
        shape = self._sizes("static_output_shape", op.output_shape)
        self._alike([self._shapes[op.src], _collapsed(op, shape)])
        return shape

    def _reshape(self, op: ir.OpView) -> Shape:
        if (listed := made_by(op.shape, "tensor.from_elements")) is not None:
            shape = tuple(map(self._size, listed.operands))
        elif (fixed := made_by(op.shape, "arith.constant")) is not None and isinstance(
            numbers := fixed.attributes["value"], ir.DenseIntElementsAttr
        ):
            shape = tuple(numbers[i] for i in range(len(numbers)))
        else:
            raise unsupported(op, "has a shape that is neither constant nor a list of sizes")
        self._equate(product(self._shapes[op.source]), product(shape))
        return shape


def _collapsed(op: ir.OpView, shape: Shape) -> Shape:
    groups = op.attributes["reassociation"]
    return tuple(product(shape[axis.value] for axis in group) for group in groups)


_RULES: dict[str, Callable[[_Inference, ir.OpView], Shape]] = {
    **dict.fromkeys(("tensor.empty", "tensor.splat", "tensor.generate"), _Inference._from_sizes),
    **dict.fromkeys(("tensor.cast", "tensor.insert", "linalg.softmax"), _Inference._of_operand),
    "tensor.concat": _Inference._concat,
    "tensor.pad": _Inference._pad,
    "tensor.extract_slice": _Inference._slice,
    "tensor.insert_slice": _Inference._insert_slice,
    "tensor.collapse_shape": _Inference._collapse,
    "tensor.expand_shape": _Inference._expand,
    "tensor.reshape": _Inference._reshape,
}
