"""16-bit floats on CPUs that have no instructions for them.

LLVM would call a support library to convert such a value, and even to move one. So conversions are
spelled out in integer arithmetic, and the finished kernel carries the values as `i16`.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from rabbet_dialect.types import numpy_dtype
from rabbet_lowering.cpu.machine import Machine
from rabbet_lowering.emit.functions import BFLOAT16_CONVERSIONS
from rabbet_lowering.emit.scalar import Val, constant, ir_type
from rabbet_lowering.emit.small_floats import FLOAT8_CONVERSIONS, FLOAT16_CONVERSIONS
from rabbet_lowering.kernel.tensor import nested_operations


def emulated_halves(machine: Machine) -> set[str]:
    return {"bf16"} if {"f16c", "neon"} & set(machine.features) else {"bf16", "f16"}


def conversions(machine: Machine) -> dict[tuple[str, str, str], Callable[..., Val]]:
    float16 = FLOAT16_CONVERSIONS if "f16" in emulated_halves(machine) else {}
    return {**BFLOAT16_CONVERSIONS, **FLOAT8_CONVERSIONS, **float16}


def carry_as_integers(body: ir.Block, halves: set[str]) -> None:
    """Retype every value of these elements as `i16`. Their conversions are already expanded."""
    values: set[ir.Value] = set(body.arguments)
    for op in list(nested_operations(body, values)):
        if op.name == "arith.constant" and (old := Val.of(op.result)).element in halves:
            with ir.InsertionPoint(op):
                pattern = _bit_pattern(op.attributes["value"], old.element)
                op.result.replace_all_uses_with(constant(pattern, "i16", old.lanes).ir)
            values.remove(op.result)
            op.erase()
    for value in values:
        match value.type:
            case ir.VectorType(shape=shape, element_type=element) if str(element) in halves:
                value.set_type(ir.VectorType.get(shape, ir_type("i16")))
            case ir.MemRefType(shape=shape, element_type=element) if str(element) in halves:
                value.set_type(ir.MemRefType.get(shape, ir_type("i16")))
            case ir.FloatType() as element if str(element) in halves:
                value.set_type(ir_type("i16"))


def _bit_pattern(value: ir.Attribute, element: str) -> int:
    scalar = value.get_splat_value() if isinstance(value, ir.DenseElementsAttr) else value
    return int(numpy_dtype(ir_type(element)).type(ir.FloatAttr(scalar).value).view("uint16"))
