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

ATTRIBUTE_KINDS = {
    "AnyAttr": "elements",
    "BoolAttr": "bool",
    "DenseI64ArrayAttr": "integers",
    "F64Attr": "float",
    "I64Attr": "integer",
    "Rabbet_ExtentAttr": "extent",
    "Rabbet_ShapeAttr": "extents",
    "StrAttr": "string",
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
    def values(field: str) -> str:
        marks = {"Variadic": "...", "Optional": "?"}
        return ", ".join(
            name + "".join(marks.get(base, "") for base in records[kind["def"]]["!superclasses"])
            for kind, name in op[field]["args"]
        )

    def attribute(kind: str, name: str) -> str:
        if base := records[kind]["baseAttr"]:
            return f"{name}?: {ATTRIBUTE_KINDS[base['def']]}"
        return f"{name}: {ATTRIBUTE_KINDS[kind]}"

    text = f"rabbet.{op['opName']}({values('inputs')})"
    if options := [attribute(kind["def"], name) for kind, name in op["options"]["args"]]:
        text += f" {{{', '.join(options)}}}"
    if regions := values("regions"):
        text += f" regions({regions})"
    return f"{text} -> {results}" if (results := values("results")) else text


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
        names = re.findall(r"^def (Rabbet_\w+Op) ", source, re.MULTILINE)
        if names:
            title, *notes = (line[3:] for line in itertools.takewhile(bool, source.splitlines()))
            parts += [f"## {title}", " ".join(notes)]
        for name in names:
            parts += describe(records[name], records)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
