"""The linalg phase as a graph of Python objects, which fusion and the schedules both walk."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from mlir import ir

from rabbet_dialect.types import shape_of
from rabbet_lowering.kernel.layout import Index, Shape
from rabbet_runtime.extent import Extent, product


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
    ALONG_AXIS = auto()  # each depends on earlier ones along an axis: scan, sort, scatter


ANCHORS = frozenset({Role.ROW, Role.WINDOW, Role.CONTRACTION, Role.ATTENTION, Role.ALONG_AXIS})

_DIALECT_ROLES = {
    "rabbet.attention": Role.ATTENTION,
    "rabbet.scan": Role.ALONG_AXIS,
    "rabbet.sort": Role.ALONG_AXIS,
    "rabbet.scatter": Role.ALONG_AXIS,
}
_PLUMBING = frozenset(
    {
        "arith.constant",
        "arith.index_cast",
        "builtin.unrealized_conversion_cast",
        "linalg.yield",
        "tensor.extract",
    }
)
_COSTLY = ("math.", "arith.div", "arith.rem", "scf.for")
_CONVERTING = re.compile(r"arith\.(ext|trunc|fpto|[su]itofp|cmp|select|andi)")


@dataclass(frozen=True)
class IndexMap:
    """An indexing map: for each dimension of an operand, its (loop, stride) terms."""

    dimensions: tuple[tuple[tuple[int, int], ...], ...]

    def __call__(self, loops: Index) -> Index:
        return tuple(sum(loops[i] * stride for i, stride in terms) for terms in self.dimensions)

    @cached_property
    def plain_loops(self) -> tuple[int | None, ...]:
        """For each dimension, the loop that is its index as it stands, if there is one."""
        return tuple(t[0][0] if len(t) == 1 and t[0][1] == 1 else None for t in self.dimensions)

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

    # Only a linalg.generic has these.
    maps: tuple[IndexMap, ...] = ()  # one for each operand
    loops: Shape = ()  # the result's dimensions, then those that are reduced
    initial: Tensor | None = None  # what a reduction starts from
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
    def is_repetitive(self) -> bool:
        """Whether it has far fewer values than elements, and so costs little to read."""
        return self.role is Role.SPLAT or self.is_broadcast

    @property
    def is_elementwise(self) -> bool:
        identity = tuple(range(len(self.shape)))
        return self.role is Role.MAP and all(m.plain_loops == identity for m in self.maps)

    @property
    def is_cheap(self) -> bool:
        """Whether it is worth recomputing, rather than storing."""
        return not any(name.startswith(_COSTLY) for name in self.computations)

    @property
    def is_conversion(self) -> bool:
        """Whether it only changes the type of one tensor's elements, perhaps saturating them."""
        is_unary = self.is_elementwise and len(self.operands) == len(self.sources) == 1
        return is_unary and all(map(_CONVERTING.match, self.computations))

    @property
    def is_convolution(self) -> bool:
        """Whether it is a contraction that slides a window over its left operand."""
        return self.role is Role.CONTRACTION and any(len(t) > 1 for t in self.maps[0].dimensions)

    @property
    def is_padding(self) -> bool:
        """Whether its elements are one scalar, or else those of `extracted[-1]`."""
        return not self.operands and len(self.extracted) == 2 and not self.extracted[0].shape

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
    """The tensors of one block. Whatever comes from outside it is stored, or a splat."""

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
            else:
                self._new(value, Role.STORED)
        return self._tensors[value]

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
        elif name in ("linalg.fill", "tensor.empty"):
            role, operands = Role.SPLAT, []
        else:
            return []
        results = [self._new(result, role, op) for result in op.results]
        for tensor in results:
            tensor.operands = [self[operand] for operand in operands]
            tensor.label = name.partition(".")[2]
        return results

    def _add_generic(self, op: ir.Operation) -> Tensor:
        tensor = self._new(op.result, Role.VIEW, op)
        attributes = op.attributes
        *operands, initial = op.operands
        tensor.operands = [self[operand] for operand in operands]
        tensor.maps = self._index_maps(attributes["indexing_maps"])[:-1]
        if "rabbet.op" in attributes:
            tensor.label = ir.StringAttr(attributes["rabbet.op"]).value
        self._scan_body(tensor)

        loops = dict(enumerate(tensor.shape))
        for operand, index_map in zip(tensor.operands, tensor.maps, strict=True):
            for loop, extent in zip(index_map.plain_loops, operand.shape, strict=True):
                if loop is not None:
                    loops.setdefault(loop, extent)
        tensor.loops = tuple(loops[i] for i in range(len(loops)))

        if next(iter(tensor.body.arguments[len(operands)].uses), None) is not None:
            tensor.initial = self[initial]
            tensor.role = _reduction_role(tensor)
        elif tensor.computations or len(tensor.sources) > 1:
            tensor.role = Role.MAP
        return tensor

    def _scan_body(self, tensor: Tensor) -> None:
        """Note what the body reads and computes."""
        defined: set[ir.Value] = set(tensor.body.arguments)
        for op in nested_operations(tensor.body, defined):
            name = op.name
            tensor.captured += [operand for operand in op.operands if operand not in defined]
            if name == "tensor.extract":
                tensor.extracted.append(self[op.operands[0]])
            elif name not in _PLUMBING and not _is_index_arithmetic(op):
                tensor.computations.add(name)

    def _index_maps(self, attribute: ir.Attribute) -> tuple[IndexMap, ...]:
        if attribute not in self._maps:
            maps = [ir.AffineMapAttr(item).value for item in ir.ArrayAttr(attribute)]
            self._maps[attribute] = tuple(
                IndexMap(tuple(_terms(result) for result in affine.results)) for affine in maps
            )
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


def _is_splat(op: ir.Operation) -> bool:
    if op.name != "arith.constant":
        return op.name in ("linalg.fill", "tensor.empty")
    value = op.attributes["value"]
    return isinstance(value, ir.DenseElementsAttr) and value.is_splat and len(value) > 0


def _is_index_arithmetic(op: ir.Operation) -> bool:
    return len(op.results) == 1 and isinstance(op.result.type, ir.IndexType)


def _reduction_role(tensor: Tensor) -> Role:
    if len(tensor.operands) == 2 and tensor.computations & {"arith.mulf", "arith.muli"}:
        return Role.CONTRACTION
    is_whole = len(tensor.maps) == 1 and not tensor.extracted
    if is_whole and set(tensor.maps[0].plain_loops) == set(range(len(tensor.loops))):
        return Role.ROW
    return Role.WINDOW


def _terms(expression: ir.AffineExpr) -> tuple[tuple[int, int], ...]:
    match expression:
        case ir.AffineDimExpr(position=loop):
            return ((loop, 1),)
        case ir.AffineConstantExpr(value=0):
            return ()
        case ir.AffineAddExpr(lhs=lhs, rhs=rhs):
            return _terms(lhs) + _terms(rhs)
        case ir.AffineMulExpr(lhs=lhs, rhs=ir.AffineConstantExpr(value=factor)):
            return tuple((loop, stride * factor) for loop, stride in _terms(lhs))
    raise ValueError(f"the indexing expression {expression} is not a weighted sum of loops")
