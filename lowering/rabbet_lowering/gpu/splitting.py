"""A kernel in two launches, for when its result has too few points to occupy the chip."""

from __future__ import annotations

from mlir import ir

from rabbet_dialect.types import tensor_type
from rabbet_lowering.gpu.index_width import LIMIT
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.splitting import halves, if_few, in_pieces, relaunch
from rabbet_lowering.kernel.tensor import Role
from rabbet_runtime.extent import Extent, product


def can_split(kernel: Kernel, split_k: int) -> bool:
    """A split needs memory for each piece's totals, so only a result of fixed size has one."""
    size, is_one_pass = kernel.anchor.size, len(kernel.stages) == 1 and not kernel.row_results
    return split_k == 1 or (is_one_pass and isinstance(size, int) and split_k * size <= LIMIT)


def split(launches: Launches, kernel: Kernel, split_k: int) -> tuple[Kernel, Kernel]:
    """The first computes [pieces, ...] for each anchor. The second adds them, for the epilogue."""
    types = [
        tensor_type((split_k, *anchor.shape), ir.RankedTensorType(anchor.value.type).element_type)
        for anchor in kernel.anchors
    ]
    first, second = in_pieces(kernel, types)
    needed = {*second.results, *second.partials}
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


def by_rows(launches: Launches, kernel: Kernel, rows: Extent) -> tuple[Kernel, Kernel]:
    """One for calls with few `rows`, and one for the others. Both write the same buffer."""
    first, second = halves(kernel, [kernel.results[0].value.type])
    first.name += "_few_rows"
    first.share, second.share, second.tied = if_few(rows), 1 - if_few(rows), second.arguments[-1]
    relaunch(launches, kernel, first, second)
    return first, second
