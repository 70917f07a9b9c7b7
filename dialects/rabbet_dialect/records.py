"""Attributes of the form `#rabbet.name<field = value, ...>`, between MLIR and Python.

ODS declares their fields and verifies them. The bindings have no class for an attribute of ours, so
they cross as text, as extents do.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

from mlir import ir

from rabbet_dialect.types import python_value


@dataclass(frozen=True)
class Record:
    """A dataclass with the fields of the attribute `mnemonic`. It prints as that attribute."""

    mnemonic: ClassVar[str]

    def __str__(self) -> str:
        return _text(self.mnemonic, {f.name: getattr(self, f.name) for f in fields(self)})

    def to_attribute(self) -> ir.Attribute:
        return ir.Attribute.parse(str(self))

    @classmethod
    def from_attribute(cls, attribute: ir.Attribute) -> Self:
        return cls(**fields_of(attribute))


def record_attr(mnemonic: str, **values: object) -> ir.Attribute:
    return ir.Attribute.parse(_text(mnemonic, values))


def mnemonic_of(attribute: ir.Attribute) -> str:
    return str(attribute).removeprefix("#rabbet.").partition("<")[0]


def fields_of(attribute: ir.Attribute) -> dict[str, Any]:
    """Each value is written as a builtin attribute would be, so MLIR can read them as a dict."""
    body = str(attribute).partition("<")[2].removesuffix(">")
    entries: Any = ir.Attribute.parse(f"{{{body}}}", attribute.context)
    return {entry.name: python_value(entry.attr) for entry in entries}


def _text(mnemonic: str, values: dict[str, object]) -> str:
    body = ", ".join(
        f"{name} = {value if isinstance(value, ir.Attribute) else json.dumps(value)}"
        for name, value in values.items()
    )
    return f"#rabbet.{mnemonic}<{body}>" if body else f"#rabbet.{mnemonic}"
