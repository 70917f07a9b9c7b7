"""The linalg phase as a graph of Python objects, which fusion and the schedules both walk.

Each role is given on a full match of an op's body, maps and operands. An op that has none is
refused: `rabbet-normalize-linalg` rewrites any linalg as ops that do.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias

from mlir import ir

from rabbet_dialect.types import shape_of
from rabbet_lowering.emit.scalar import bits
from rabbet_lowering.kernel.body import (
    CAST,
    COMPUTATIONS,
    Combination,
    combination,
    constant_of,
    factors,
    is_identity,
    is_used,
    made_by,
    producer,
    uncast,
    unsupported,
    yielded,
)
from rabbet_lowering.kernel.layout import Index, Shape
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, is_nonnegative, product
from rabbet_runtime.forking import cached_property

_Terms: TypeAlias = tuple[tuple[int, int], ...]


class Role(Enum):
    """How the elements of a tensor come about."""

    STORED = auto()  # they are in memory: an argument, a weight, the result of control flow
    SPLAT = auto()  # they are all the same
    VIEW = auto()  # they are another tensor's, or its own indices: reshape, slice, iota
    MAP = auto()  # each is computed on its own: add, pad, gather
    ROW = auto()  # a reduction along whole axes
    WINDOW = auto()  # a reduction over sliding windows
    CONTRACTION = auto()  # a matmul or a convolution
    ATTENTION = auto()
    ALONG_AXIS = auto()  # each depends on earlier ones along an axis, as in a scan or a sort
    TILED = auto()  # a user's loops write them


OWN_LOOPS = frozenset({Role.ATTENTION, Role.ALONG_AXIS, Role.TILED})  # which linalg cannot say
ANCHORS = OWN_LOOPS | {Role.ROW, Role.WINDOW, Role.CONTRACTION}

_DIALECT_ROLES = {
    "rabbet.attention": Role.ATTENTION,
    "rabbet.scan": Role.ALONG_AXIS,
    "rabbet.compact": Role.ALONG_AXIS,
    "rabbet.sort": Role.ALONG_AXIS,
    "rabbet.scatter": Role.ALONG_AXIS,
    "rabbet.suppress": Role.ALONG_AXIS,
    "rabbet.tiled": Role.TILED,
}
_PLUMBING = frozenset({"arith.constant", "linalg.index", "linalg.yield", "rabbet.dim", CAST})
_INDEX_ARITHMETIC = frozenset(
    f"arith.{name}"
    for name in ("addi", "subi", "muli", "divui", "remui", "floordivsi", "index_cast")
)
_SCALAR_ACCESS = ("tensor.extract", "tensor.from_elements")  # a predicate, and a list of sizes
_MOST_STEPS_BACK = 4
_COSTLY = ("math.", "arith.div", "arith.rem", "scf.for")
_CONVERTING = re.compile(r"arith\.(ext|trunc|fpto|[su]itofp|cmp|select|andi)")


@dataclass(frozen=True)
class IndexMap:
    """An indexing map: for each dimension of an operand, its (loop, stride) terms."""

    dimensions: tuple[_Terms, ...]

    @staticmethod
    def of(affine: ir.AffineMap) -> IndexMap | None:
        """None unless each index is a sum of loops with positive weights."""
        found = [_terms(result) for result in affine.results]
        return None if None in found else IndexMap(tuple(terms or () for terms in found))

    def __call__(self, loops: Index) -> Index:
        return tuple(sum(loops[i] * stride for i, stride in terms) for terms in self.dimensions)

    @cached_property
    def plain_loops(self) -> tuple[int | None, ...]:
        """For each dimension, the loop that is its index as it stands, if there is one."""
        return tuple(t[0][0] if len(t) == 1 and t[0][1] == 1 else None for t in self.dimensions)

    @cached_property
    def is_identity(self) -> bool:
        """Whether its indices are the first loops, in order."""
        return self.plain_loops == tuple(range(len(self.dimensions)))

    @cached_property
    def used_loops(self) -> frozenset[int]:
        return frozenset(loop for terms in self.dimensions for loop, _ in terms)


@dataclass(eq=False)
class Tensor:
    """One tensor value. `element` is signless, as it is in registers."""

    value: ir.Value
    role: Role
    shape: Shape
    element: str
    op: ir.Operation | None = None
    label: str = ""  # only names kernels: nothing may be decided from it
    operands: list[Tensor] = field(default_factory=list)

    updated: Tensor | None = None  # of a user's kernel: the operand that it is the new value of

    # Only a linalg.generic has these.
    maps: tuple[IndexMap, ...] = ()  # one for each operand
    loops: Shape = ()  # the result's dimensions, then those that are reduced
    initial: Tensor | None = None  # what a reduction starts from
    combination: Combination | None = None  # how it adds each term
    extracted: list[Tensor] = field(default_factory=list)  # read by the body, once per mention
    captured: list[ir.Value] = field(default_factory=list)  # every outer value that the body uses
    computations: set[str] = field(default_factory=set)  # the ops that do more than move elements

    @cached_property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def sources(self) -> list[Tensor]:
        """Every tensor that this one's elements are made from."""
        return self.operands + self.extracted

    @property
    def is_reshape(self) -> bool:
        return self.role is Role.VIEW and bool(self.operands) and not self.maps

    @property
    def is_broadcast(self) -> bool:
        return self.role is Role.VIEW and bool(self.maps) and self.size != self.operands[0].size

    @property
    def moves_axes(self) -> bool:
        """Whether it is a transposition that changes the order of the elements."""
        return self._axis_order != sorted(self._axis_order)

    @property
    def moves_last_axis(self) -> bool:
        """Whether it is one in which no two neighbours stay side by side."""
        return bool(order := self._axis_order) and order[-1] != max(order)

    @property
    def _axis_order(self) -> list[int]:
        if self.role is not Role.VIEW or not self.maps or self.is_broadcast:
            return []
        loops = self.maps[0].plain_loops
        return [loop for loop in loops if loop is not None and self.shape[loop] != 1]

    @property
    def is_transposed(self) -> bool:
        """Whether its elements come from one such transposition, a few steps back."""
        tensor = self
        for _ in range(_MOST_STEPS_BACK):
            streams = [x for x in tensor.sources if x.shape and not x.is_repetitive]
            if tensor.moves_last_axis or tensor.role in ANCHORS or len(streams) != 1:
                break
            (tensor,) = streams
        return tensor.moves_last_axis

    @property
    def is_repetitive(self) -> bool:
        """Whether it has far fewer values than elements, and so costs little to read."""
        if self.role is Role.VIEW and self.extracted and self.size != 0:
            return is_nonnegative(self.size - 2 * self.extracted[0].size)
        return self.role is Role.SPLAT or self.is_broadcast

    @property
    def is_elementwise(self) -> bool:
        identity = tuple(range(len(self.shape)))
        return self.role is Role.MAP and all(m.plain_loops == identity for m in self.maps)

    @property
    def is_cheap(self) -> bool:
        """Whether it is worth recomputing, rather than storing."""
        return not any(name.startswith(_COSTLY) for name in self.computations - {"math.absf"})

    @property
    def is_conversion(self) -> bool:
        """Whether it only changes the type of one tensor's elements, perhaps saturating them."""
        is_unary = self.is_elementwise and len(self.operands) == len(self.sources) == 1
        return is_unary and all(map(_CONVERTING.match, self.computations))

    @property
    def is_dequantization(self) -> bool:
        """Whether it cheaply expands one tensor of small integers or 8-bit floats."""
        streams = [operand for operand in self.operands if not operand.is_repetitive]
        is_unary = self.is_elementwise and len(streams) == 1 and not self.extracted
        is_narrow = is_unary and 1 < bits(streams[0].element) <= 8 < bits(self.element)
        return is_narrow and self.is_cheap

    def is_unsigned_factor(self, position: int) -> bool:
        """Whether a contraction widens this operand by filling with zeros."""
        assert self.combination is not None
        product, argument = producer(self.combination.term), self.body.arguments[position]
        assert product is not None
        widenings = (made_by(factor, "arith.extui") for factor in product.operands)
        return any(op is not None and uncast(op.operands[0]) == argument for op in widenings)

    @property
    def is_convolution(self) -> bool:
        """Whether it is a contraction that slides a window over its left operand."""
        return self.role is Role.CONTRACTION and any(len(t) > 1 for t in self.maps[0].dimensions)

    @property
    def weight_loops(self) -> set[int]:
        """The parallel loops that a contraction's right operand depends on."""
        return {loop for loop in self.maps[1].used_loops if loop < len(self.shape)}

    @property
    def is_padding(self) -> bool:
        """Whether it reads `extracted[-1]` under a condition, and otherwise only scalars."""
        ranks = [len(source.shape) for source in self.extracted]
        is_guarded = "scf.if" in self.computations and not self.operands
        return is_guarded and bool(ranks) and ranks[-1] == sum(ranks) > 0

    @property
    def is_look_up(self) -> bool:
        """Whether it reads a table at positions that its operands may decide."""
        return self.role is Role.MAP and bool(self.operands and self.extracted)

    @property
    def op_name(self) -> str:
        return "" if self.op is None else self.op.name

    @property
    def body(self) -> ir.Block:
        assert self.op is not None
        return self.op.regions[0].blocks[0]


class TensorGraph:
    """The tensors of one block. One from outside is stored, a splat, or a constant's view."""

    def __init__(self, block: ir.Block) -> None:
        self._tensors: dict[ir.Value, Tensor] = {}
        self._maps: dict[ir.Attribute, tuple[IndexMap, ...]] = {}
        self.operations = [op.operation for op in block.operations]
        self.results = [self._add(op) for op in self.operations]
        """What each op computes: nothing, for one that is not part of a tensor computation."""

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self._tensors:
            owner = value.owner.operation if isinstance(value, ir.OpResult) else None
            if owner is not None and _is_splat(owner):
                self._new(value, Role.SPLAT, owner)
            elif owner is not None and _shows_constant(owner):
                self._add(owner)
            else:
                self._new(value, Role.STORED)
        return self._tensors[value]

    def include(self, op: ir.Operation) -> Tensor | None:
        """What an op in the body of one of the block's computes, if it is a tensor computation."""
        if not op.name.startswith(("linalg.", "tensor.")):
            return None
        return self._tensors.get(op.result) or next(iter(self._add(op)), None)

    @property
    def elements(self) -> set[str]:
        return {tensor.element for tensor in self._tensors.values()}

    def _new(self, value: ir.Value, role: Role, op: ir.Operation | None = None) -> Tensor:
        type_ = ir.RankedTensorType(value.type)
        element = str(type_.element_type).removeprefix("u")
        tensor = self._tensors[value] = Tensor(value, role, shape_of(type_), element, op)
        return tensor

    def _add(self, op: ir.Operation) -> list[Tensor]:
        name = op.name
        if name == "linalg.generic":
            return [self._add_generic(op)]
        if name == "tensor.reshape":
            role, operands = Role.VIEW, [op.operands[0]]
        elif name in _DIALECT_ROLES:
            role, operands = _DIALECT_ROLES[name], list(op.operands)
        elif name in ("linalg.fill", "tensor.empty") and _is_splat(op):
            role, operands = Role.SPLAT, []
        elif name.startswith(("linalg.", "tensor.")) and name not in _SCALAR_ACCESS:
            raise _not_normal(op, "is not read by fusion")
        else:
            return []
        results = [self._new(result, role, op) for result in op.results]
        for tensor in results:
            tensor.operands = [self[operand] for operand in operands]
            tensor.label = name.partition(".")[2]
        if role is Role.TILED:
            updates = list(op.opview.updates or ())
            for tensor, position in zip(reversed(results), reversed(updates), strict=False):
                tensor.updated = tensor.operands[position]
            for tensor in results:
                tensor.label = op.opview.label.value
        return results

    def _add_generic(self, op: ir.Operation) -> Tensor:
        *operands, initial = op.operands
        maps = self._index_maps(op)
        if len(op.results) != 1 or not all(isinstance(x.type, ir.ShapedType) for x in operands):
            raise _not_normal(op, "has several results, or a scalar operand")
        tensor = self._new(op.result, Role.MAP, op)
        tensor.operands = [self[operand] for operand in operands]
        tensor.maps = maps[:-1]
        if "rabbet.op" in op.attributes:
            tensor.label = str(getattr(op.attributes["rabbet.op"], "value", ""))
        self._scan_body(tensor)

        loops = dict(enumerate(tensor.shape))
        for operand, index_map in zip(tensor.operands, tensor.maps, strict=True):
            for loop, extent in zip(index_map.plain_loops, operand.shape, strict=True):
                if loop is not None and loops.setdefault(loop, extent) != extent:
                    raise _not_normal(op, f"gives a loop the extents {loops[loop]} and {extent}")
        tensor.loops = tuple(loops[i] for i in range(len(loops)))

        body = tensor.body
        total = body.arguments[len(operands)]
        if len(loops) > len(tensor.shape) or is_used(total):
            tensor.combination = combined = combination(total, yielded(body)[0])
            if len(loops) == len(tensor.shape) or not combined:
                raise _not_normal(op, "is neither elementwise nor an associative reduction")
            if not is_identity(initial, combined.op):
                raise _not_normal(op, f"does not start from the identity of {combined.op.name}")
            tensor.initial = self[initial]
            tensor.role = _reduction_role(tensor, combined)
        elif not tensor.computations and _only_shows(tensor):
            tensor.role = Role.VIEW
        return tensor

    def _scan_body(self, tensor: Tensor) -> None:
        """Note what the body reads and computes."""
        defined: set[ir.Value] = set(tensor.body.arguments)
        for op in nested_operations(tensor.body, defined):
            name = op.name
            tensor.captured += [operand for operand in op.operands if operand not in defined]
            if name == "tensor.extract":
                tensor.extracted.append(self[op.operands[0]])
            elif name not in _PLUMBING and not _is_index_arithmetic(op, name):
                if name not in COMPUTATIONS:
                    raise _not_normal(op, "cannot be computed in a kernel")
                tensor.computations.add(name)
        for value in tensor.captured:
            if not isinstance(value.type, ir.ShapedType) and not is_known_scalar(value):
                raise _not_normal(tensor.value.owner.operation, "uses a scalar from outside")

    def _index_maps(self, op: ir.Operation) -> tuple[IndexMap, ...]:
        attribute = op.attributes["indexing_maps"]
        if attribute not in self._maps:
            found = [IndexMap.of(ir.AffineMapAttr(item).value) for item in ir.ArrayAttr(attribute)]
            maps = tuple(index_map for index_map in found if index_map is not None)
            if len(maps) < len(found) or not maps[-1].is_identity:
                raise _not_normal(op, "has a map that is no weighted sum, or a permuted result")
            self._maps[attribute] = maps
        return self._maps[attribute]


def nested_operations(block: ir.Block, defined: set[ir.Value]) -> Iterator[ir.Operation]:
    """Every op in `block` and below it, in order. The values met so far are added to `defined`."""
    for view in block.operations:
        op = view.operation
        yield op
        for region in op.regions:
            for inner in region.blocks:
                defined.update(inner.arguments)
                yield from nested_operations(inner, defined)
        defined.update(op.results)


def can_overwrite(tensors: Iterable[Tensor], stored: Tensor) -> bool:
    """Whether each element of `tensors`, producers first, depends on only its own of `stored`.

    So it does for a scatter that updates it.
    """
    dependent = {stored}
    for tensor in tensors:
        if not dependent.isdisjoint(tensor.sources):
            is_updated = tensor.op_name == "rabbet.scatter" and tensor.operands[0] is stored
            others = tensor.operands[1:] if is_updated else tensor.extracted
            if not (is_updated or tensor.is_elementwise) or not dependent.isdisjoint(others):
                return False
            dependent.add(tensor)
    return True


def is_known_scalar(value: ir.Value) -> bool:
    """Whether a kernel can make `value` for itself."""
    return made_by(uncast(value), "arith.constant", "rabbet.dim") is not None


def is_contraction(
    combined: Combination, arguments: Sequence[ir.Value], maps: Sequence[IndexMap], rank: int
) -> bool:
    """Whether a reduction sums the products of its two operands, as a batch of matrices."""
    pair = [uncast(factor) for factor in factors(combined)]
    if len(maps) != 2 or set(pair) != set(arguments[:2]) or str(combined.term.type) == "i1":
        return False
    return fits_matrices(maps[0], maps[1], rank)


def fits_matrices(left: IndexMap, right: IndexMap, rank: int) -> bool:
    """Whether `right` is read as [batch, depth, one loop of columns], in some order."""
    columns = right.used_loops - left.used_loops
    is_plain = len(right.used_loops) == len(right.dimensions) and None not in right.plain_loops
    rows = left.used_loops - right.used_loops
    return is_plain and len(columns) == 1 and max(columns | rows) < rank


def _not_normal(op: ir.Operation, fault: str) -> UnsupportedError:
    return unsupported(op, f"{fault}: run rabbet-normalize-linalg first")


def _is_splat(op: ir.Operation) -> bool:
    if op.name == "linalg.fill" and constant_of(op.result) is None:
        raise _not_normal(op, "has a value that is not constant")
    return op.name == "tensor.empty" or (
        len(op.results) == 1 and constant_of(op.result) is not None
    )


def _shows_constant(op: ir.Operation) -> bool:
    """Whether it is one of a few views of a constant, which a loop's kernel can pack."""
    for _ in range(_MOST_STEPS_BACK):
        source = _shown_by(op)
        if source is None or (earlier := producer(source)) is None:
            return False
        if (op := earlier).name == "arith.constant":
            return True
    return False


def _shown_by(op: ir.Operation) -> ir.Value | None:
    """The tensor whose elements it only moves."""
    if op.name != "linalg.generic":
        return op.operands[0] if op.name == "tensor.reshape" else None
    body = op.regions[0].blocks[0]
    if len(op.operands) == 1 and (read := made_by(yielded(body)[0], "tensor.extract")):
        return read.operands[0]
    is_moved = len(op.operands) == 2 and yielded(body)[0] == body.arguments[0]
    return op.operands[0] if is_moved else None


def _is_index_arithmetic(op: ir.Operation, name: str) -> bool:
    """Whether it makes an index from indices, or makes an integer of one."""
    is_candidate = name in _INDEX_ARITHMETIC
    return is_candidate and isinstance(op.operands[0].type, ir.IndexType)


def _only_shows(tensor: Tensor) -> bool:
    """Whether a body that computes nothing yields its one source, or has none."""
    if len(tensor.sources) != 1:
        return not tensor.sources
    shown = uncast(yielded(tensor.body)[0])
    if tensor.operands:
        return bool(shown == tensor.body.arguments[0])
    return made_by(shown, "tensor.extract") is not None


def _reduction_role(tensor: Tensor, combined: Combination) -> Role:
    if tensor.extracted:
        return Role.WINDOW
    if is_contraction(combined, list(tensor.body.arguments), tensor.maps, len(tensor.shape)):
        return Role.CONTRACTION
    read = tensor.maps[0].plain_loops
    is_whole = len(read) == len(tensor.loops) and set(read) == set(range(len(read)))
    return Role.ROW if len(tensor.maps) == 1 and is_whole else Role.WINDOW


def _terms(expression: ir.AffineExpr) -> _Terms | None:
    match expression:
        case ir.AffineDimExpr(position=loop):
            return ((loop, 1),)
        case ir.AffineConstantExpr(value=0):
            return ()
        case ir.AffineAddExpr(lhs=lhs, rhs=rhs):
            first, second = _terms(lhs), _terms(rhs)
            return None if first is None or second is None else first + second
        case ir.AffineMulExpr(lhs=lhs, rhs=ir.AffineConstantExpr(value=factor)) if factor > 0:
            terms = _terms(lhs)
            return terms and tuple((loop, stride * factor) for loop, stride in terms)
    return None
