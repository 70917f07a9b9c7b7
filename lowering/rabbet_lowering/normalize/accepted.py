"""Refuses the ops and the types that normalisation has no rewrite for, before it starts."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from rabbet_dialect.constants import is_resource
from rabbet_dialect.types import DTYPE_NAMES, element_type, tensor_in
from rabbet_lowering.emit.scalar import bits
from rabbet_lowering.kernel.body import CAST, types_of, unsupported
from rabbet_lowering.normalize import scalars, structured, tensor_ops

_ANYWHERE = {
    *scalars.NAMES,
    *("affine.apply", "affine.min", "affine.max", "arith.constant", "cf.assert", "rabbet.dim"),
    *("tensor.dim", "tensor.rank", "tensor.extract", CAST),
}
_IN_BODY = _ANYWHERE | {
    *("linalg.index", "linalg.yield", "tensor.yield", "scf.if", "scf.for", "scf.yield"),
}
_IN_KERNEL = _ANYWHERE | {
    *structured.NAMES,
    *tensor_ops.NAMES,
    *("rabbet.attention", "rabbet.scan", "rabbet.sort", "rabbet.scatter", "rabbet.suppress"),
    *("rabbet.compact", "rabbet.tiled", "func.return", "rabbet.yield"),
}
_IN_TILED = {  # only what `convert-rabbet-to-linalg` writes, as nothing is normalised there
    *("rabbet.tiles", "rabbet.steps", "rabbet.local", "rabbet.read", "rabbet.write", "rabbet.dim"),
    *("linalg.generic", "linalg.fill", "tensor.empty", "tensor.reshape", "tensor.from_elements"),
    *("arith.constant", CAST),
}
_ON_BITS = ("arith.constant", "arith.select", "arith.bitcast")
_CONTROL_FLOW = ("scf.if", "scf.while")
_IN_ENTRY = _IN_KERNEL | {
    "rabbet.launch",
    *_CONTROL_FLOW,
    *("scf.yield", "scf.condition", "rabbet.bind", "rabbet.require", "rabbet.check_index"),
}


def check_ops(entry: ir.Operation, kernels: Sequence[ir.Operation]) -> None:
    elements = {element_type(name) for name in DTYPE_NAMES}
    for function in (entry, *kernels):
        is_kernel = function.name == "rabbet.kernel"
        if function != entry and not is_kernel:
            raise unsupported(function, "is neither the entry function nor a kernel")
        if len(function.regions[0].blocks) != 1:
            raise unsupported(function, "must have a body of one block")
        block = function.regions[0].blocks[0]
        for argument in block.arguments:
            if not _is_data(argument.type, elements):
                raise unsupported(
                    function, f"takes a value of type {argument.type}, which is not supported"
                )
        _check_block(block, _IN_KERNEL if is_kernel else _IN_ENTRY, elements)


def _check_block(block: ir.Block, names: set[str], elements: set[ir.Type]) -> None:
    is_body = names is _IN_BODY
    for view in block:
        op = view.operation
        if op.name not in names:
            place = "a scalar body" if is_body else "a function of linalg on tensors"
            place = "a rabbet.tiled" if names is _IN_TILED else place
            raise unsupported(op, f"is not supported in {place}: see docs/linalg.md")
        if fault := _fault(op, is_body, elements):
            raise unsupported(op, f"{fault}, which is not supported")
        inner = names if op.name in _CONTROL_FLOW else _IN_BODY
        inner = _IN_TILED if op.name.startswith("rabbet.") else inner
        for region in op.regions:
            for child in region.blocks:
                _check_block(child, inner, elements)


def _fault(op: ir.Operation, is_body: bool, elements: set[ir.Type]) -> str | None:
    name, index = op.name, ir.IndexType.get()
    for type_ in map(tensor_in, op.results.types) if name == "rabbet.local" else op.results.types:
        is_tensor = isinstance(type_, ir.RankedTensorType)
        if is_body and is_tensor:
            return "makes a tensor inside a scalar body"
        if op.regions and not is_tensor and (type_ == index or not is_body):
            return f"carries a value of type {type_}"
        if not (_is_data(type_, elements) or type_ == index or _is_list_of_sizes(op)):
            return f"gives a value of type {type_}"
    if name == "scf.while" and not all(isinstance(t, ir.ShapedType) for t in types_of(op.operands)):
        return "carries a scalar"
    if name == CAST and not _changes_only_signedness(op):
        return "changes more than an integer's signedness"
    if name == "arith.constant" and isinstance(op.result.type, ir.ShapedType):
        value = op.attributes["value"]
        return (
            None if isinstance(value, ir.DenseElementsAttr) or is_resource(value) else "is sparse"
        )
    if name.startswith(("arith.", "math.")) and _computes_in_float8(op):
        return "does more with an 8-bit float than convert it to or from f32"
    if name.startswith("arith.") and "roundingmode" in op.attributes:
        return "has a rounding mode"
    if name == "func.return" and index in types_of(op.operands):
        return "gives an index"
    return None


def _computes_in_float8(op: ir.Operation) -> bool:
    types = (*types_of(op.operands), *op.results.types)
    elements = [getattr(type_, "element_type", type_) for type_ in types]
    widths = {element.width for element in elements if isinstance(element, ir.FloatType)}
    is_conversion = op.name in ("arith.extf", "arith.truncf") and 32 in widths
    return 8 in widths and not is_conversion and op.name not in _ON_BITS


def _is_data(type_: ir.Type, elements: set[ir.Type]) -> bool:
    if not isinstance(type_, ir.RankedTensorType):
        return type_ in elements
    is_named = type_.encoding is None or str(type_.encoding).startswith("#rabbet.shape<")
    return is_named and type_.element_type in elements


def _is_list_of_sizes(op: ir.Operation) -> bool:
    uses = [(use.owner.operation.name, use.operand_number) for use in op.results[0].uses]
    is_list = op.name in ("tensor.from_elements", "arith.constant")
    return is_list and set(uses) <= {("tensor.reshape", 1)}


def _changes_only_signedness(cast: ir.Operation) -> bool:
    types = [*types_of(cast.operands), *cast.results.types]
    is_pair = len(cast.operands) == len(cast.results) == 1
    are_integers = all(isinstance(type_, ir.IntegerType) for type_ in types)
    return is_pair and are_integers and bits(str(types[0])) == bits(str(types[1]))
