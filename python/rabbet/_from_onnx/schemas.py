"""What ONNX's schemas say about an operator: its inputs, types, attributes and defining body."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, defs

from rabbet._from_onnx.element_types import element_name
from rabbet._from_onnx.files import Storage
from rabbet._from_onnx.structure import (
    Attribute,
    Function,
    Operation,
    read_attribute,
    read_function,
)
from rabbet._from_onnx.table import BUILT_IN, CONVERTED_OPSETS, Declaration
from rabbet_runtime.errors import DTypeError, ModelError, UnsupportedError

_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional
_SINGLE = defs.OpSchema.FormalParameterOption.Single
_VARIADIC = defs.OpSchema.FormalParameterOption.Variadic
_NO_FILES = Storage(b"")
_FLOATS = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double")]
_BYTES = ["tensor(int8)", "tensor(uint8)"]
_ANY = [f"tensor({element_name(element)})" for element in onnx.helper.get_all_tensor_dtypes()]
_VARIABLES = {"TV": _FLOATS, "ABC": _BYTES, "XYZ": _ANY}
_KINDS: Mapping[object, str] = {
    int: "INT",
    float | None: "FLOAT",
    list[int]: "INTS",
    list[float]: "FLOATS",
    list[str]: "STRINGS",
}


@dataclass(frozen=True)
class Parameter:
    """A formal input or output. Values whose parameters share a `variable` have one type."""

    name: str
    variable: str | None
    allowed: frozenset[str]
    is_optional: bool


@dataclass(frozen=True, eq=False)
class Signature:
    """One version of an operator."""

    schema: defs.OpSchema
    version: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    is_variadic: bool
    kinds: Mapping[str, int]
    required: frozenset[str]
    defaults: Mapping[str, Attribute]
    is_partial: bool
    """It is ONNX Runtime's, or newer than its converter, so a node may have more than is here."""

    @property
    def has_body(self) -> bool:
        schema: Any = self.schema
        return bool(schema.has_function or schema.has_context_dependent_function)

    def input(self, position: int) -> Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output(self, position: int) -> Parameter:
        return self.outputs[min(position, len(self.outputs) - 1)]


@cache
def newest_opset(domain: str) -> int | None:
    """The newest version of `domain` that the installed `onnx` knows."""
    versions = defs.C.schema_version_map().get(domain)
    return None if versions is None else int(versions[1])


@lru_cache(maxsize=4096)
def find_signature(domain: str, operator: str, opset: int) -> Signature | None:
    """The version of an operator that is in force at `opset`."""
    newest = newest_opset(domain)
    if newest is not None and not 0 < opset <= newest:
        return None
    converter = BUILT_IN.get(f"{domain}.{operator}".removeprefix("."))
    if newest is not None and defs.has(operator, opset, domain):
        schema = defs.get_schema(operator, opset, domain)
        converted = CONVERTED_OPSETS.get(domain, opset) if converter else opset
        if schema.since_version > converted:
            return _signature(defs.get_schema(operator, converted, domain), None)
        return _signature(schema, defs.get_schema(operator, domain))
    if converter is None or converter.declaration is None:
        return None
    return _signature(_declared_schema(domain, operator, converter.declaration), None)


def _declared_schema(domain: str, operator: str, declaration: Declaration) -> defs.OpSchema:
    formal, attribute = defs.OpSchema.FormalParameter, defs.OpSchema.Attribute
    inputs, attributes = [], []
    for word in declaration.inputs.split():
        name, _, kind = word.rstrip("?*").partition(":")
        kind = f"tensor({kind})" if kind.islower() else kind or "T"
        option = {"?": _OPTIONAL, "*": _VARIADIC}.get(word[-1], _SINGLE)
        inputs.append(formal(name, kind, param_option=option, is_homogeneous=option != _VARIADIC))
    for name, given in declaration.attributes.items():
        if given in _KINDS:
            attribute_type = getattr(defs.OpSchema.AttrType, _KINDS[given])
            attributes.append(attribute(name, attribute_type, required=given is int))
        else:
            attributes.append(attribute(name, onnx.helper.make_attribute(name, given)))
    options = [_SINGLE] + [_OPTIONAL] * (declaration.outputs - 1)
    return defs.OpSchema(
        operator,
        domain,
        1,
        inputs=inputs,
        outputs=[formal("result", "T", param_option=option) for option in options],
        type_constraints=[(v, types, "") for group, types in _VARIABLES.items() for v in group],
        attributes=attributes,
    )


def _signature(schema: defs.OpSchema, latest: defs.OpSchema | None) -> Signature:
    newest = {p.name: p.types for p in (latest or schema).inputs}
    attributes = schema.attributes.items()
    return Signature(
        schema=schema,
        version=schema.since_version,
        inputs=tuple(_parameter(p, newest.get(p.name, set())) for p in schema.inputs),
        outputs=tuple(_parameter(p, set()) for p in schema.outputs),
        is_variadic=any(p.option == _VARIADIC for p in schema.inputs),
        kinds={name: int(a.type) for name, a in attributes},  # type: ignore[call-overload]
        required=frozenset(name for name, a in attributes if a.required),
        defaults={
            name: read_attribute(a.default_value, _NO_FILES)
            for name, a in attributes
            if a.default_value.type
        },
        is_partial=latest is None,
    )


def _parameter(formal: defs.OpSchema.FormalParameter, later_types: set[str]) -> Parameter:
    """Exporters often use a type an opset or two before it was allowed, so those are accepted."""
    variable = formal.type_str if formal.is_homogeneous else None
    allowed = frozenset({*formal.types, *later_types})
    return Parameter(formal.name, variable, allowed, formal.option == _OPTIONAL)


def check_form(
    signature: Signature, operation: Operation, attributes: Mapping[str, Attribute]
) -> None:
    """Refuse a node whose inputs, outputs or attributes are not those of its operator."""
    schema = signature.schema
    if signature.is_partial:
        _check_declared(signature, operation, attributes)
    for what, count, least, most in (
        ("inputs", len(operation.inputs), schema.min_input, schema.max_input),
        ("outputs", len(operation.outputs), schema.min_output, schema.max_output),
    ):
        _check_count(what, min(count, most) if signature.is_partial else count, least, most)
    if missing := signature.required - attributes.keys():
        raise ModelError(f"the attribute {min(missing)!r} is missing")
    for name, attribute in attributes.items():
        kind = signature.kinds.get(name)
        if kind is None and not name.startswith("_"):
            raise ModelError(f"version {signature.version} has no attribute {name!r}")
        if kind is not None and kind != attribute.proto.type:
            expected, given = map(AttributeProto.AttributeType.Name, (kind, attribute.proto.type))
            raise ModelError(f"the attribute {name!r} must be of type {expected}, not {given}")


def _check_declared(
    signature: Signature, operation: Operation, attributes: Mapping[str, Attribute]
) -> None:
    for what, names, declared in (
        ("input", () if signature.is_variadic else operation.inputs, signature.inputs),
        ("output", operation.outputs, signature.outputs),
    ):
        for position, name in enumerate(names):
            if name and position >= len(declared):
                raise UnsupportedError(f"its {what} {position}, {name!r}, is not supported")
    for name in attributes:
        if name not in signature.kinds and not name.startswith("_"):
            raise UnsupportedError(f"the attribute {name!r} is not supported")


def _check_count(what: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most}"
        raise ModelError(f"it has {count} {what}, but the operator takes {bound}")


def check_types(signature: Signature, types: Sequence[str | None]) -> None:
    """Refuse inputs whose types, such as `tensor(float)`, the operator does not take together."""
    bound: dict[str, tuple[str, str]] = {}
    for position, given in enumerate(types):
        parameter = signature.input(position)
        if given is None:
            if not parameter.is_optional and not any("optional" in t for t in parameter.allowed):
                raise ModelError(f"the input {parameter.name!r} is missing")
        elif given not in parameter.allowed and f"optional({given})" not in parameter.allowed:
            choices = ", ".join(sorted(parameter.allowed))
            raise DTypeError(f"the input {parameter.name!r} is a {given}, not one of {choices}")
        elif parameter.variable is not None:
            first, expected = bound.setdefault(parameter.variable, (parameter.name, given))
            if given != expected:
                raise DTypeError(
                    f"the inputs {first!r} and {parameter.name!r} must have one type, but are "
                    f"a {expected} and a {given}; insert a Cast"
                )


def defining_body(
    signature: Signature,
    opset: int,
    operation: Operation,
    attributes: Mapping[str, Attribute],
    types: Sequence[onnx.TypeProto],
) -> Function | None:
    """The body that ONNX gives for a node with these attributes, and inputs of these types."""
    schema: Any = signature.schema
    if schema.has_function:
        version = _nearest(schema.function_opset_versions, opset)
        serialised = schema.get_function_with_opset_version(version)
    else:
        node = onnx.helper.make_node(operation.operator, operation.inputs, operation.outputs)
        for name, attribute in attributes.items():
            node.attribute.append(attribute.proto)
            node.attribute[-1].name = name
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [t.SerializeToString() for t in types]
            )
        except (onnx.shape_inference.InferenceError, RuntimeError, ValueError) as error:
            raise ModelError(f"ONNX refuses these attributes and input types: {error}") from None
    if not serialised:
        return None
    function = _read_body(serialised)
    # A body lists every output of its operator, but computes only those that the node has.
    outputs = tuple(
        "" if name in function.body.captures else name for name in function.body.outputs
    )
    return replace(function, body=replace(function.body, outputs=outputs))


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


@lru_cache(maxsize=256)
def _read_body(serialised: bytes) -> Function:
    return read_function(onnx.FunctionProto.FromString(serialised), _NO_FILES)
