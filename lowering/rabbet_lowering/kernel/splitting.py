"""One kernel in two launches: the first computes pieces, and the second combines them.

The pieces are always combined in the same order, and with no atomics, so the result has the same
bits every time.
"""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.tensor import Tensor


def split(
    launches: Launches, kernel: Kernel, partials: Sequence[ir.Type], only_finishes: bool
) -> tuple[Kernel, Kernel]:
    """Replace each launch of `kernel` by launches of two. The second is a copy, to be erased.

    `partials` are the first one's results, and the second one's last arguments. If the second
    `only_finishes`, it takes just what the epilogue reads, and the first keeps the name.
    """
    function = kernel.function.clone(ir.InsertionPoint(kernel.function)).operation
    for type_ in partials:
        function.regions[0].blocks[0].add_argument(type_, function.location)

    first, second = copy(kernel), Kernel(function)
    first.results = first.partials = second.partials = second.arguments[len(kernel.arguments) :]
    needed = _needed_by_epilogue(second) if only_finishes else set(second.arguments)
    kept = [i for i in range(len(kernel.arguments)) if second.arguments[i] in needed]
    second.arguments = [second.arguments[i] for i in kept] + first.results
    if only_finishes:
        second.name += "_totals"
    else:
        first.name += "_pieces"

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
