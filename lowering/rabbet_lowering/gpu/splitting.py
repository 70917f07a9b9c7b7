"""A reduction in two launches, for when its result has too few points to occupy the chip.

The first launch computes each piece's totals. The second combines them, and runs the epilogue.
"""

from __future__ import annotations

from mlir import ir

from rabbet_dialect.types import tensor_type
from rabbet_lowering.gpu.index_width import LIMIT
from rabbet_lowering.kernel import splitting
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches


def can_split(kernel: Kernel, split_k: int) -> bool:
    """A split needs memory for each piece's totals, so only a result of fixed size has one."""
    size, is_one_pass = kernel.anchor.size, len(kernel.stages) == 1 and not kernel.row_results
    return split_k == 1 or (is_one_pass and isinstance(size, int) and split_k * size <= LIMIT)


def split(launches: Launches, kernel: Kernel, split_k: int) -> tuple[Kernel, Kernel]:
    """The two kernels. What goes between them is [pieces, ...] for each anchor."""
    types = [
        tensor_type((split_k, *anchor.shape), ir.RankedTensorType(anchor.value.type).element_type)
        for anchor in kernel.anchors
    ]
    return splitting.split(launches, kernel, types, only_finishes=True)
