"""Matrix products, Einsum and determinants."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet import ops
from rabbet._from_onnx.converters.loops import repeat
from rabbet._from_onnx.node import Node, check_length, check_min_rank, check_rank
from rabbet._from_onnx.table import converter
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import converted, gathered, positions, reshaped, widened
from rabbet._graph.shapes import replace
from rabbet._graph.subscripts import axis_labels
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent, product


@converter("MatMul")
def multiply(node: Node, a: Tensor, b: Tensor, may_round_lhs: bool = False) -> Tensor:
    """NumPy's matrix product."""
    check_min_rank(a, "the left operand", 1)
    check_min_rank(b, "the right operand", 1)
    left = a if a.ndim > 1 else ops.expand_dims(a, 0)
    right = b if b.ndim > 1 else ops.expand_dims(b, 1)
    what = "the columns of the left operand match the rows of the right one"
    depth = right.shape[-2] if isinstance(right.shape[-2], int) else left.shape[-1]
    left = node.sizes.conform(left, [*left.shape[:-1], depth], what)
    right = node.sizes.conform(right, replace(right.shape, right.ndim - 2, depth), what)
    batch = node.sizes.common_shape(left.shape[:-2], right.shape[:-2])
    left = node.sizes.stretch(left, [*batch, *left.shape[-2:]])
    if all(extent == 1 for extent in right.shape[:-2]) and right.shape[:-2] != batch:
        right = reshaped(right, right.shape[-2:])
    else:
        right = node.sizes.stretch(right, [*batch, *right.shape[-2:]])
    columns = b.shape[-1:] if b.ndim > 1 else ()
    return reshaped(prim.matmul(left, right, may_round_lhs), [*batch, *a.shape[-2:-1], *columns])


@converter("Gemm")
def gemm(node: Node, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    if node.version < 29:
        check_rank(a, "A", 2)
    check_rank(b, "B", 2)
    alpha, beta, given = node["alpha"], node["beta"], a.dtype
    if alpha != 1 or (c is not None and beta != 0):
        a, b = widened(a), widened(b)
    a = a.mT if node["transA"] and a.ndim > 1 else a
    y = multiply(node, a, b.mT if node["transB"] else b)
    dtype = y.dtype if is_float(y.dtype) or (alpha == 1 and beta in (0, 1)) else "float64"
    y = converted(y, dtype) if alpha == 1 else converted(y, dtype) * alpha
    if c is not None and beta != 0:
        c = converted(c, dtype)
        y += node.sizes.stretch(c if beta == 1 else c * beta, y.shape)
    return converted(y, given)


@converter("Einsum")
def _einsum(node: Node, *operands: Tensor) -> Tensor:
    """`ops.einsum`, once the axes that share a label have one extent."""
    terms = node["equation"].replace(" ", "").partition("->")[0].split(",")
    check_length(terms, "the equation's list of terms", len(operands))
    labelled = [(x, axis_labels(term, x.ndim)) for x, term in zip(operands, terms, strict=True)]
    sizes: dict[str, Extent] = {}
    for x, labels in labelled:
        for label, extent in zip(labels, x.shape, strict=True):
            (sizes[label],) = node.sizes.common_shape([sizes.get(label, 1)], [extent])
    fitted = [node.sizes.stretch(x, [sizes[label] for label in labels]) for x, labels in labelled]
    return ops.einsum(node["equation"], *fitted)


@converter("Det")
def _determinant(node: Node, x: Tensor) -> Tensor:
    """Gaussian elimination with partial pivoting, a column on each trip."""
    check_min_rank(x, "the input", 2)
    size = x.shape[-1]
    square = node.sizes.conform(widened(x), [*x.shape[:-2], size, size], "the matrices are square")
    matrices = reshaped(square, [product(x.shape[:-2]), size, size])
    row = positions(size, 1, 2)

    def eliminate(k: Tensor, state: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        a, determinant = state
        best = prim.arg_reduce(ops.where(row >= k, abs(gathered(a, k, 2)), -1), "max", 1)
        other = ops.expand_dims(best, 1)
        a = prim.gather(a, [ops.where(row == k, other, ops.where(row == other, k, row))], 1)
        column, top = gathered(a, k, 2), gathered(a, k, 1)
        pivot = gathered(top, k, 1)
        divisor = ops.expand_dims(pivot, 1)
        factor = ops.where((row > k) & (divisor != 0), column / divisor, 0)
        a -= ops.expand_dims(factor, 2) * ops.expand_dims(top, 1)
        return [a, determinant * ops.where(best == k, pivot, -pivot)], []

    start = [matrices, ops.ones(matrices.shape[:1], dtype=matrices.dtype)]
    (_, determinant), _ = repeat(node, size, start, eliminate)
    return converted(reshaped(determinant, x.shape[:-2]), x.dtype)
