"""Calls to a library of scalar functions, such as libm."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from mlir import ir
from mlir.dialects import func

from rabbet_lowering.emit.scalar import Val, create, from_lanes, unify

_Signature: TypeAlias = tuple[str, str, str]  # an op's name, operand element and result element


def library_calls(
    code: ir.Block, functions: Mapping[tuple[str, str], str]
) -> dict[_Signature, Callable[..., Val]]:
    """For each (op, element), code that calls the named function once for each lane.

    A function is declared at the start of `code` when it is first called.
    """

    def caller(name: str) -> Callable[..., Val]:
        def call(*operands: Val) -> Val:
            if name not in ir.SymbolTable(code.owner):
                types = [operand.ir.type for operand in operands]
                start = ir.InsertionPoint.at_block_begin(code)
                func.FuncOp(name, (types, types[:1]), visibility="private", ip=start)
            callee = ir.FlatSymbolRefAttr.get(name)
            return create("func.call", [x.ir for x in operands], operands[0].element, callee=callee)

        def by_lane(*operands: Val) -> Val:
            vectors = unify(*operands)
            return from_lanes(
                [call(*(v.lane(i) for v in vectors)) for i in range(vectors[0].lanes)]
            )

        return by_lane

    return {(op, element, element): caller(name) for (op, element), name in functions.items()}
