"""Arithmetic on IR values through Python's operators.

A `Val` is a scalar or a one-dimensional vector. Python numbers take the other operand's type, and
a scalar that meets a vector is broadcast. Integer operators are signed; for anything else, name
the op: `apply("arith.maxui", a, b)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from mlir import ir

_FLOAT_TYPES: dict[str, Callable[[], ir.Type]] = {
    "f8E4M3FN": ir.Float8E4M3FNType.get,
    "f8E4M3FNUZ": ir.Float8E4M3FNUZType.get,
    "f8E5M2": ir.Float8E5M2Type.get,
    "f8E5M2FNUZ": ir.Float8E5M2FNUZType.get,
    "f16": ir.F16Type.get,
    "bf16": ir.BF16Type.get,
    "f32": ir.F32Type.get,
    "f64": ir.F64Type.get,
}
_INTEGER_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = {"eq": 1, "gt": 2, "ge": 3, "lt": 4, "le": 5, "ne": 13, "uno": 14}


def is_float(element: str) -> bool:
    return element in _FLOAT_TYPES


def bits(element: str) -> int:
    """The width of an element, which is named as MLIR prints it: "f32", "i1", "ui8", "index"."""
    return 64 if element == "index" else int(element.lstrip("bfiu").partition("E")[0])


def ir_type(element: str, lanes: int = 1) -> ir.Type:
    scalar: ir.Type
    if is_float(element):
        scalar = _FLOAT_TYPES[element]()
    elif element == "index":
        scalar = ir.IndexType.get()
    elif element.startswith("u"):
        scalar = ir.IntegerType.get_unsigned(bits(element))
    else:
        scalar = ir.IntegerType.get_signless(bits(element))
    return scalar if lanes == 1 else ir.VectorType.get([lanes], scalar)


class Val:
    """An IR value with `lanes` elements of type `element`."""

    __slots__ = ("element", "ir", "lanes")

    def __init__(self, value: ir.Value, element: str, lanes: int = 1) -> None:
        self.ir = value
        self.element = element
        self.lanes = lanes

    @staticmethod
    def of(value: ir.Value) -> Val:
        """Wrap a value whose type is not known beforehand."""
        type_ = value.type
        if isinstance(type_, ir.VectorType):
            return Val(value, str(type_.element_type), type_.shape[0])
        return Val(value, str(type_))

    def __bool__(self) -> bool:
        raise TypeError("an IR value is not known until run time: use select or branch")

    def _pick(self, float_op: str, integer_op: str) -> str:
        return f"arith.{float_op if is_float(self.element) else integer_op}"

    def __add__(self, other: Operand) -> Val:
        return apply(self._pick("addf", "addi"), self, other)

    def __sub__(self, other: Operand) -> Val:
        return apply(self._pick("subf", "subi"), self, other)

    def __rsub__(self, other: Operand) -> Val:
        return apply(self._pick("subf", "subi"), other, self)

    def __mul__(self, other: Operand) -> Val:
        return apply(self._pick("mulf", "muli"), self, other)

    def __truediv__(self, other: Operand) -> Val:
        return apply("arith.divf", self, other)

    def __rtruediv__(self, other: Operand) -> Val:
        return apply("arith.divf", other, self)

    def __neg__(self) -> Val:
        return apply("arith.negf", self) if is_float(self.element) else 0 - self

    def __abs__(self) -> Val:
        return apply("math.absf" if is_float(self.element) else "math.absi", self)

    def __and__(self, other: Operand) -> Val:
        return apply("arith.andi", self, other)

    def __or__(self, other: Operand) -> Val:
        return apply("arith.ori", self, other)

    def __xor__(self, other: Operand) -> Val:
        return apply("arith.xori", self, other)

    def __invert__(self) -> Val:
        return self ^ -1

    def __lshift__(self, other: Operand) -> Val:
        return apply("arith.shli", self, other)

    def __rshift__(self, other: Operand) -> Val:
        return apply("arith.shrsi", self, other)

    def __lt__(self, other: Operand) -> Val:
        return compare("lt", self, other)

    def __le__(self, other: Operand) -> Val:
        return compare("le", self, other)

    def __gt__(self, other: Operand) -> Val:
        return compare("gt", self, other)

    def __ge__(self, other: Operand) -> Val:
        return compare("ge", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def eq(self, other: Operand) -> Val:
        return compare("eq", self, other)

    def ne(self, other: Operand) -> Val:
        return compare("ne", self, other)

    def convert(self, op: str, element: str) -> Val:
        """Apply one of arith's casts, such as "extf" or "bitcast", unless the type is right."""
        return self if element == self.element else apply(f"arith.{op}", self, element=element)

    def broadcast(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        return create("vector.broadcast", [self.ir], self.element, lanes)

    def lane(self, position: int) -> Val:
        if self.lanes == 1:
            return self
        where = ir.DenseI64ArrayAttr.get([position])
        return create("vector.extract", [self.ir], self.element, static_position=where)


Operand: TypeAlias = Val | int | float


def create(
    name: str, operands: Sequence[ir.Value], element: str, lanes: int = 1, **attrs: ir.Attribute
) -> Val:
    """Build any op that has one result."""
    op = ir.Operation.create(name, [ir_type(element, lanes)], operands, attrs)
    return Val(op.result, element, lanes)


_POOL: ContextVar[tuple[ir.Block, dict[tuple[str, str, int], Val]] | None]
_POOL = ContextVar("constants", default=None)


@contextmanager
def function_body(block: ir.Block) -> Iterator[None]:
    """Build at the end of `block`, but each constant only once, at its start."""
    token = _POOL.set((block, {}))
    try:
        with ir.InsertionPoint(block):
            yield
    finally:
        _POOL.reset(token)


def constant(value: float, element: str, lanes: int = 1) -> Val:
    """A constant. Integers wrap to the element's width, so either signedness may be given."""
    if (pool := _POOL.get()) is None:
        return _new_constant(value, element, lanes)
    (block, made), key = pool, (repr(value), element, lanes)  # As numbers, -0.0 equals 0.0.
    if key not in made:
        with ir.InsertionPoint.at_block_begin(block):
            made[key] = _new_constant(value, element, lanes)
    return made[key]


def _new_constant(value: float, element: str, lanes: int) -> Val:
    attribute: ir.Attribute
    if is_float(element):
        attribute = ir.FloatAttr.get(ir_type(element), float(value))
    else:
        half = 1 << (bits(element) - 1)
        attribute = ir.IntegerAttr.get(ir_type(element), (int(value) + half) % (2 * half) - half)
    if lanes > 1:
        attribute = ir.DenseElementsAttr.get_splat(ir_type(element, lanes), attribute)
    return create("arith.constant", [], element, lanes, value=attribute)


def unify(*operands: Operand, lanes: int = 1) -> list[Val]:
    """Give the operands one number of lanes, and Python numbers the first value's element type."""
    values = [operand for operand in operands if isinstance(operand, Val)]
    lanes = max(lanes, *(value.lanes for value in values))
    return [
        x.broadcast(lanes) if isinstance(x, Val) else constant(x, values[0].element, lanes)
        for x in operands
    ]


def apply(name: str, *operands: Operand, element: str | None = None, **attrs: ir.Attribute) -> Val:
    """An elementwise op. Its result has the operands' element type, unless `element` is given."""
    values = unify(*operands)
    first = values[0]
    return create(name, [v.ir for v in values], element or first.element, first.lanes, **attrs)


def compare(predicate: str, lhs: Operand, rhs: Operand) -> Val:
    """eq, ne, lt, le, gt, ge as in Python; ult, ule, ugt, uge; or uno, that either is NaN."""
    a, b = unify(lhs, rhs)
    if is_float(a.element):
        name, code = "arith.cmpf", _FLOAT_PREDICATES[predicate]
    else:
        name, code = "arith.cmpi", _INTEGER_PREDICATES.index(predicate)
    return apply(name, a, b, element="i1", predicate=ir.IntegerAttr.get(ir_type("i64"), code))


def select(condition: Val, on_true: Operand, on_false: Operand) -> Val:
    """`on_true if condition else on_false`, lane by lane. At least one of the two is a `Val`."""
    a, b = unify(on_true, on_false, lanes=condition.lanes)
    return create("arith.select", [condition.ir, a.ir, b.ir], a.element, a.lanes)


def both(a: Val | bool, b: Val | bool) -> Val | bool:
    """`a and b`, of conditions that may be known already."""
    if isinstance(a, bool):
        return a and b
    return both(b, a) if isinstance(b, bool) else a & b


def fma(a: Operand, b: Operand, c: Operand) -> Val:
    """`a * b + c`, for floats with one rounding."""
    x, y, z = unify(a, b, c)
    if not is_float(x.element):
        return x * y + z
    return apply("math.fma" if x.lanes == 1 else "vector.fma", x, y, z)


def minimum(a: Operand, b: Operand) -> Val:
    """The smaller operand. NaN propagates."""
    x, y = unify(a, b)
    return apply("arith.minimumf" if is_float(x.element) else "arith.minsi", x, y)


def maximum(a: Operand, b: Operand) -> Val:
    """The larger operand. NaN propagates."""
    x, y = unify(a, b)
    return apply("arith.maximumf" if is_float(x.element) else "arith.maxsi", x, y)


def from_lanes(lanes: Sequence[Val]) -> Val:
    """The vector of these scalars."""
    if len(lanes) == 1:
        return lanes[0]
    return create("vector.from_elements", [x.ir for x in lanes], lanes[0].element, len(lanes))


def shuffle(a: Val, b: Val, positions: Sequence[int]) -> Val:
    """The lanes at `positions` in the concatenation of two vectors."""
    if len(positions) == 1:
        return a.lane(positions[0]) if positions[0] < a.lanes else b.lane(positions[0] - a.lanes)
    mask = ir.DenseI64ArrayAttr.get(list(positions))
    return create("vector.shuffle", [a.ir, b.ir], a.element, len(positions), mask=mask)


def any_lane(mask: Val) -> Val:
    """Whether some lane of a vector of bools is true."""
    if mask.lanes == 1:
        return mask
    return create("vector.reduction", [mask.ir], "i1", kind=ir.Attribute.parse("#vector.kind<or>"))


def fold_lanes(combine: Callable[[Val, Val], Val], vector: Val, until: int = 1) -> Val:
    """Combine the halves of a vector, whose length is a power of two, `until` so few are left."""
    while vector.lanes > until:
        half = vector.lanes // 2
        low, high = (shuffle(vector, vector, range(at, at + half)) for at in (0, half))
        vector = combine(low, high)
    return vector
