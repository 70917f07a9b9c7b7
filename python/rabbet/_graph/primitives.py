"""One thin function per op of the dialect: nothing is broadcast, converted or normalised."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph.builder import emit, known, operation
from rabbet._graph.dtypes import as_dtype, name_of
from rabbet._graph.graph import Graph
from rabbet._graph.shapes import ExtentLike, ShapeLike, as_integer
from rabbet._graph.tensor import Tensor
from rabbet_dialect import rabbet
from rabbet_dialect.types import element_type


def _element(dtype: DTypeLike) -> ir.Type:
    return element_type(name_of(as_dtype(dtype)))


def _integers(**attributes: Sequence[int]) -> dict[str, tuple[int, ...]]:
    return {
        name: tuple(as_integer(value, f"each of {name}") for value in values)
        for name, values in attributes.items()
    }


def _unary(name: str, op_class: type[ir.OpView]) -> Callable[[Tensor], Tensor]:
    def build(input: Tensor) -> Tensor:
        return emit(op_class, input)[0]

    build.__name__ = build.__qualname__ = name
    return operation(build)


def _binary(name: str, op_class: type[ir.OpView]) -> Callable[[Tensor, Tensor], Tensor]:
    def build(lhs: Tensor, rhs: Tensor) -> Tensor:
        return emit(op_class, lhs, rhs)[0]

    build.__name__ = build.__qualname__ = name
    return operation(build)


neg = _unary("neg", rabbet.NegOp)
abs = _unary("abs", rabbet.AbsOp)
not_ = _unary("not", rabbet.NotOp)
exp = _unary("exp", rabbet.ExpOp)
expm1 = _unary("expm1", rabbet.Expm1Op)
log = _unary("log", rabbet.LogOp)
log1p = _unary("log1p", rabbet.Log1pOp)
sqrt = _unary("sqrt", rabbet.SqrtOp)
tanh = _unary("tanh", rabbet.TanhOp)
erf = _unary("erf", rabbet.ErfOp)
sin = _unary("sin", rabbet.SinOp)
cos = _unary("cos", rabbet.CosOp)
floor = _unary("floor", rabbet.FloorOp)
round = _unary("round", rabbet.RoundOp)

add = _binary("add", rabbet.AddOp)
sub = _binary("sub", rabbet.SubOp)
mul = _binary("mul", rabbet.MulOp)
div = _binary("div", rabbet.DivOp)
rem = _binary("rem", rabbet.RemOp)
pow = _binary("pow", rabbet.PowOp)
max = _binary("max", rabbet.MaxOp)
min = _binary("min", rabbet.MinOp)
atan2 = _binary("atan2", rabbet.Atan2Op)
and_ = _binary("and", rabbet.AndOp)
or_ = _binary("or", rabbet.OrOp)
xor = _binary("xor", rabbet.XorOp)
shift_left = _binary("shift_left", rabbet.ShiftLeftOp)
shift_right = _binary("shift_right", rabbet.ShiftRightOp)


@operation
def matmul(lhs: Tensor, rhs: Tensor, may_round_lhs: bool = False) -> Tensor:
    return emit(rabbet.MatmulOp, lhs, rhs, may_round_lhs=may_round_lhs or None)[0]


@operation
def compare(lhs: Tensor, rhs: Tensor, predicate: str) -> Tensor:
    return emit(rabbet.CompareOp, lhs, rhs, predicate=predicate)[0]


@operation
def select(condition: Tensor, on_true: Tensor, on_false: Tensor) -> Tensor:
    return emit(rabbet.SelectOp, condition, on_true, on_false)[0]


@operation
def cast(input: Tensor, dtype: DTypeLike) -> Tensor:
    return emit(rabbet.CastOp, input, dtype=_element(dtype))[0]


@operation
def bitcast(input: Tensor, dtype: DTypeLike) -> Tensor:
    return emit(rabbet.BitcastOp, input, dtype=_element(dtype))[0]


@operation
def dequantize(
    input: Tensor, scale: Tensor, zero: Tensor | None = None, block: int | None = None
) -> Tensor:
    return emit(rabbet.DequantizeOp, input, scale, [] if zero is None else [zero], block=block)[0]


@operation
def quantize(input: Tensor, scale: Tensor, zero: Tensor, block: int | None = None) -> Tensor:
    return emit(rabbet.QuantizeOp, input, scale, zero, block=block)[0]


@operation
def broadcast(input: Tensor, shape: ShapeLike) -> Tensor:
    return emit(rabbet.BroadcastOp, input, shape=known(shape))[0]


@operation
def reshape(input: Tensor, shape: ShapeLike) -> Tensor:
    return emit(rabbet.ReshapeOp, input, shape=known(shape))[0]


@operation
def transpose(input: Tensor, permutation: Sequence[int]) -> Tensor:
    return emit(rabbet.TransposeOp, input, **_integers(permutation=permutation))[0]


@operation
def reverse(input: Tensor, axes: Sequence[int]) -> Tensor:
    return emit(rabbet.ReverseOp, input, **_integers(axes=axes))[0]


@operation
def slice(input: Tensor, starts: ShapeLike, sizes: ShapeLike, strides: Sequence[int]) -> Tensor:
    steps = _integers(strides=strides)
    return emit(rabbet.SliceOp, input, starts=known(starts), sizes=known(sizes), **steps)[0]


@operation
def pad(
    input: Tensor, value: Tensor, low: ShapeLike, high: ShapeLike, interior: Sequence[int]
) -> Tensor:
    gaps = _integers(interior=interior)
    return emit(rabbet.PadOp, input, value, low=known(low), high=known(high), **gaps)[0]


@operation
def concat(inputs: Sequence[Tensor], axis: int) -> Tensor:
    return emit(rabbet.ConcatOp, inputs, axis=axis)[0]


@operation
def iota(size: ExtentLike, dtype: DTypeLike, graph: Graph | None = None) -> Tensor:
    """With no tensor to tell it the graph, this needs `graph`, or `with graph:` around it."""
    return emit(rabbet.IotaOp, size=known([size])[0], dtype=_element(dtype))[0]


@operation
def gather(input: Tensor, indices: Sequence[Tensor], batch_dims: int = 0) -> Tensor:
    return emit(rabbet.GatherOp, input, indices, batch_dims=batch_dims)[0]


@operation
def scatter(
    input: Tensor,
    updates: Tensor,
    indices: Sequence[Tensor],
    batch_dims: int = 0,
    kind: str = "set",
    disjoint: bool = False,
) -> Tensor:
    options = {"batch_dims": batch_dims, "kind": kind, "disjoint": disjoint or None}
    return emit(rabbet.ScatterOp, input, updates, indices, **options)[0]


@operation
def reduce(input: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    return emit(rabbet.ReduceOp, input, kind=kind, **_integers(axes=axes))[0]


@operation
def arg_reduce(input: Tensor, kind: str, axis: int) -> Tensor:
    return emit(rabbet.ArgReduceOp, input, kind=kind, axis=axis)[0]


@operation
def scan(input: Tensor, kind: str, axis: int) -> Tensor:
    return emit(rabbet.ScanOp, input, kind=kind, axis=axis)[0]


@operation
def sort(
    input: Tensor, axis: int, descending: bool = False, first: int | None = None
) -> tuple[Tensor, Tensor]:
    values, indices = emit(
        rabbet.SortOp, input, axis=axis, descending=bool(descending), first=first
    )
    return values, indices


@operation
def compact(mask: Tensor, count: ExtentLike) -> Tensor:
    return emit(rabbet.CompactOp, mask, count=known([count])[0])[0]


@operation
def suppress(edges: Tensor, eligible: Tensor, overlap: Tensor, most: Tensor) -> Tensor:
    return emit(rabbet.SuppressOp, edges, eligible, overlap, most)[0]


@operation
def conv(
    input: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int = 1,
    channels_last: bool = False,
) -> Tensor:
    return emit(
        rabbet.ConvOp,
        input,
        weight,
        **_integers(strides=strides, dilations=dilations),
        groups=as_integer(groups, "groups"),
        channels_last=bool(channels_last),
    )[0]


@operation
def pool(
    input: Tensor,
    kind: str,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    geometry = _integers(window=window, strides=strides, dilations=dilations)
    return emit(rabbet.PoolOp, input, kind=kind, **geometry)[0]


@operation
def softmax(input: Tensor, axis: int) -> Tensor:
    return emit(rabbet.SoftmaxOp, input, axis=axis)[0]


@operation
def normalize(input: Tensor, axis: int, epsilon: float, center: bool) -> Tensor:
    attributes = {"axis": axis, "epsilon": float(epsilon), "center": bool(center)}
    return emit(rabbet.NormalizeOp, input, **attributes)[0]


@operation
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    scale: float,
    causal_offset: ExtentLike | None = None,
    zero_masked_rows: bool = False,
    zero_nan_rows: bool = False,
) -> Tensor:
    return emit(
        rabbet.AttentionOp,
        query,
        key,
        value,
        [x for x in (bias, mask) if x is not None],
        scale=float(scale),
        causal_offset=None if causal_offset is None else known([causal_offset])[0],
        zero_masked_rows=bool(zero_masked_rows),
        zero_nan_rows=bool(zero_nan_rows) or None,
    )[0]
