"""The entry function of a module, and the names of its inputs and outputs."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import func

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.types import dtype_name, shape_of, tensor_in
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.program import TensorSpec
from rabbet_runtime.signature import Signature

NAME_ATTRIBUTE = "rabbet.name"


def functions(module: ir.Module) -> dict[str, func.FuncOp]:
    """The module's own functions, by name."""
    return {op.sym_name.value: op for op in module.body if isinstance(op, func.FuncOp)}


def entry_function(module: ir.Module) -> func.FuncOp:
    """The only public function, or else `@main`."""
    public = {name: op for name, op in functions(module).items() if _is_public(op)}
    if len(public) == 1:
        return next(iter(public.values()))
    if "main" in public:
        return public["main"]
    raise VerifyError(
        f"the module has {len(public)} public functions, so it has no entry. "
        "Make exactly one public, or name one @main.",
        origin_of(module.operation.location),
    )


def input_names(function: func.FuncOp) -> list[str]:
    """The `rabbet.name` of each argument; `input0` and so on where there is none."""
    return _names(function, "arg_attrs", "input", len(function.type.inputs))


def output_names(function: func.FuncOp) -> list[str]:
    """The `rabbet.name` of each result; `output0` and so on where there is none."""
    return _names(function, "res_attrs", "output", len(function.type.results))


def input_signature(function: func.FuncOp) -> Signature:
    """The inputs as the runtime sees them; it finds the symbols' values from their shapes."""
    inputs = zip(input_names(function), map(tensor_in, function.type.inputs), strict=True)
    return Signature(
        [
            TensorSpec(name, dtype_name(type_.element_type), shape_of(type_))
            for name, type_ in inputs
        ]
    )


def _is_public(function: func.FuncOp) -> bool:
    visibility = function.sym_visibility
    return visibility is None or bool(visibility.value == "public")


def _names(function: func.FuncOp, key: str, prefix: str, count: int) -> list[str]:
    names = [f"{prefix}{position}" for position in range(count)]
    if key not in function.attributes:
        return names
    for position, attributes in enumerate(function.attributes[key]):
        if NAME_ATTRIBUTE in attributes:
            name = attributes[NAME_ATTRIBUTE]
            if not isinstance(name, ir.StringAttr):
                raise VerifyError(
                    f"the {NAME_ATTRIBUTE} of {prefix} {position} is {name}. Make it a string.",
                    origin_of(function.location),
                )
            names[position] = name.value
    return names
