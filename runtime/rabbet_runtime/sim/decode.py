"""Decoding a kernel for the core, with the device functions that it calls inlined.

Every operand becomes a slot of the register file: numbers, addresses of variables and labels are
slots that hold a constant.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from rabbet_runtime.memory import align
from rabbet_runtime.sim.core import BASES, SPECIAL_REGISTERS, Form
from rabbet_runtime.sim.forms import choose
from rabbet_runtime.sim.syntax import (
    Body,
    Function,
    Instruction,
    Label,
    Module,
    PtxError,
    Variable,
    literal_bits,
)
from rabbet_runtime.sim.target import Target

_MAX_NESTING = 64  # of scopes and calls together
_PREDICATED_SOURCE = 2  # a bit of cp.async's variant
_HAS_STRUCTURE = re.compile(r"[\[{|!]").search
_TOKEN = re.compile(r"\[\s*([\w$%]+)\s*(?:\+\s*|(?=-))?(-?\w+)?|([{}|])|([^\s,\[\]{}|]+)")
_FLOAT_LITERAL = re.compile(r"(?<![\w$%])(?:0[fFdD]\w+|-?\d+\.\d*(?:[eE][-+]?\d+)?)")
_CALL = re.compile(r"\s*(?:\(([^)]*)\)\s*,)?\s*([\w$]+)\s*(?:,\s*\(([^)]*)\))?\s*")
_SHAPE_MARKS = {"{": "<", "}": ">", "|": "|"}


@dataclass
class Decoded:
    """A kernel as the core takes it, and the memory that it needs."""

    forms: list[Form] = field(default_factory=list)
    words: list[int] = field(default_factory=list)  # form, line, guard, count, operands...
    lines: list[int] = field(default_factory=list)  # one for each instruction
    constants: dict[int, int] = field(default_factory=dict)  # by slot
    wide: list[bool] = field(default_factory=lambda: [False] * len(SPECIAL_REGISTERS))
    loops: dict[int, int] = field(default_factory=dict)  # first instruction -> last
    parameters: list[tuple[int, int]] = field(default_factory=list)  # offset and size
    sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(BASES, 0))  # by space
    dynamic_shared_offset: int = 0


def decode(module: Module, kernel: Function, target: Target, symbols: Mapping[str, int]) -> Decoded:
    """`symbols` has the addresses of the module's global and constant variables."""
    decoder = _Decoder(module, target, symbols)
    try:
        return decoder.kernel(kernel)
    except PtxError as error:
        raise error.at(module.text, decoder.line) from None


class _Scope(dict[str, int]):
    """The slots of the names that a body uses, each made on first use."""

    def __init__(self, decoder: _Decoder, body: Body, parent: _Scope | None) -> None:
        self.decoder, self.body, self.parent = decoder, body, parent

    def __missing__(self, name: str) -> int:
        body, decoder = self.body, self.decoder
        family = name.rstrip("0123456789")
        type_, count = body.families.get(family, ("", 0))
        if count and family != name and int(name[len(family) :]) < count:
            slot = decoder.register(type_)
        elif name in body.registers:
            slot = decoder.register(body.registers[name])
        elif name in body.labels:
            slot = decoder.label()
        elif name in body.variables:
            slot = decoder.variable(body.variables[name])
        elif self.parent is not None:
            slot = self.parent[name]
        else:
            slot = decoder.constant(literal_bits(name))
        self[name] = slot
        return slot

    def branch_table(self, name: str) -> list[str]:
        if name in self.body.branch_tables:
            return self.body.branch_tables[name]
        if self.parent is None:
            raise PtxError(f"there is no table of branch targets named {name}")
        return self.parent.branch_table(name)


class _Decoder:
    def __init__(self, module: Module, target: Target, symbols: Mapping[str, int]) -> None:
        self.module, self.target, self.symbols = module, target, symbols
        self.result = Decoded()
        self.line = 1
        self.top = _Scope(self, module.top, None)
        self.top.update({name: slot for slot, name in enumerate(SPECIAL_REGISTERS)})
        self.top["WARP_SZ"] = self.constant(32)
        self.known_forms: dict[tuple[str, str], tuple[int, int | None]] = {}
        self.labels: set[int] = set()
        self.predicates: set[int] = set()
        self.dynamic_shared: dict[int, int] = {}  # slot -> alignment
        self.returns: dict[str, int] = {}  # each function being inlined -> the label after it
        self.nesting = 0

    def kernel(self, kernel: Function) -> Decoded:
        result = self.result
        self.line = kernel.line
        scope = _Scope(self, kernel.body, self.top)
        for parameter in kernel.parameters:
            address = self.place(parameter, "param")
            scope[parameter.name] = self.constant(address)
            result.parameters.append((address - BASES["param"], parameter.size or 0))
        self.body(scope)
        self.emit("exit", "", 0, [])

        alignment = max(16, *self.dynamic_shared.values(), 1)
        result.dynamic_shared_offset = align(result.sizes["shared"], alignment)
        for slot in self.dynamic_shared:
            result.constants[slot] = BASES["shared"] + result.dynamic_shared_offset
        return result

    # Slots

    def register(self, type_: str) -> int:
        slot = len(self.result.wide)
        self.result.wide.append(type_.endswith("64"))
        if type_ == "pred":
            self.predicates.add(slot)
        return slot

    def constant(self, value: int) -> int:
        slot = self.register("b64")
        self.result.constants[slot] = value
        return slot

    def label(self) -> int:
        slot = self.register("b32")
        self.labels.add(slot)
        return slot

    def place(self, variable: Variable, space: str) -> int:
        offset = align(self.result.sizes[space], variable.alignment)
        self.result.sizes[space] = offset + (variable.size or 0)
        return BASES[space] + offset

    def variable(self, variable: Variable) -> int:
        if variable.space in ("global", "const"):
            if variable is not self.module.top.variables.get(variable.name):
                raise PtxError(f"{variable.name} must be declared outside functions")
            return self.constant(self.symbols[variable.name])
        if variable.size is None:
            slot = self.constant(0)
            self.dynamic_shared[slot] = variable.alignment
            return slot
        # What is passed to and from device functions lives in local memory.
        return self.constant(self.place(variable, variable.space.replace("param", "local")))

    # Statements

    def body(self, scope: _Scope) -> None:
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            raise PtxError(f"scopes and calls nest more than {_MAX_NESTING} deep")
        for statement in scope.body.statements:
            if isinstance(statement, Instruction):
                self.instruction(scope, statement)
            elif isinstance(statement, Label):
                self.result.constants[scope[statement.name]] = len(self.result.lines)
            else:
                self.body(_Scope(self, statement, scope))
        self.nesting -= 1

    def instruction(self, scope: _Scope, instruction: Instruction) -> None:
        self.line, predicate, opcode, operands = instruction
        guard = 0
        if predicate:
            guard = -scope[predicate[1:]] if predicate[0] == "!" else scope[predicate]
        if opcode[:3] in ("bra", "brx", "ret", "cal"):
            self.transfer(scope, opcode, guard, operands)
            return
        if "0d" in operands or "0D" in operands or "." in operands or "f64" in opcode:
            operands = _with_typed_literals(operands, opcode.rpartition(".")[2])
        if _HAS_STRUCTURE(operands):
            shape, slots = self.structured_operands(scope, operands)
        else:
            names = operands.replace(",", " ").split()
            shape, slots = "r" * len(names), [scope[name] for name in names]
        self.emit(opcode, shape, guard, slots)
        if opcode.startswith("cp.async.c") and slots and slots[-1] in self.predicates:
            self.mark_predicated_source(len(slots))

    def structured_operands(self, scope: _Scope, operands: str) -> tuple[str, list[int]]:
        shape = ""
        slots: list[int] = []
        for base, offset, mark, name in _TOKEN.findall(operands):
            if base:
                shape += "a"
                slots += (scope[base], scope[offset or "0"])
            elif mark:
                shape += _SHAPE_MARKS[mark]
            else:
                shape += "r"
                slots.append(self.complement(scope[name[1:]]) if name[0] == "!" else scope[name])
        return shape, slots

    def complement(self, predicate: int) -> int:
        slot = self.register("pred")
        self.emit("not.pred", "rr", 0, [slot, predicate])
        return slot

    def mark_predicated_source(self, count: int) -> None:
        """Only its register's type tells cp.async's `ignore-src` from its `src-size`."""
        forms, words = self.result.forms, self.result.words
        form = Form.from_buffer_copy(forms[words[-count - 4]])
        form.variant |= _PREDICATED_SOURCE
        words[-count - 4] = len(forms)
        forms.append(form)

    def emit(self, opcode: str, shape: str, guard: int, slots: list[int]) -> None:
        result = self.result
        known = self.known_forms.get((opcode, shape))
        if known is None:
            choice = choose(opcode, shape, self.target)
            known = self.known_forms[opcode, shape] = (len(result.forms), choice.sink)
            result.forms.append(choice.form)
        form, sink = known
        if sink is not None:
            slots.insert(sink, 0)
        result.words += (form, self.line, guard, len(slots), *slots)
        result.lines.append(self.line)

    # Control transfers

    def transfer(self, scope: _Scope, opcode: str, guard: int, operands: str) -> None:
        names = operands.replace(",", " ").split()
        if opcode in ("call", "call.uni"):
            self.call(scope, guard, operands)
        elif opcode in ("ret", "ret.uni") and self.returns:
            self.emit("bra", "r", guard, [next(reversed(self.returns.values()))])
        elif opcode in ("ret", "ret.uni"):
            self.emit("exit", "", guard, [])
        else:
            indexed = opcode.startswith("brx") and len(names) == 2
            if indexed:
                names[1:] = scope.branch_table(names[1])
            slots = [scope[name] for name in names]
            self.emit(opcode, "r" * len(slots), guard, slots)
            for label in slots[opcode.startswith("brx") :]:
                if label not in self.labels:
                    raise PtxError("a branch must name a label")
                if label in self.result.constants:
                    self.result.loops[self.result.constants[label]] = len(self.result.lines) - 1

    def call(self, scope: _Scope, guard: int, operands: str) -> None:
        match = _CALL.fullmatch(operands)
        if not match:
            raise PtxError("indirect calls are not supported")
        results, name, arguments = match.groups("")
        callee = self.module.functions.get(name)
        if callee is None or callee.is_kernel:
            raise PtxError(f"the module defines no device function {name}")
        if name in self.returns:
            raise PtxError(f"{name} is recursive, which is not supported")
        actual = f"{results} {arguments}".replace(",", " ").split()
        formal = callee.results + callee.parameters
        if len(actual) != len(formal):
            raise PtxError(f"the call does not match the signature of {name}")

        inner = _Scope(self, callee.body, self.top)
        for parameter, argument in zip(formal, actual, strict=True):
            inner[parameter.name] = scope[argument]
        end = self.returns[name] = self.label()
        if guard:
            self.emit("bra", "r", -guard, [end])
        self.body(inner)
        self.result.constants[end] = len(self.result.lines)
        del self.returns[name]


def _with_typed_literals(operands: str, type_: str) -> str:
    """A floating-point literal takes the width of the instruction that uses it."""
    return _FLOAT_LITERAL.sub(lambda literal: str(literal_bits(literal[0], type_)), operands)
