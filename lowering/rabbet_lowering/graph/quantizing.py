"""The two passes that round floats to small integers, where they are asked to or allowed to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.graph.block_rounding import BLOCK, rounded_in_blocks
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import ELEMENTWISE, MOVES, VIEWS, Node
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.traversal import find_nodes
from rabbet_lowering.passes import Pass, register

Weights = Literal["int8", "int4"]

_LARGE = 1 << 14  # elements
_MOST_STEPS = 8  # from a constant to its reader, or from a product to an output


@register
@dataclass(frozen=True)
class QuantizeWeights(Pass):
    """Store the large constants of contractions and lookups in 8 or 4 bits, in blocks of 32.

    Under "int4", these keep 8 bits: a table that is also a weight, one whose product or rows are
    an output, and a convolution's. A constant stays as it is if it has any other reader, a value
    that is not finite, or not one whole block; so does a table whose rows scale another tensor,
    as a rotary embedding's do. Each matmul with such a weight gets `may_round_lhs`.
    """

    name: ClassVar[str] = "rabbet-quantize-weights"
    is_function_pass: ClassVar[bool] = True
    weights: Weights = "int8"

    def run(self, module: ir.Module) -> None:
        if True in [self._quantize(constant) for constant in find_nodes(module, {"constant"})]:
            Simplify().run(module)

    def _quantize(self, constant: Node) -> bool:
        array, is_narrow = constant.array, constant.dtype.startswith("float8")
        if array is None or array.size < _LARGE or not constant.is_float or is_narrow:
            return False
        uses = list(_uses(constant, tuple(range(constant.rank))))
        if not uses or None in uses or len({use.axis for use in uses if use}) > 1:
            return False
        readers, axis = [use.reader for use in uses if use], next(use.axis for use in uses if use)
        kinds = {reader.kind for reader in readers}
        if array.shape[axis] < BLOCK or (kinds == {"gather"} and any(map(_is_factor, readers))):
            return False
        is_head = any(map(_is_output, readers))
        bits = 8 if self.weights == "int8" or "conv" in kinds or len(kinds) > 1 or is_head else 4
        if (parts := rounded_in_blocks(array, axis, bits)) is None:
            return False
        b = Builder(constant.op)
        values, scale, *zero = map(b.constant, parts)
        weight = b.create(rabbet.DequantizeOp, values, scale, zero, block=BLOCK)
        # Halves that are only stored as such are not rounded to halves again.
        for cast in (user for op in constant.users if (user := Node(op.result)).kind == "cast"):
            cast.value.replace_all_uses_with(b.cast(weight, cast.dtype).value)
        constant.value.replace_all_uses_with(b.cast(weight, constant.dtype).value)
        for matmul in (reader for reader in readers if reader.kind == "matmul"):
            matmul.op.attributes["may_round_lhs"] = ir.BoolAttr.get(True)
        return True


class _Use(NamedTuple):
    reader: Node
    axis: int  # of the constant, along which blocks should run


def _uses(x: Node, axes: tuple[int, ...], steps: int = _MOST_STEPS) -> Iterator[_Use | None]:
    """None stands for a reader that is neither kind. `axes` are the constant's, in x's order."""
    for use in x.value.uses:
        if len(use.owner.results) != 1 or not steps:
            yield None
            continue
        user, position = Node(use.owner.result), use.operand_number
        if user.kind == "transpose":
            order = tuple(axes[axis] for axis in user.integers("permutation"))
            yield from _uses(user, order, steps - 1)
        elif user.kind == "cast" and user.is_float:
            yield from _uses(user, axes, steps - 1)
        elif (user.kind, position) in (("matmul", 1), ("conv", 1)):
            yield _Use(user, axes[-2 if user.kind == "matmul" else 1])
        else:
            is_table = (user.kind, position) == ("gather", 0) and len(user.operands) == 2
            is_of_rows = is_table and x.rank > 1 and user.integer("batch_dims") == 0
            yield _Use(user, axes[-1]) if is_of_rows else None


def _is_output(x: Node, steps: int = _MOST_STEPS) -> bool:
    """Whether no later layer stands between `x` and the caller."""
    for op in x.users:
        kind = op.operation.name.removeprefix("rabbet.")
        if kind in ("func.return", "arg_reduce", "sort"):
            return True
        is_passed_on = kind in ELEMENTWISE | VIEWS | {"softmax"}
        if steps and is_passed_on and _is_output(Node(op.result), steps - 1):
            return True
    return False


def _is_factor(x: Node, steps: int = _MOST_STEPS) -> bool:
    """Whether the elements of `x`, wherever they are moved, multiply what is not a constant."""
    for user in (Node(op.result) for op in x.users if len(op.results) == 1):
        if user.kind == "mul" and all(y.unbroadcast.kind != "constant" for y in user.operands):
            return True
        is_passed_on = user.kind in MOVES | {"concat", "cast", "neg", "mul"}
        if steps and is_passed_on and _is_factor(user, steps - 1):
            return True
    return False


@register
@dataclass(frozen=True)
class RoundActivations(Pass):
    """Round the left operand of each matmul that has `may_round_lhs` to 8 bits, in blocks of 32.

    A CPU then multiplies integers. It is done only where the right operand is a quantised constant.
    """

    name: ClassVar[str] = "rabbet-round-activations"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        matmuls = [x for x in find_nodes(module, {"matmul"}) if "may_round_lhs" in x.op.attributes]
        if True in [_round_lhs(matmul) for matmul in matmuls]:
            Simplify().run(module)


def _round_lhs(matmul: Node) -> bool:
    lhs, rhs = matmul.operands
    weight = rhs.input if rhs.kind == "cast" else rhs
    *rows, depth = lhs.shape
    is_quantised = weight.kind == "dequantize" and weight.input.through_moves.kind == "constant"
    is_wanted = matmul.flag("may_round_lhs") and matmul.dtype != "float64"
    if not (is_wanted and is_quantised and weight.is_float) or depth % BLOCK or 0 in lhs.shape:
        return False
    b = Builder(matmul.op)
    blocks = b.reshape(b.cast(lhs, "float32"), (*rows, depth // BLOCK, BLOCK))
    peak = b.create(rabbet.ReduceOp, b.apply("abs", blocks), kind="max", axes=[blocks.rank - 1])
    scale = b.apply("mul", peak, b.full_like(peak, float(np.float32(1 / 127))))
    each = b.reshape(scale, (*scale.shape, 1))
    values = b.create(rabbet.QuantizeOp, blocks, each, b.full(each.shape, 0, "int8"))
    rounded = b.create(rabbet.DequantizeOp, b.reshape(values, lhs.shape), scale, [], block=BLOCK)
    product = b.cast(b.apply("matmul", rounded, weight), matmul.dtype)
    matmul.value.replace_all_uses_with(product.value)
    return True
