"""A plan before its memory is laid out.

Time is a position in the text of the plan. That is enough for loops too, provided that a tensor
from outside a loop stays live to the loop's end.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from rabbet_lowering.plan.weights import Weight
from rabbet_runtime.extent import Extent
from rabbet_runtime.program import (
    CheckIndex,
    Kernel,
    Launch,
    ReadExtent,
    Require,
    Space,
    TensorSpec,
)


@dataclass(frozen=True)
class TensorType:
    """A dtype and a shape, and the `size` in bytes that they make."""

    dtype: str
    shape: tuple[Extent, ...]
    size: Extent


@dataclass(eq=False)
class Tensor:
    """A value that needs memory from `start` to `end`, both included.

    In the arena, `index` is set when the tensor gets its slot. `parents` are the tensors that it is
    computed or copied from. One that is merged into another has that one as its `home`.
    """

    type: TensorType
    start: int
    end: int
    space: Space = "arena"
    index: int = -1
    parents: list[Tensor] = field(default_factory=list, repr=False)
    home: Tensor | None = field(default=None, repr=False)

    def root(self) -> Tensor:
        """The tensor whose memory this one uses."""
        path = [self]
        while (home := path[-1].home) is not None:
            path.append(home)
        root = path.pop()
        for tensor in path:
            tensor.home = root
        return root


@dataclass(frozen=True)
class Move:
    """`destination` gets the value of `source`.

    The source may be computed in the destination's memory if it starts after `free_after`, and, for
    a destination that is `overwritten` later, is not needed beyond the move.
    """

    source: Tensor
    destination: Tensor
    free_after: int = -1
    overwritten: bool = False


@dataclass(frozen=True)
class Transfer:
    """Moves that happen at once: at a return, a yield, or the entry to a loop."""

    position: int
    moves: list[Move]


@dataclass(frozen=True)
class DraftBranch:
    """Becomes a `Branch`."""

    predicate: Tensor
    then_steps: list[DraftStep]
    else_steps: list[DraftStep]


@dataclass(frozen=True)
class DraftLoop:
    """Becomes a `Loop`."""

    condition: list[DraftStep]
    predicate: Tensor
    body: list[DraftStep]


@dataclass(frozen=True)
class DraftLaunch:
    """A launch whose buffers are still to be filled in."""

    launch: Launch
    operands: list[Tensor]
    results: list[Tensor]


@dataclass(frozen=True)
class DraftRead:
    """A step that reads the scalar `tensor`, whose buffer is still to be filled in."""

    step: ReadExtent | CheckIndex
    tensor: Tensor


DraftStep: TypeAlias = DraftLaunch | DraftRead | DraftBranch | DraftLoop | Require | Transfer


@dataclass
class Draft:
    """All that the entry function says. `bound_symbols` are in the order of their binding."""

    inputs: list[TensorSpec] = field(default_factory=list)
    outputs: list[TensorSpec] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    bound_symbols: list[str] = field(default_factory=list)
    steps: list[DraftStep] = field(default_factory=list)
