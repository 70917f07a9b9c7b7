"""Finds attention that is spelled out as two matmuls around a softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.types import element_type
from rabbet_lowering.graph.builder import Builder
from rabbet_lowering.graph.node import Node, Shape
from rabbet_lowering.graph.simplify import Simplify
from rabbet_lowering.graph.traversal import find_nodes, is_of_tiles
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.extent import product

# A kernel keeps a tile of queries and of results close at hand, which needs short rows.
_MAX_HEAD_SIZE = 512
_MAX_OPS_SEARCHED = 10


@register
@dataclass(frozen=True)
class RecognizeAttention(Pass):
    """Turn matmul, scale, mask, softmax and matmul into `rabbet.attention`."""

    name: ClassVar[str] = "rabbet-recognize-attention"
    is_function_pass: ClassVar[bool] = True

    def run(self, module: ir.Module) -> None:
        softmaxes = [x for x in find_nodes(module, {"softmax"}) if not is_of_tiles(x.op)]
        matches = [match for node in softmaxes if (match := _match(node))]
        for match in matches:
            match.output.value.replace_all_uses_with(_build(match).value)
        if matches:
            Simplify().run(module)


@dataclass(frozen=True)
class _Step:
    """One op between the first matmul and the softmax, and which operand carries the scores."""

    node: Node
    position: int = 0

    @property
    def other(self) -> Node:
        """The operand that is not the scores (nor a select's condition)."""
        return self.node.operands[(3 if self.node.kind == "select" else 1) - self.position]


@dataclass(frozen=True)
class _Match:
    scores: Node
    steps: tuple[_Step, ...]
    softmax: Node
    zero_nan_rows: bool
    output: Node


def _match(softmax: Node) -> _Match | None:
    if softmax.integer("axis") != softmax.rank - 1:
        return None
    before, after = _trace_scores(softmax.input, _MAX_OPS_SEARCHED), _trace_weights(softmax)
    if before is None or after is None:
        return None
    (scores, steps), (output, zero_nan_rows) = before, after
    weights = output.input
    if scores.shape[-2:] != weights.shape[-2:] or scores.dtype != weights.dtype:
        return None
    head_sizes = (scores.input.shape[-1], output.shape[-1])
    if not all(isinstance(size, int) and 0 < size <= _MAX_HEAD_SIZE for size in head_sizes):
        return None
    if 0 in scores.shape or not _can_fold_into_bias(steps, scores):
        return None
    # Work must not move into a branch or a loop, or out of one.
    if scores.op.operation.block != output.op.operation.block:
        return None
    return _Match(scores, steps, softmax, zero_nan_rows, output)


def _keeps_rows(node: Node) -> bool:
    """Whether the op leaves each row of numbers as it is, but for its precision."""
    if node.kind == "cast":
        return node.is_float and node.input.is_float and "float32" in (node.dtype, node.input.dtype)
    return node.kind == "reshape" and node.shape[-1:] == node.input.shape[-1:]


def _trace_scores(node: Node, budget: int) -> tuple[Node, tuple[_Step, ...]] | None:
    """Go back from the softmax's input to a matmul, through values that nothing else reads."""
    if node.only_user is None or budget == 0:
        return None
    if node.kind == "matmul":
        return node, ()
    for step in _possible_steps(node):
        if found := _trace_scores(node.operands[step.position], budget - 1):
            return found[0], (*found[1], step)
    return None


def _possible_steps(node: Node) -> list[_Step]:
    match node.kind:
        case "add":
            return [_Step(node, 0), _Step(node, 1)]
        case "sub":
            return [_Step(node, 0)]
        case "mul" | "div":
            steps = [_Step(node, 0), _Step(node, 1)]
            return [step for step in steps if _factor(step) is not None]
        case "select":
            steps = [_Step(node, 1), _Step(node, 2)]
            return [step for step in steps if step.other.splat is not None]
    return [_Step(node)] if _keeps_rows(node) else []


def _factor(step: _Step) -> float | None:
    """What a mul or a div by a constant scalar multiplies by, if that is an ordinary number."""
    value = step.other.splat
    if value is None or not 1e-6 <= value <= 1e6:
        return None
    if step.node.kind == "mul":
        return value
    return 1 / value if step.position == 0 else None


def _can_fold_into_bias(steps: tuple[_Step, ...], scores: Node) -> bool:
    masked = False
    for step in steps:
        kind = step.node.kind
        # The bias has the dtype of the query. A narrower one would round the scores.
        if kind in ("add", "sub", "select") and step.node.dtype != scores.dtype:
            return False
        if kind == "cast" and step.node.dtype not in (scores.dtype, "float32"):
            return False
        if kind in ("mul", "div") and masked:
            return False
        masked |= kind == "select"
    return scores.dtype != "float64" or all(step.node.kind != "cast" for step in steps)


def _trace_weights(softmax: Node) -> tuple[Node, bool] | None:
    """Go on from the softmax to the matmul that weighs the values with it."""
    node, zero_nan_rows = softmax, False
    for _ in range(_MAX_OPS_SEARCHED):
        if cleaned := _nan_to_zero(node):
            node, zero_nan_rows = cleaned, True
        user = node.only_user
        if user is None:
            return None
        if user.kind == "matmul":
            return (user, zero_nan_rows) if user.input == node else None
        if not _keeps_rows(user) or user.dtype not in (softmax.dtype, "float16", "bfloat16"):
            return None
        node = user
    return None


def _nan_to_zero(x: Node) -> Node | None:
    """`select(x != x, 0, x)`, if that is all that reads `x`."""
    users = x.users
    tests = [Node(op.result) for op in users if op.operation.name == "rabbet.compare"]
    if len(users) != 3 or len(tests) != 2 or tests[0] != tests[1]:
        return None
    test, cleaned = tests[0], tests[0].only_user
    if cleaned is None or cleaned.kind != "select":
        return None
    _, on_true, on_false = cleaned.operands
    match test.text("predicate"):
        case "ne" if on_true.splat == 0 and on_false == x:
            return cleaned
        case "eq" if on_false.splat == 0 and on_true == x:
            return cleaned
    return None


@dataclass(frozen=True)
class _Scores:
    """The scores so far are `select(mask, scale * query @ key.T, fill) + bias`."""

    scale: float = 1.0
    bias: Node | None = None
    mask: Node | None = None
    fill: float = -math.inf


def _build(match: _Match) -> Node:
    b = Builder(match.output.op)
    parts = (match.scores, match.softmax, match.output)
    b.location = ir.Location.fused([part.op.location for part in parts])
    shape = _heads_shape(match)

    scores = _Scores()
    masks = [step for step in match.steps if step.node.kind in ("add", "sub", "select")]
    # The op applies its causal mask last, so nothing may have touched the hidden scores since.
    causal_offset = _causal_offset(masks[-1], shape) if masks else None
    for step in match.steps:
        if causal_offset is None or step is not masks[-1]:
            scores = _after(b, step, scores, shape)
    query, query_scale = _unscaled(b, match.scores.input)
    keys, key_scale = _unscaled(b, match.scores.operands[1])

    def heads(x: Node, batch: Shape) -> Node:
        return b.reshape(b.broadcast(x, batch[:-2] + x.shape[-2:]), shape[:2] + x.shape[-2:])

    values = heads(match.output.operands[1], match.output.shape)
    result = b.create(
        rabbet.AttentionOp,
        heads(query, match.scores.shape),
        b.swap_last_axes(heads(keys, match.scores.shape)),
        values,
        [x for x in (scores.bias, scores.mask) if x],
        scale=scores.scale * query_scale * key_scale,
        causal_offset=causal_offset,
        zero_masked_rows=match.zero_nan_rows,
        zero_nan_rows=match.zero_nan_rows or None,
        fill=None if scores.fill == -math.inf else scores.fill,
    )
    if causal_offset is not None:
        result = _with_unseen_values(b, result, values, causal_offset)
    return b.reshape(result, match.output.shape)


def _with_unseen_values(b: Builder, result: Node, values: Node, causal_offset: int) -> Node:
    """The op skips the values that a query does not see. A matmul takes 0 times each."""

    def positions(x: Node) -> Node:
        steps = b.create(rabbet.IotaOp, size=x.shape[2], dtype=element_type("int32"))
        return b.broadcast(b.reshape(steps, (x.shape[2], 1)), x.shape)

    is_finite = b.compare("lt", b.apply("abs", values), b.full_like(values, math.inf))
    offset = b.full(values.shape, causal_offset, "int32")
    first_to_see = b.apply("sub", positions(values), offset)
    blind = b.apply("select", is_finite, b.full_like(offset, 0), first_to_see)
    blind = b.create(rabbet.ReduceOp, blind, kind="max", axes=[2])
    blind = b.broadcast(b.reshape(blind, (*result.shape[:2], 1, result.shape[3])), result.shape)
    is_spoilt = b.compare("lt", positions(result), blind)
    return b.apply("select", is_spoilt, b.full_like(result, math.nan), result)


def _heads_shape(match: _Match) -> Shape:
    """The scores as [B, H, M, N], split as the mask is if that has four axes."""
    rows = match.scores.shape[-2:]
    for node in (*(step.node for step in match.steps), match.scores):
        if node.rank == 4 and node.shape[-2:] == rows:
            return node.shape
    batch = match.scores.shape[:-2]
    return (product(batch[:1]), product(batch[1:]), *rows)


def _after(b: Builder, step: _Step, scores: _Scores, shape: Shape) -> _Scores:
    kind, bias = step.node.kind, scores.bias
    if kind in ("mul", "div"):
        factor = _factor(step)
        assert factor is not None
        bias = bias and b.apply("mul", bias, b.full_like(bias, factor))
        return replace(scores, scale=scores.scale * factor, bias=bias)
    if kind in ("add", "sub"):
        term = b.reshape(step.other, shape)
        term = b.apply("neg", term) if kind == "sub" else term
        return replace(scores, bias=b.apply("add", bias, term) if bias else term)
    return _selected(b, step, scores, shape) if kind == "select" else scores


def _selected(b: Builder, select: _Step, scores: _Scores, shape: Shape) -> _Scores:
    visible, other = b.reshape(select.node.input, shape), b.reshape(select.other, shape)
    visible = visible if select.position == 1 else b.apply("not", visible)
    bias, fill, zeros = scores.bias, select.other.splat, b.full_like(other, 0)
    assert fill is not None
    if scores.mask is None or fill == scores.fill:
        bias = bias and b.apply("select", visible, bias, zeros)
    else:  # The op has one fill, so the bias brings both.
        earlier = b.apply("select", scores.mask, zeros, b.full_like(other, scores.fill))
        earlier = b.apply("add", earlier, bias) if bias else earlier
        bias, fill = b.apply("select", visible, earlier, other), 0.0
    mask = b.apply("and", scores.mask, visible) if scores.mask else visible
    return _Scores(scores.scale, bias, mask, fill)


def _causal_offset(select: _Step, shape: Shape) -> int | None:
    """The offset of a constant triangular mask that hides scores behind minus infinity."""
    mask = select.node.input.unbroadcast.array
    if select.node.kind != "select" or mask is None or select.other.splat != -math.inf:
        return None
    if mask.shape[-2:] != shape[-2:] or mask.size != product(shape[-2:]):
        return None
    visible = mask.reshape(mask.shape[-2:]) == (select.position == 1)
    rows, columns = visible.shape
    offset = int(visible[0].sum()) - 1
    return offset if (visible == np.tri(rows, columns, offset, dtype=bool)).all() else None


def _unscaled(b: Builder, x: Node, budget: int = _MAX_OPS_SEARCHED) -> tuple[Node, float]:
    """Take a constant factor out of a query or a key, from under its views if need be."""
    if x.kind in ("mul", "div"):
        for step in _possible_steps(x):
            return x.operands[step.position], _factor(step) or 1.0
    elif x.kind in ("reshape", "transpose", "broadcast") and budget > 0:
        source, factor = _unscaled(b, x.input, budget - 1)
        if source != x.input:
            return b.rebuild(x, source), factor
    return x, 1.0
