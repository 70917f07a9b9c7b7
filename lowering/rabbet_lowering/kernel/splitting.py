"""One kernel in two launches. The second takes the first one's results as its last arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent, floordiv, minimum

FEW = 4
"""The most rows, or queries, that a step of decoding is taken to have."""


def if_few(rows: Extent, most: int = FEW) -> Extent:
    """1 in a call with from 1 to `most` rows, and else 0."""
    return minimum(floordiv(most, rows), 1)


def halves(kernel: Kernel, handed: Sequence[ir.Type]) -> tuple[Kernel, Kernel]:
    """Two copies of `kernel`, to be renamed and adjusted. The second's function must be erased."""
    function = kernel.function.clone(ir.InsertionPoint(kernel.function)).operation
    block = function.regions[0].blocks[0]
    added = [block.add_argument(type_, function.location).arg_number for type_ in handed]
    second = Kernel(function)
    second.tied = kernel.tied and second.arguments[_number(kernel.tied)]
    second.arguments = [second.arguments[i] for i in [*map(_number, kernel.arguments), *added]]
    second.name, second.share = kernel.name, kernel.share
    return copy(kernel), second


def in_pieces(kernel: Kernel, partials: Sequence[ir.Type]) -> tuple[Kernel, Kernel]:
    """The first computes `partials`, and the second combines them: in order, with no atomics."""
    first, second = halves(kernel, partials)
    first.results = first.partials = second.partials = second.arguments[len(kernel.arguments) :]
    return first, second


def relaunch(launches: Launches, kernel: Kernel, first: Kernel, second: Kernel) -> None:
    """Replace each launch of `kernel` by one of each half."""
    handed = second.arguments[-len(first.results) :]
    for launch in launches.of.pop(kernel.name):
        with ir.InsertionPoint(launch), launch.location:
            values = dict(zip(map(_number, kernel.arguments), launch.operands, strict=True))
            values |= zip(map(_number, handed), _launch(launches, first, values), strict=True)
            results = _launch(launches, second, values)
        for old, new in zip(launch.results, results, strict=True):
            old.replace_all_uses_with(new)
        launch.erase()


def _number(argument: Tensor) -> int:
    """It is the same in every copy of the kernel's function."""
    return int(ir.BlockArgument(argument.value).arg_number)


def _launch(launches: Launches, kernel: Kernel, values: Mapping[int, ir.Value]) -> list[ir.Value]:
    operands = [values[_number(argument)] for argument in kernel.arguments]
    types = [result.value.type for result in kernel.results]
    tied = None if kernel.tied is None else [kernel.arguments.index(kernel.tied)]
    launches.of[kernel.name].append(
        launch := rabbet.LaunchOp(types, kernel.name, operands, tied=tied)
    )
    return list(launch.results)
