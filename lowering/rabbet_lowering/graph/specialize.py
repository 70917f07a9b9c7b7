"""Gives symbols fixed values throughout a module."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from mlir import ir

from rabbet_dialect.diagnostics import as_verify_error
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import (
    buffer_type,
    extent_attr,
    extent_of,
    extents_of,
    is_buffer,
    shape_attr,
    shape_of,
    tensor_in,
    tensor_type,
)
from rabbet_lowering.errors import OptionError
from rabbet_lowering.graph.traversal import blocks_of, find_ops
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.extent import Extent, ranges, substitute, symbols

# The attributes that hold a list of extents, and those that hold one.
_SHAPE_ATTRIBUTES = {
    "rabbet.broadcast": ("shape",),
    "rabbet.reshape": ("shape",),
    "rabbet.slice": ("starts", "sizes"),
    "rabbet.pad": ("low", "high"),
    "rabbet.state": ("shape",),
    "rabbet.read": ("starts",),
    "rabbet.write": ("starts",),
}
_EXTENT_ATTRIBUTES = {
    "rabbet.iota": ("size",),
    "rabbet.compact": ("count",),
    "rabbet.extent": ("value",),
    "rabbet.attention": ("causal_offset",),
    "rabbet.require": ("lhs", "rhs"),
    "rabbet.dim": ("value",),
    "rabbet.check_index": ("bound",),
    "rabbet.tiles": ("extent",),
    "rabbet.steps": ("extent",),
}


@register
@dataclass(frozen=True)
class SpecializeShapes(Pass):
    """Fix named dimensions of the inputs. The others stay free."""

    name: ClassVar[str] = "rabbet-specialize-shapes"
    shapes: Mapping[str, int] = field(default_factory=dict)

    def run(self, module: ir.Module) -> None:
        free = symbols_in(entry_function(module).operation)
        values = {name: value for name, value in self.shapes.items() if name in free}
        if not values:
            return
        for name, allowed in ranges(named_extents(entry_function(module).operation)):
            if name in values and not allowed.holds(values[name]):
                raise OptionError(f"shapes: {name} is {values[name]}, but must be {allowed.words}")
        substitute_symbols(module.operation, values)
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise as_verify_error(error) from None


def symbols_in(function: ir.Operation) -> set[str]:
    """The symbols in the types of a function's arguments."""
    return {name for extent in named_extents(function) for name in symbols(extent)}


def named_extents(function: ir.Operation) -> list[Extent]:
    """The extents of those arguments of a function that have any symbolic ones."""
    types = [type_ for region in function.regions for b in region for type_ in b.arguments.types]
    return [extent for type_ in filter(_names_extents, types) for extent in shape_of(type_)]


def bound_symbols(root: ir.Operation) -> list[str]:
    """The symbol of each `rabbet.bind` under `root`."""
    return [ir.StringAttr(op.attributes["symbol"]).value for op in find_ops(root, {"rabbet.bind"})]


def _names_extents(type_: ir.Type) -> bool:
    return isinstance(type_, ir.RankedTensorType) and type_.encoding is not None


def substitute_symbols(root: ir.Operation, values: Mapping[str, Extent]) -> None:
    """Replace symbols in every type and attribute under `root`, in place."""

    @cache
    def new_type(old: ir.Type) -> ir.Type:
        if is_buffer(old):
            return buffer_type(new_type(tensor_in(old)))
        if not _names_extents(old):
            return old
        shape = tuple(substitute(extent, values) for extent in shape_of(old))
        return tensor_type(shape, ir.ShapedType(old).element_type)

    def visit(op: ir.Operation) -> ir.WalkResult:
        for value in _defined_values(op):
            value.set_type(new_type(value.type))
        _substitute_attributes(op, values)
        if op.name == "func.func":
            old = ir.FunctionType(ir.TypeAttr(op.attributes["function_type"]).value)
            new = ir.FunctionType.get([*map(new_type, old.inputs)], [*map(new_type, old.results)])
            op.attributes["function_type"] = ir.TypeAttr.get(new)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)


def _defined_values(op: ir.Operation) -> Iterator[ir.Value[Any]]:
    yield from op.results
    for block in blocks_of(op.opview):
        yield from block.arguments


def _substitute_attributes(op: ir.Operation, values: Mapping[str, Extent]) -> None:
    for name in _SHAPE_ATTRIBUTES.get(op.name, ()):
        if name in op.attributes:
            extents = extents_of(op.attributes[name])
            op.attributes[name] = shape_attr(tuple(substitute(n, values) for n in extents))
    for name in _EXTENT_ATTRIBUTES.get(op.name, ()):
        if name in op.attributes:
            op.attributes[name] = extent_attr(substitute(extent_of(op.attributes[name]), values))
