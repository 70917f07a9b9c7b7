"""The table of conversions, and the builders for the few forms that they may produce."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from mlir import ir

from rabbet_dialect.types import extent_attr, shape_of, tensor_type
from rabbet_lowering.emit.scalar import Val, constant, create, ir_type
from rabbet_lowering.graph.node import BINARY, UNARY, Node, Shape, padded
from rabbet_lowering.graph.traversal import is_of_tiles
from rabbet_lowering.linalg.numbers import signless, stored_as
from rabbet_runtime.extent import Extent
from rabbet_runtime.forking import cached_property

Tensor: TypeAlias = ir.Value
Body = Callable[..., Val]
Conversion = Callable[["Rewriter", Node], Tensor]

_TYPED_BY_RESULT = UNARY | BINARY | {"select"}
_COMMON_ELEMENTS: dict[type, str] = {ir.F32Type: "f32", ir.F16Type: "f16", ir.BF16Type: "bf16"}

CONVERSIONS: dict[str, Conversion] = {}


def converts(*kinds: str) -> Callable[[Conversion], Conversion]:
    """Make the decorated function the body of the pattern for the ops of these kinds.

    By then their operands have been converted.
    """

    def add(function: Conversion) -> Conversion:
        CONVERSIONS.update({f"rabbet.{kind}": function for kind in kinds})
        return function

    return add


@dataclass(frozen=True)
class Access:
    """An input of a generic, and its indices in terms of the loops."""

    tensor: Tensor
    indices: Sequence[ir.AffineExpr]


def loops(count: int) -> list[ir.AffineExpr]:
    return [ir.AffineDimExpr.get(position) for position in range(count)]


def element_of(tensor: Tensor) -> str:
    return _spelling(ir.ShapedType(tensor.type).element_type)


def _spelling(element: ir.Type) -> str:
    """To print a type takes longer than to build an op."""
    return _COMMON_ELEMENTS.get(type(element)) or str(element)


def index_of(extent: Extent) -> Val:
    """An extent as an index, at the current insertion point."""
    if isinstance(extent, int):
        return constant(extent, "index")
    return create("rabbet.dim", [], "index", value=extent_attr(extent))


class Rewriter:
    """Builds the replacements for the ops of one block, each in front of the op it replaces."""

    def __init__(
        self,
        templates: dict[Hashable, ir.Operation],
        broadcasts: dict[Tensor, Tensor] | None = None,
        in_range: Mapping[tuple[Tensor, int], bool] | None = None,
    ) -> None:
        self.templates = templates
        self.broadcasts = {} if broadcasts is None else broadcasts  # what each one repeats
        self.in_range = in_range or {}  # as `indices_in_range` gives them
        self.checked: set[tuple[Tensor, Extent, Extent]] = set()  # indices, their count and bound
        self._empties: dict[ir.Type, Tensor] = {}
        self._shapes: dict[Shape, Tensor] = {}

    def move_to(self, op: ir.OpView, kind: str) -> None:
        self.ip = ir.InsertionPoint(op)
        self.location = op.location
        self._kind = kind

    @property
    def is_in_tiles(self) -> bool:
        return is_of_tiles(self.ip.ref_operation)

    def create(
        self,
        name: str,
        results: Sequence[ir.Type],
        operands: Sequence[ir.Value[Any]],
        regions: int = 0,
        **attributes: ir.Attribute,
    ) -> ir.Operation:
        return ir.Operation.create(
            name, results, operands, attributes, regions=regions, loc=self.location, ip=self.ip
        )

    def empty(self, type_: ir.Type) -> Tensor:
        if (known := self._empties.get(type_)) is None:
            with self.ip:
                sizes = [index_of(n).ir for n in shape_of(type_) if not isinstance(n, int)]
            known = self._empties[type_] = self.create("tensor.empty", [type_], sizes).result
        return known

    def fill(self, shape: Shape, element: str, value: float) -> Tensor:
        type_ = tensor_type(shape, ir_type(element))
        with self.ip:
            scalar = stored_as(constant(value, element.removeprefix("u")), element)
        operands = [scalar.ir, self.empty(type_)]
        op = self.create("linalg.fill", [type_], operands, 1, **_segments(1))
        block = op.regions[0].blocks.append(scalar.ir.type, scalar.ir.type)
        ir.Operation.create("linalg.yield", [], [block.arguments[0]], ip=ir.InsertionPoint(block))
        return op.result

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if shape not in self._shapes:
            with self.ip:
                sizes = [index_of(extent).ir for extent in shape]
            vector = ir.RankedTensorType.get([len(shape)], ir.IndexType.get())
            self._shapes[shape] = self.create("tensor.from_elements", [vector], sizes).result
        type_ = tensor_type(shape, ir.ShapedType(tensor.type).element_type)
        return self.create("tensor.reshape", [type_], [tensor, self._shapes[shape]]).result

    def generic(
        self,
        inputs: Sequence[Access],
        init: Tensor,
        body: Body,
        reduction_loops: int = 0,
        tag: str | None = None,
    ) -> Tensor:
        """A generic whose first loops are the result's axes. `body` gets the block's arguments."""
        rank = len(shape_of(init.type))
        count = rank + reduction_loops
        accesses = [*inputs, Access(init, loops(rank))]
        maps = [ir.AffineMap.get(count, 0, list(access.indices)) for access in accesses]
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(map_) for map_ in maps]),
            "iterator_types": self._iterators(rank, reduction_loops),
            "rabbet.op": ir.StringAttr.get(tag or self._kind),
        }
        operands = [access.tensor for access in accesses]
        op = self.create(
            "linalg.generic", [init.type], operands, 1, **attributes, **_segments(len(inputs))
        )
        elements = [ir.ShapedType(operand.type).element_type for operand in operands]
        block = op.regions[0].blocks.append(*elements)
        arguments = block.arguments
        with ir.InsertionPoint(block):
            result = body(*(Val(arguments[i], _spelling(each)) for i, each in enumerate(elements)))
            ir.Operation.create("linalg.yield", [], [result.ir])
        return op.result

    def elementwise(
        self, body: Body, inputs: Sequence[Tensor], element: str, tag: str | None = None
    ) -> Tensor:
        """`body` sees and returns integers without their signedness."""
        shape = shape_of(inputs[0].type)

        def compute(*arguments: Val) -> Val:
            return stored_as(body(*map(signless, arguments[:-1])), element)

        accesses = [Access(tensor, loops(len(shape))) for tensor in inputs]
        init = self.empty(tensor_type(shape, ir_type(element)))
        return self.generic(accesses, init, compute, tag=tag)

    def view(self, source: Access, shape: Shape) -> Tensor:
        element = ir.ShapedType(source.tensor.type).element_type
        return self.generic([source], self.empty(tensor_type(shape, element)), lambda x, _: x)

    def broadcast(self, tensor: Tensor, shape: Shape) -> Tensor:
        source = shape_of(tensor.type)
        indices = [
            loop if extent == full else ir.AffineConstantExpr.get(0)
            for loop, extent, full in zip(
                loops(len(shape)), padded(source, len(shape)), shape, strict=True
            )
        ]
        return self.view(Access(tensor, indices[len(shape) - len(source) :]), shape)

    def repeated(self, node: Node, key: Hashable, build: Callable[[], Tensor]) -> Tensor:
        """Build one generic on the node's operands, or copy the last that had this key and types.

        A copy takes a fraction of the time, and long graphs repeat a few forms.
        """
        operands = node.values
        type_ = node.value.type
        others = () if node.kind in _TYPED_BY_RESULT else [operand.type for operand in operands]
        key = (node.kind, key, type_, *others)
        if (template := self.templates.get(key)) is None:
            result = build()
            self.templates[key] = result.owner.operation
            return result
        operands.append(self.empty(type_))
        copy = template.clone(self.ip)
        copy.location = self.location
        slots = copy.operands
        for position, operand in enumerate(operands):
            slots[position] = operand
        return copy.result

    @cached_property
    def _iterator_types(self) -> list[ir.Attribute]:
        return [
            ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in ("parallel", "reduction")
        ]

    def _iterators(self, parallel: int, reduction: int) -> ir.Attribute:
        outer, inner = self._iterator_types
        return ir.ArrayAttr.get([outer] * parallel + [inner] * reduction)


def _segments(inputs: int) -> dict[str, Any]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([inputs, 1])}
