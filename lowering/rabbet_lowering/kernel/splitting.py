"""One kernel in two launches. The second takes the first one's results as its last arguments."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_runtime.extent import Extent, floordiv, minimum

FEW = 4
"""The most rows, or queries, that a step of decoding is taken to have."""


def if_few(rows: Extent) -> Extent:
    """1 in a call with few rows, and else 0."""
    return minimum(floordiv(FEW, rows), 1)


def halves(kernel: Kernel, handed: Sequence[ir.Type]) -> tuple[Kernel, Kernel]:
    """Two copies of `kernel`, to be renamed and adjusted. The second's function must be erased."""
    function = kernel.function.clone(ir.InsertionPoint(kernel.function)).operation
    for type_ in handed:
        function.regions[0].blocks[0].add_argument(type_, function.location)
    return copy(kernel), Kernel(function)


def in_pieces(kernel: Kernel, partials: Sequence[ir.Type]) -> tuple[Kernel, Kernel]:
    """The first computes `partials`, and the second combines them: in order, with no atomics."""
    first, second = halves(kernel, partials)
    first.results = first.partials = second.partials = second.arguments[len(kernel.arguments) :]
    return first, second


def relaunch(launches: Launches, kernel: Kernel, first: Kernel, second: Kernel) -> None:
    """Replace each launch of `kernel` by one of each half."""
    positions = [ir.BlockArgument(argument.value).arg_number for argument in second.arguments]
    for launch in launches.of.pop(kernel.name):
        with ir.InsertionPoint(launch), launch.location:
            operands = [*launch.operands, *_launch(first, list(launch.operands))]
            results = _launch(second, [operands[position] for position in positions])
        for old, new in zip(launch.results, results, strict=True):
            old.replace_all_uses_with(new)
        launch.erase()


def _launch(kernel: Kernel, operands: list[ir.Value]) -> list[ir.Value]:
    types = [result.value.type for result in kernel.results]
    tied = None if kernel.tied is None else [kernel.arguments.index(kernel.tied)]
    return list(rabbet.LaunchOp(types, kernel.name, operands, tied=tied).results)
