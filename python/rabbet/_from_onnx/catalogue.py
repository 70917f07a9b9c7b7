"""What each node of a model refers to: a user's converter, a function, an operator or nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import onnx

import rabbet._from_onnx.converters  # noqa: F401 (fills the table)
from rabbet._from_onnx import limits, schemas
from rabbet._from_onnx.files import Storage
from rabbet._from_onnx.schemas import Signature
from rabbet._from_onnx.structure import (
    Attribute,
    Body,
    Function,
    Operation,
    read_domain,
    read_function,
    read_opsets,
)
from rabbet._from_onnx.table import BUILT_IN, Converter
from rabbet._from_onnx.tensors import as_text
from rabbet_runtime.errors import ModelError

# Before opset 7 these attributes gave operators another meaning, which no converter has.
_RETIRED_ATTRIBUTES = frozenset({"broadcast", "is_test"})

_ADVICE = {
    "com.microsoft.nchwc": ", whose layout is one CPU's: save the model at ORT_ENABLE_EXTENDED",
    "ai.onnx.ml.ZipMap": ", whose result is no tensor: export the model with zipmap=False",
}


class Catalogue:
    """The opsets and local functions of one model, and the users' converters to import it with."""

    def __init__(
        self, model: onnx.ModelProto, storage: Storage, converters: Mapping[str, Converter]
    ) -> None:
        self._converters = converters
        self.opsets = read_opsets(model)
        self._functions = {
            (read_domain(f.domain), as_text(f.name), as_text(f.overload)): read_function(f, storage)
            for f in model.functions
        }
        self._sizes: dict[Function, int | None] = {}

    def converter(self, operation: Operation, opsets: Mapping[str, int]) -> Converter | None:
        """The user's converter for a node, which comes before all else."""
        found = self._converters.get(operation.full_operator)
        return found if found and opsets.get(operation.domain, 1) >= found.since else None

    def defaults(self, operation: Operation, opsets: Mapping[str, int]) -> Mapping[str, Attribute]:
        """What the attributes that a node leaves out are, if anything defines its operator."""
        opset = opsets.get(operation.domain, 0)
        definition = self.function(operation) or schemas.find_signature(
            operation.domain, operation.operator, opset
        )
        return definition.defaults if definition else {}

    def function(self, operation: Operation) -> Function | None:
        """The local function that a node calls."""
        return self._functions.get((operation.domain, operation.operator, operation.overload))

    def signature(self, operation: Operation, opsets: Mapping[str, int]) -> Signature | None:
        """The standard operator of a node, if it can be imported."""
        opset = opsets.get(operation.domain, 0)
        signature = schemas.find_signature(operation.domain, operation.operator, opset)
        if signature is None or not is_supported(operation.full_operator, signature):
            return None
        return signature

    def check(self, body: Body) -> None:
        """Refuse recursive functions and oversized expansions, without expanding anything."""
        count = self._expanded_size(body, 0)
        if count > limits.NODES:
            raise ModelError(f"its {count:,} nodes are past the limit of {limits.NODES:,}")

    def operators(self, body: Body) -> set[str]:
        """Those of the main graph, and of the functions that `check` found it to call."""
        bodies = [body, *(function.body for function in self._sizes)]
        return {operation.full_operator for each in bodies for operation in each.walk()}

    def unsupported(self, body: Body) -> list[str]:
        """A line for each operator that cannot be imported, with the first node that uses it."""
        lines: dict[str, str] = {}
        for operation, opsets in self._operations(body):
            if self.function(operation) is None and self.signature(operation, opsets) is None:
                name, note = operation.full_operator, _opset_note(operation, opsets)
                lines.setdefault(name, f"{name}{note} (node {operation.name!r})")
        return list(lines.values())

    def _operations(self, body: Body) -> Iterator[tuple[Operation, Mapping[str, int]]]:
        """The nodes that users' converters leave, in the main graph and the functions it calls."""
        bodies, seen = [(body, self.opsets)], set()
        for each, opsets in bodies:
            for operation in each.walk():
                if self.converter(operation, opsets) is None:
                    yield operation, opsets
                    if (function := self.function(operation)) and function not in seen:
                        seen.add(function)
                        bodies.append((function.body, {**self.opsets, **function.opsets}))

    def _expanded_size(self, body: Body, depth: int) -> int:
        if depth > limits.NESTING:
            raise ModelError(f"functions are nested deeper than the limit of {limits.NESTING}")
        for name, user in body.captures.items():
            raise ModelError(f"{user} uses {name!r}, which no node, input or initializer defines")
        total = 0
        for operation in body.walk():
            function = self.function(operation)
            if function is not None and function not in self._sizes:
                self._sizes[function] = None
                self._sizes[function] = self._expanded_size(function.body, depth + 1)
            size = 0 if function is None else self._sizes[function]
            if size is None:
                raise ModelError(f"functions call each other in a cycle, through {operation}")
            total += 1 + size
        return total


def is_supported(operator: str, signature: Signature) -> bool:
    """Whether a version of an operator has a converter, or a body that can be imported."""
    if _RETIRED_ATTRIBUTES & signature.kinds.keys():
        return False
    if operator in BUILT_IN:
        return signature.version >= BUILT_IN[operator].since
    return signature.has_body


def _opset_note(operation: Operation, opsets: Mapping[str, int]) -> str:
    """What to do instead; or, for an operator that is supported at other opsets, the model's."""
    if advice := _ADVICE.get(operation.domain) or _ADVICE.get(operation.full_operator):
        return advice
    if not onnx.defs.has(operation.operator, operation.domain):
        return ""
    if operation.domain not in opsets:
        return ", whose domain the model does not import"
    opset, newest = opsets[operation.domain], schemas.newest_opset(operation.domain) or 0
    if opset > newest:
        return f" at opset {opset}, newer than the {newest} that the installed onnx knows"
    return f" at opset {opset}" if operation.full_operator in BUILT_IN else ""
