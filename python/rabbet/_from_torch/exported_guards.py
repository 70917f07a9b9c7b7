"""What `torch.export` assumed of the dynamic sizes as it traced, as checks on each call.

The program is right only where these hold. It keeps them as Python, such as
`L['x'].size()[0] % 2 == 0`.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from rabbet._frontend.sizes import Sizes
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, maximum, minimum

_ARITHMETIC: dict[object, Callable[[Any, Any], Extent]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    "min": minimum,
    "max": maximum,
}
# From the difference of a comparison's sides, a number that is positive just if it is false.
_EXCESS: dict[type, Callable[[Extent], Extent]] = {
    ast.LtE: lambda d: d,
    ast.Lt: lambda d: d + 1,
    ast.GtE: lambda d: -d,
    ast.Gt: lambda d: 1 - d,
    ast.Eq: lambda d: maximum(d, -d),
    ast.NotEq: lambda d: 1 - maximum(d, -d),
}


def require_guard(sizes: Sizes, guard: str, lookup: Callable[[str], Extent | None]) -> None:
    """Have each call check `guard`. `lookup` gives the extent that a piece of its text names."""

    def refusal() -> UnsupportedError:
        return UnsupportedError(
            f"the exported program holds only where {guard}, which Rabbet cannot check: "
            "export it with those dimensions fixed"
        )

    def extent(node: ast.expr) -> Extent:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.UnaryOp(op=ast.USub()):
                return -extent(node.operand)
            case ast.BinOp(op=ast.Pow(), right=ast.Constant(value=int(power))) if power > 0:
                return reduce(operator.mul, [extent(node.left)] * power)
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                return _ARITHMETIC[type(node.op)](extent(node.left), extent(node.right))
            case ast.Call(func=ast.Name(id=name)) if name in _ARITHMETIC:
                return reduce(_ARITHMETIC[name], map(extent, node.args))
        if (found := lookup(ast.unparse(node))) is None:
            raise refusal()
        return found

    def excess(node: ast.expr) -> Extent:
        match node:
            case ast.Compare(ops=[relation], comparators=[right]) if type(relation) in _EXCESS:
                return _EXCESS[type(relation)](extent(node.left) - extent(right))
            case ast.BoolOp():
                either = minimum if isinstance(node.op, ast.Or) else maximum
                return reduce(either, map(excess, node.values))
            case ast.UnaryOp(op=ast.Not()):
                return 1 - excess(node.operand)
        raise refusal()

    what = f"it was traced where {guard}"
    match tree := ast.parse(guard, mode="eval").body:
        case ast.Compare(ops=[ast.Eq() | ast.LtE() as relation], comparators=[right]):
            is_equality = isinstance(relation, ast.Eq)
            sizes.require(extent(tree.left), "==" if is_equality else "<=", extent(right), what)
        case _:
            sizes.require(excess(tree), "<=", 0, what)
