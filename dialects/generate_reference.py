"""Writes docs/ops.md from the ODS. Run `python dialects/generate_reference.py` after a change."""

from __future__ import annotations

import itertools
import json
import re
import subprocess
import textwrap
from pathlib import Path
from typing import Any

import llvm
import mlir

INCLUDE = Path(__file__).parent / "include"
PAGE = Path(__file__).parent.parent / "docs" / "ops.md"

Record = dict[str, Any]

INTRODUCTION = """\
# Op reference

<!-- Generated from dialects/include by dialects/generate_reference.py. Do not edit. -->

Every op of the `rabbet` dialect, with its rules. An error quotes the name of the rule that was
broken. A rule whose name ends in `dtype` raises `DTypeError`, and any other raises `ShapeError`.
[The dialect](dialect.md) describes types, extents and syntax.

## Rules for every op
"""

FUNCTION_ATTRIBUTES = ("sym_name", "function_type", "arg_attrs", "res_attrs")
ATTRIBUTE_KINDS = {
    "AnyAttr": "elements",
    "BoolAttr": "bool",
    "DenseI64ArrayAttr": "integers",
    "F64Attr": "float",
    "I64Attr": "integer",
    "Rabbet_ExtentAttr": "extent",
    "Rabbet_ShapeAttr": "extents",
    "ElementsAttr": "elements",
    "DictionaryAttr": "dictionary",
    "FlatSymbolRefAttr": "symbol",
    "Rabbet_AnySchedule": "schedule",
    "Rabbet_AnyTarget": "target",
    "Rabbet_PackingAttr": "packing",
    "Rabbet_TensorMaps": "tensor maps",
    "StrAttr": "string",
    "UnitAttr": "flag",
    "TypeAttr": "dtype",
}


def read_records() -> dict[str, Record]:
    """Every TableGen record, by name."""
    tblgen = Path(llvm.__path__[0], "bin", "llvm-tblgen")
    upstream = Path(next(iter(mlir.__path__)), "include")
    command = [str(tblgen), "--dump-json", f"-I{INCLUDE}", f"-I{upstream}", f"{INCLUDE}/Ops.td"]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    records: dict[str, Record] = json.loads(output)
    return records


def rule_table(owner: Record, records: dict[str, Record]) -> str:
    rules = [records[reference["def"]] for reference in owner["rules"]]
    rows = [f"| `{rule['name']}` | {rule['text']} |" for rule in rules]
    return "\n".join(["| rule | what must hold |", "|---|---|", *rows]) if rows else ""


def signature(op: Record, records: dict[str, Record]) -> str:
    def values(entries: list[Any]) -> str:
        marks = {"Variadic": "...", "Optional": "?"}
        return ", ".join(
            name + "".join(marks.get(base, "") for base in records[kind["def"]]["!superclasses"])
            for kind, name in entries
        )

    def attribute(kind: str, name: str) -> str:
        mark = "?" if records[kind]["isOptional"] else ""
        while kind not in ATTRIBUTE_KINDS:
            kind = records[kind]["baseAttr"]["def"]
        return f"{name}{mark}: {ATTRIBUTE_KINDS[kind]}"

    entries = [entry for entry in op["arguments"]["args"] if entry[1] not in FUNCTION_ATTRIBUTES]
    options = [entry for entry in entries if "Attr" in records[entry[0]["def"]]["!superclasses"]]
    text = f"rabbet.{op['opName']}({values([e for e in entries if e not in options])})"
    if options:
        text += f" {{{', '.join(attribute(kind['def'], name) for kind, name in options)}}}"
    if regions := values(op["regions"]["args"]):
        text += f" regions({regions})"
    return f"{text} -> {results}" if (results := values(op["results"]["args"])) else text


def describe_attribute(attribute: Record, records: dict[str, Record]) -> list[str]:
    rules = [
        f"- `{name}`: {records[field['def']]['summary']}"
        for field, name in attribute["parameters"]["args"]
    ]
    details = textwrap.dedent(attribute["description"]).strip()
    heading = f"### `#rabbet.{attribute['mnemonic']}`"
    return [heading, f"{attribute['summary']}.", details, "\n".join(rules)]


def describe(op: Record, records: dict[str, Record]) -> list[str]:
    details = textwrap.dedent(op["description"]).strip()
    return [
        f"### {op['opName']}",
        f"`{signature(op, records)}`",
        f"{op['summary']}.",
        details,
        rule_table(op, records),
    ]


def render() -> str:
    """The text of the page."""
    records = read_records()
    parts = [INTRODUCTION.strip(), rule_table(records["Rabbet_CommonRules"], records)]
    for file in re.findall(r'include "(.+)"', (INCLUDE / "Ops.td").read_text()):
        source = (INCLUDE / file).read_text()
        names = re.findall(
            r"^def (Rabbet_\w+Op|Rabbet_\w+Attr(?= : Rabbet_(?:Record|Schedule)))\b",
            source,
            re.MULTILINE,
        )
        if names:
            title, *notes = (line[3:] for line in itertools.takewhile(bool, source.splitlines()))
            parts += [f"## {title}", " ".join(notes)]
        for name in names:
            parts += (describe if name.endswith("Op") else describe_attribute)(
                records[name], records
            )
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
