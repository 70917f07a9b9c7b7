"""A kernel in several launches: by pieces of its depth, and by classes of its free rows."""

from __future__ import annotations

from mlir import ir

from rabbet_dialect.types import tensor_type
from rabbet_lowering.gpu.index_width import LIMIT
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.splitting import halves, if_few, in_pieces, relaunch
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, product


def can_split(kernel: Kernel, split_k: int, most_rows: int | None = None) -> bool:
    """A split needs memory for each piece's totals, so only a result of bounded size has one."""
    anchor, is_one_pass = kernel.anchor, len(kernel.stages) == 1 and not kernel.row_results
    size = anchor.size
    if most_rows is not None:
        size = most_rows * product(anchor.shape[loop] for loop in anchor.weight_loops)
    return split_k == 1 or (is_one_pass and isinstance(size, int) and split_k * size <= LIMIT)


def split(launches: Launches, kernel: Kernel, split_k: int) -> tuple[Kernel, Kernel]:
    """The first computes [pieces, ...] for each anchor. The second adds them, for the epilogue."""
    elements = [ir.RankedTensorType(anchor.value.type).element_type for anchor in kernel.anchors]
    shape = split_k * kernel.share, *kernel.anchor.shape
    first, second = in_pieces(kernel, [tensor_type(shape, element) for element in elements])
    first.arguments, first.tied = [x for x in first.arguments if x is not first.tied], None
    needed = {*second.results, *second.partials, second.tied}
    for tensor in reversed(second.tensors):
        if tensor in needed and tensor not in second.anchors:
            needed.update(tensor.sources)
    second.arguments = [argument for argument in second.arguments if argument in needed]
    second.name += "_totals"
    relaunch(launches, kernel, first, second)
    return first, second


def free_rows(kernel: Kernel) -> Extent | None:
    """The rows of a matmul with one result, if some calls may have few of them and others many."""
    anchor = kernel.anchor
    if anchor.role is not Role.CONTRACTION or anchor.is_convolution or len(kernel.results) > 1:
        return None
    rows = product(n for loop, n in enumerate(anchor.shape) if loop not in anchor.weight_loops)
    return None if isinstance(if_few(rows), int) or kernel.is_empty else rows


def by_rows(launches: Launches, kernel: Kernel, most: int) -> tuple[Kernel, Kernel]:
    """One for its calls of at `most` so many rows, and one for the rest. They share a result."""
    rows = free_rows(kernel)
    assert rows is not None
    first, second = halves(kernel, [kernel.results[0].value.type])
    first.name += f"_up_to_{most}"
    second.share = 1 - if_few(rows, most)
    first.share = kernel.share - second.share
    second.arguments = [argument for argument in second.arguments if argument is not second.tied]
    second.tied = second.arguments[-1]
    relaunch(launches, kernel, first, second)
    return first, second
