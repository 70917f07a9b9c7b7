"""A reduction in two launches, for when its result has too few points to occupy the chip.

The first launch computes each piece's totals. The second combines them, always in the same order,
and runs the epilogue. With no atomics, the result has the same bits every time.
"""

from __future__ import annotations

from copy import copy

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.types import tensor_type
from rabbet_lowering.gpu.index_width import LIMIT
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.tensor import Tensor


def can_split(kernel: Kernel, split_k: int) -> bool:
    """A split needs memory for each piece's totals, so only a result of fixed size has one."""
    size, is_one_pass = kernel.anchor.size, len(kernel.stages) == 1 and not kernel.row_results
    return split_k == 1 or (is_one_pass and isinstance(size, int) and split_k * size <= LIMIT)


def split(launches: Launches, kernel: Kernel, split_k: int) -> tuple[Kernel, Kernel]:
    """Replace each launch of `kernel` by launches of two. The second is a copy, to be erased.

    The first one's results, and the second one's last arguments, are [pieces, ...] for each anchor.
    """
    function = kernel.function.clone(ir.InsertionPoint(kernel.function)).operation
    function.attributes["sym_name"] = ir.StringAttr.get(f"{kernel.name}_totals")
    for anchor in kernel.anchors:
        element = ir.RankedTensorType(anchor.value.type).element_type
        type_ = tensor_type((split_k, *anchor.shape), element)
        function.regions[0].blocks[0].add_argument(type_, function.location)

    first, second = copy(kernel), Kernel(function)
    first.results = second.arguments[len(kernel.arguments) :]
    needed = _needed_by_epilogue(second)
    kept = [i for i in range(len(kernel.arguments)) if second.arguments[i] in needed]
    second.arguments = [second.arguments[i] for i in kept] + first.results

    for launch in launches.of.pop(kernel.name):
        with ir.InsertionPoint(launch), launch.location:
            partial = _launch(first, list(launch.operands))
            total = _launch(second, [*(launch.operands[i] for i in kept), *partial])
        for old, new in zip(launch.results, total, strict=True):
            old.replace_all_uses_with(new)
        launch.erase()
    return first, second


def _launch(kernel: Kernel, operands: list[ir.Value]) -> list[ir.Value]:
    types = [result.value.type for result in kernel.results]
    return list(rabbet.LaunchOp(types, kernel.name, operands).results)


def _needed_by_epilogue(kernel: Kernel) -> set[Tensor]:
    needed = set(kernel.results)
    for tensor in reversed(kernel.tensors):
        if tensor in needed and tensor not in kernel.anchors:
            needed.update(tensor.sources)
    return needed
