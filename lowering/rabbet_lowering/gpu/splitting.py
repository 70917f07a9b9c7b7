"""A reduction in two launches, for when its result has too few points to occupy the chip.

The first launch computes each part's totals. The second combines them, always in the same order,
and runs the epilogue. With no atomics, the result has the same bits every time.
"""

from __future__ import annotations

from copy import copy

from mlir import ir
from mlir.dialects import func

from rabbet_dialect.types import tensor_type
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.tensor import Tensor


def split(launches: Launches, kernel: Kernel, parts: int) -> tuple[Kernel, Kernel]:
    """Replace each call of `kernel` by calls of two kernels, which must be declared in this order.

    The first one's results, and the second one's last arguments, are [parts, ...] for each anchor.
    """
    function = kernel.function.clone(ir.InsertionPoint.after(kernel.function)).operation
    function.attributes["sym_name"] = ir.StringAttr.get(f"{kernel.name}_totals")
    for anchor in kernel.anchors:
        element = ir.RankedTensorType(anchor.value.type).element_type
        type_ = tensor_type((parts, *anchor.shape), element)
        function.regions[0].blocks[0].add_argument(type_, function.location)

    first, second = copy(kernel), Kernel(function)
    first.results = second.arguments[len(kernel.arguments) :]
    needed = _needed_by_epilogue(second)
    kept = [i for i in range(len(kernel.arguments)) if second.arguments[i] in needed]
    second.arguments = [second.arguments[i] for i in kept] + first.results

    calls, launches.calls[kernel.name] = launches.calls[kernel.name], []
    for call in calls:
        with ir.InsertionPoint(call), call.location:
            partial = _call(launches, first, list(call.operands))
            total = _call(launches, second, [*(call.operands[i] for i in kept), *partial.results])
        for old, new in zip(call.results, total.results, strict=True):
            old.replace_all_uses_with(new)
        call.erase()
    return first, second


def _call(launches: Launches, kernel: Kernel, operands: list[ir.Value]) -> ir.Operation:
    call = func.CallOp([result.value.type for result in kernel.results], kernel.name, operands)
    launches.calls[kernel.name].append(call.operation)
    return launches.calls[kernel.name][-1]


def _needed_by_epilogue(kernel: Kernel) -> set[Tensor]:
    needed = set(kernel.results)
    for tensor in reversed(kernel.tensors):
        if tensor in needed and tensor not in kernel.anchors:
            needed.update(tensor.sources)
    return needed
