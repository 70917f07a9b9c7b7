"""The structure of PTX text: its functions, scopes, declarations and statements."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from rabbet_runtime.errors import DeviceError


class PtxError(Exception):
    """Invalid or unsupported PTX. Whoever knows the line turns it into a `DeviceError`."""

    def at(self, text: str, line: int) -> DeviceError:
        return DeviceError(f"the simulator cannot load this PTX: {self}\n{quote(text, line)}")


def quote(text: str, line: int) -> str:
    """One line of a module, as errors show it."""
    statement = " ".join(text.split("\n", line)[line - 1].split())
    return f"  PTX line {line}: {statement[:160]}"


class Instruction(NamedTuple):
    line: int
    guard: str | None
    opcode: str
    operands: str


class Label(NamedTuple):
    name: str


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    type: str
    alignment: int
    size: int | None  # None for dynamic shared memory
    initializer: tuple[str, ...] = ()


@dataclass
class Body:
    """What stands between braces."""

    statements: list[Instruction | Label | Body] = field(default_factory=list)
    registers: dict[str, str] = field(default_factory=dict)  # name -> type
    families: dict[str, tuple[str, int]] = field(default_factory=dict)  # %r<9>: type and count
    variables: dict[str, Variable] = field(default_factory=dict)
    labels: set[str] = field(default_factory=set)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Function:
    name: str
    line: int
    is_kernel: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]  # such as maxntid
    body: Body


@dataclass
class Module:
    text: str
    header: dict[str, str] = field(default_factory=dict)  # version, target and address_size
    functions: dict[str, Function] = field(default_factory=dict)
    top: Body = field(default_factory=Body)


_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|weak|extern|common)\s+)*"
_STATEMENT = re.compile(
    rf"""(?P<label>[\w$%]+)\s*:(?:\s*\.branchtargets(?P<table>[^;]*);)?
    | (?:@(?P<guard>!?[\w$%]+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);
    | (?P<brace>[{{}}])
    | \.(?P<key>version|target|address_size)\s+(?P<value>[\w.]+)[^\n]*
    | (?P<ignored>\.(?:loc|file)\s[^\n]*|\.section\s[^}}]*\}}|\.pragma[^;]*;|;)
    | {_LINKAGE}\.(?P<kind>entry|func)\b(?P<signature>[^{{;]*)(?P<ending>[{{;])
    | {_LINKAGE}(?P<declaration>\.[^;]*);
    | (?P<junk>\S+)""",
    re.VERBOSE,
)
_SIGNATURE = re.compile(r"\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(
    r"""\s*\.(?P<space>reg|param|shared|local|global|const)
    (?:\s*\.align\s+(?P<alignment>\d+))?
    \s*\.(?P<type>pred|(?:[busf]|bf)(?P<bits>8|16|32|64)(?:x2)?)
    (?:\s*\.(?:ptr|global|shared|local|const|align\s+\d+))*
    \s+(?P<names>[^=]*?)\s*(?:=(?P<initializer>.*))?""",
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"\s*([\w$%]+)\s*(?:<(\d+)>|((?:\[\d*\])*))\s*")


def parse(text: str) -> Module:
    module = Module(text)
    code = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    open_bodies = [module.top]
    line, position = 1, 0
    try:
        for match in _STATEMENT.finditer(code):
            start = match.start()
            line += code.count("\n", position, start)
            position = start
            if match.lastgroup == "operands" and len(open_bodies) > 1:
                instruction = Instruction(line, *match.group("guard", "opcode", "operands"))
                open_bodies[-1].statements.append(instruction)
            else:
                _add_structure(module, open_bodies, match, line)
        if len(open_bodies) > 1:
            raise PtxError("the text ends inside a function")
    except PtxError as error:
        raise error.at(text, line) from None
    return module


def _add_structure(
    module: Module, open_bodies: list[Body], match: re.Match[str], line: int
) -> None:
    body = open_bodies[-1]
    in_function = body is not module.top
    if match["label"] and in_function:
        _add_label(body, match["label"], match["table"])
    elif match["brace"] == "{" and in_function:
        open_bodies.append(Body())
        body.statements.append(open_bodies[-1])
    elif match["brace"] == "}" and in_function:
        open_bodies.pop()
    elif match["declaration"]:
        _declare(body, match["declaration"])
    elif match["key"]:
        module.header[match["key"]] = match["value"]
    elif match["kind"] and not in_function:
        if match["ending"] == "{":
            function = _function(match["signature"], line, match["kind"] == "entry")
            if module.functions.setdefault(function.name, function) is not function:
                raise PtxError(f"{function.name} is defined twice")
            open_bodies.append(function.body)
    elif not match["ignored"]:
        raise PtxError(f"unexpected '{match[0].split()[0]}'")


def _add_label(body: Body, name: str, table: str | None) -> None:
    if table is not None:
        body.branch_tables[name] = table.replace(",", " ").split()
    elif name in body.labels:
        raise PtxError(f"label {name} is defined twice")
    else:
        body.labels.add(name)
        body.statements.append(Label(name))


def _function(signature: str, line: int, is_kernel: bool) -> Function:
    match = _SIGNATURE.fullmatch(signature)
    if not match:
        raise PtxError("a function needs a name")
    results, name, parameters, rest = match.groups("")
    directives = {
        directive: tuple(int(number) for number in re.findall(r"\d+", numbers))
        for directive, numbers in re.findall(r"\.(\w+)([\d,\s]*)", rest)
    }
    return Function(
        name, line, is_kernel, _parameters(results), _parameters(parameters), directives, Body()
    )


def _parameters(text: str) -> tuple[Variable, ...]:
    declared = Body()
    for declaration in filter(str.strip, text.split(",")):
        _declare(declared, declaration)
    if declared.registers:
        raise PtxError("parameters in registers are not supported")
    return tuple(declared.variables.values())


def _declare(body: Body, text: str) -> None:
    match = _DECLARATION.fullmatch(text)
    if not match:
        raise PtxError("unknown directive")
    for item in match["names"].split(","):
        named = _NAME.fullmatch(item)
        if not named:
            raise PtxError(f"'{item.strip()}' is not a name")
        name, count, dimensions = named.groups("")
        if match["space"] != "reg":
            body.variables[name] = _variable(name, dimensions, match)
        elif count:
            body.families[name] = (match["type"], int(count))
        else:
            body.registers[name] = match["type"]


def _variable(name: str, dimensions: str, declaration: re.Match[str]) -> Variable:
    space, type_ = declaration["space"], declaration["type"]
    element = int(declaration["bits"] or 8) // 8 * (2 if type_.endswith("x2") else 1)
    values = tuple(re.findall(r"[^\s,{}]+", declaration["initializer"] or ""))
    size: int | None = element * math.prod(int(n) for n in re.findall(r"\d+", dimensions))
    if "[]" in dimensions:
        size = None if space == "shared" else element * len(values)
    if values and element * len(values) > (size or 0):
        raise PtxError(f"{name} has more initial values than elements")
    alignment = int(declaration["alignment"] or element)
    if alignment.bit_count() != 1:
        raise PtxError(f"the alignment of {name} is not a power of two")
    return Variable(name, space, type_, alignment, size, values)


def literal_bits(text: str, type_: str = "") -> int:
    """The 64 bits of a number, where an instruction or a variable of `type_` uses it."""
    try:
        if text[:2] in ("0f", "0F"):
            if type_ != "f64":
                return int(text[2:], 16)
            value = struct.unpack(">f", bytes.fromhex(text[2:]))[0]
        elif text[:2] in ("0d", "0D"):
            value = struct.unpack(">d", bytes.fromhex(text[2:]))[0]
        elif "." in text:
            value = float(text)
        else:
            digits = text.removesuffix("U")
            return int(digits, 8 if digits[:1] == "0" and digits.isdigit() else 0) % 2**64
        return int.from_bytes(struct.pack(">d" if type_.endswith("64") else ">f", value))
    except (ValueError, OverflowError, struct.error):
        raise PtxError(f"'{text}' is neither a declared name nor a number") from None
