"""The loops, buffers and accesses of a `rabbet.tiled`, as Python values."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rabbet_dialect.types import attribute_values, shape_of, tensor_in
from rabbet_runtime.extent import Extent, substitute, symbol, symbols

LOOPS = ("rabbet.tiles", "rabbet.steps")
ACCESSES = ("rabbet.read", "rabbet.write")


@dataclass(frozen=True, eq=False)
class Loop:
    op: ir.Operation
    start_name: str
    size_name: str
    extent: Extent
    step: int | None

    @property
    def is_parallel(self) -> bool:
        return bool(self.op.name == "rabbet.tiles")

    @property
    def start(self) -> Extent:
        return symbol(self.start_name)

    @property
    def size(self) -> Extent:
        """A number, if all tiles are certain to have the same."""
        is_even = self.step is not None and self.extent % self.step == 0
        return self.step if self.step and is_even else symbol(self.size_name)

    def changes(self, extent: Extent) -> bool:
        """Whether `extent` has one of this loop's symbols."""
        return not symbols(extent).isdisjoint((self.start_name, self.size_name))


@dataclass(frozen=True, eq=False)
class Access:
    """A read or a write."""

    op: ir.Operation
    loops: tuple[Loop, ...]  # around it, outermost first
    buffer: ir.Value
    starts: tuple[Extent, ...]
    sizes: tuple[Extent, ...]
    strides: tuple[int, ...]

    @property
    def is_write(self) -> bool:
        return bool(self.op.name == "rabbet.write")

    @property
    def stops(self) -> tuple[Extent, ...]:
        """One past the last index along each axis."""
        spans = zip(self.starts, self.sizes, self.strides, strict=True)
        return tuple(start + (size - 1) * stride + 1 for start, size, stride in spans)

    @property
    def region(self) -> object:
        """Equal for accesses of the same elements."""
        return self.buffer, self.starts, self.sizes, self.strides


class Tiled:
    """`around` has every op of the body and of its loops, in order, with the loops around it.

    An op's hash follows its operands and attributes, so make a new one after changing any.
    """

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.block = op.regions[0].blocks[0]
        options = attribute_values(op)
        self.label: str = options["label"]
        self.updates: tuple[int, ...] = options.get("updates", ())
        buffers = list(self.block.arguments)
        self.inputs, self.fresh = buffers[: len(op.operands)], buffers[len(op.operands) :]
        self.outputs = self.fresh + [buffers[position] for position in self.updates]
        self.around: dict[ir.Operation, tuple[Loop, ...]] = {}
        self.loops: dict[ir.Operation, Loop] = {}
        self.accesses: dict[ir.Operation, Access] = {}
        self._shapes: dict[ir.Value, tuple[Extent, ...]] = {}
        self._read(self.block, ())

    def _read(self, block: ir.Block, loops: tuple[Loop, ...]) -> None:
        """The verifier has limited how deep this recurses."""
        for op in (view.operation for view in block):
            self.around[op] = loops
            if op.name in LOOPS:
                given = attribute_values(op)
                extent = settled(given["extent"], loops)
                loop = Loop(op, given["start"], given["size"], extent, given.get("step"))
                self.loops[op] = loop
                self._read(op.regions[0].blocks[0], (*loops, loop))
            elif op.name in ACCESSES:
                given = attribute_values(op)
                tile = op.operands[1] if op.name == "rabbet.write" else op.result
                starts, sizes = (
                    tuple(settled(extent, loops) for extent in extents)
                    for extents in (given["starts"], shape_of(tile.type))
                )
                access = Access(op, loops, op.operands[0], starts, sizes, given["strides"])
                self.accesses[op] = access

    def type_of(self, buffer: ir.Value) -> ir.RankedTensorType:
        return tensor_in(buffer.type)

    def shape_of(self, buffer: ir.Value) -> tuple[Extent, ...]:
        if buffer not in self._shapes:
            shape, loops = shape_of(self.type_of(buffer)), self.loops_around(buffer)
            self._shapes[buffer] = tuple(settled(extent, loops) for extent in shape)
        return self._shapes[buffer]

    def loops_around(self, value: ir.Value) -> tuple[Loop, ...]:
        return self.around[value.owner.operation] if isinstance(value, ir.OpResult) else ()

    def accesses_of(self, buffer: ir.Value) -> list[Access]:
        return [access for access in self.accesses.values() if access.buffer == buffer]

    def is_read_only(self, buffer: object) -> bool:
        return buffer in self.inputs and buffer not in self.outputs

    @property
    def grid(self) -> tuple[Loop, ...]:
        """The outer loops whose tiles run at once. Any other runs its tiles in order.

        Each tile repeats whatever stands beside those loops, so that may only read inputs.
        """
        grid: tuple[Loop, ...] = ()
        while True:
            inside = [op for op, loops in self.around.items() if loops == grid]
            match [op for op in inside if self.has_effect(op)]:
                case [op] if op.name == "rabbet.tiles" and not any(
                    outer.changes(self.loops[op].extent) for outer in grid
                ):
                    grid += (self.loops[op],)
                case _:
                    return grid

    def has_effect(self, op: ir.Operation) -> bool:
        """Whether it matters when and how often `op` runs."""
        if op in self.accesses:
            return not self.is_read_only(self.accesses[op].buffer)
        return op in self.loops or op.name == "rabbet.local"


def settled(extent: Extent, loops: tuple[Loop, ...]) -> Extent:
    """`extent` with a number for the size of each loop whose tiles are all alike."""
    sizes = {loop.size_name: loop.size for loop in loops if isinstance(loop.size, int)}
    return substitute(extent, sizes) if sizes else extent
