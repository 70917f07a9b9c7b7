"""Attention for a few queries, as in decoding: what both targets' schedules share of it.

There is then little to do for each key, and few heads to share out. So a first launch cuts the
keys into pieces, and reads each piece once for all the query heads that use it. For each query it
stores the piece's largest score, and its weights' sum and weighted values relative to that. The
second launch combines them. If a call has many queries, the first launch is empty, and the second
computes the attention on its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.records import fields_of
from rabbet_dialect.types import buffer_type, tensor_type
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import Val, constant, fma, ir_type, maximum
from rabbet_lowering.kernel.attention import Attention, origin_of
from rabbet_lowering.kernel.emitter import Emitter
from rabbet_lowering.kernel.indices import SCALAR, Lanes
from rabbet_lowering.kernel.kernel import Kernel
from rabbet_lowering.kernel.launches import Launches
from rabbet_lowering.kernel.layout import Index, Shape, flatten
from rabbet_lowering.kernel.splitting import FEW, if_few, in_pieces, relaunch
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, ceildiv, floordiv, minimum

LEAST_VECTOR = 4  # It divides both depths.
_MOST_DEPTH = 256


@dataclass(frozen=True)
class Pieces:
    """The attention `of`, in pieces of so many `keys`."""

    of: Attention
    keys: int

    @property
    def few(self) -> Extent:
        """1 if the call has few queries, and else 0."""
        return if_few(self.of.query.shape[2])

    @property
    def count(self) -> Extent:
        return ceildiv(self.of.keys, self.keys)

    @property
    def group(self) -> int:
        """How many heads of the query share one of the key."""
        group = floordiv(self.of.query.shape[1], self.of.key.shape[1])
        assert isinstance(group, int)
        return group

    @property
    def depths(self) -> tuple[int, int]:
        """Of a key, and of a value."""
        key, value = self.of.key.shape[3], self.of.value.shape[3]
        assert isinstance(key, int) and isinstance(value, int)
        return key, value

    @property
    def pays(self) -> bool:
        """Self-attention has as few keys as queries, so only a cache or a memory is worth it."""
        return self.of.query.shape[2] != self.of.keys and self.objection() is None

    def objection(self) -> str | None:
        of = self.of
        fixed = (of.query.shape[1], of.key.shape[1], of.key.shape[3], of.value.shape[3])
        if not all(isinstance(extent, int) and extent > 0 for extent in fixed) or of.keys == 0:
            return "to split the keys, the heads and the depths must be fixed, and not 0"
        if self.few == 0:
            return f"the keys are split only for up to {FEW} queries"
        if of.query.element == "f64" or any(
            n % LEAST_VECTOR or n > _MOST_DEPTH for n in self.depths
        ):
            return f"split keys need depths of 4 to {_MOST_DEPTH}, in fours, and no float64"
        return None if _is_within_limits(self.type) else "the pieces' shape is too complex"

    @property
    def shape(self) -> Shape:
        """A piece's weighted values are followed by its largest score, and by its weights' sum."""
        batch, heads, queries, _ = self.of.query.shape
        return (
            batch,
            heads,
            minimum(queries, FEW),
            self.count,
            self.depths[1] + LEAST_VECTOR,
        )

    @property
    def type(self) -> ir.Type:
        return tensor_type(self.shape, ir_type("f32"))

    def read(self, emitter: Emitter, tensor: Tensor, index: Index, lanes: Lanes) -> Val:
        """An element of an operand: a bool of the mask, or else a float32."""
        reader = emitter.reader(lanes)
        value = reader.read(tensor, index)
        return value if tensor is self.of.mask else reader.convert(value, "f32")

    def store(self, emitter: Emitter, at: Index, value: Val, lanes: Lanes) -> None:
        """`at` is a batch, a head, a query, a piece and a column."""
        (partials,) = emitter.kernel.partials
        emitter.memory.buffers[partials].store(flatten(at, partials.shape), value, lanes)

    def either(self, emitter: Emitter, few: Callable[[], None], many: Callable[[], None]) -> None:
        """Emit the second launch for both cases, each with a grid of its own."""
        counts: list[Extent] = []

        def side(emit: Callable[[], None]) -> list[Val]:
            emit()
            counts.append(emitter.count)
            return []

        is_few = emitter.indices.less(self.of.query.shape[2], FEW + 1)
        branch(is_few, lambda: side(few), lambda: side(many))
        emitter.count = self.few * counts[0] + (1 - self.few) * counts[-1]

    def combine(self, emitter: Emitter, row: Index, column: Extent, lanes: Lanes) -> None:
        """Compute and store the result at these columns of `row`: a batch, a head and a query."""
        of, indices, (partials,) = self.of, emitter.indices, emitter.kernel.partials
        anchor, depth, zero = emitter.kernel.anchor, self.depths[1], constant(0, "f32")

        def load(piece: Extent, at: Extent, lanes: Lanes = SCALAR) -> Val:
            offset = flatten((*row, piece, at), partials.shape)
            return emitter.memory.buffers[partials].load(offset, lanes)

        with indices.loops([self.count], [constant(-math.inf, "f32")]) as nest:
            nest.carried = [maximum(nest.carried[0], load(nest.index[0], depth))]
        origin = origin_of(nest.carried[0])
        with indices.loops([self.count], [zero, zero.broadcast(lanes.width)]) as nest:
            (piece,), (total, sums) = nest.index, nest.carried
            weight = emitter.reader().apply("math.exp", [load(piece, depth) - origin], "f32")
            total = fma(load(piece, depth + 1), weight, total)
            nest.carried = [total, fma(load(piece, column, lanes), weight, sums)]
        total, sums = nest.carried

        def weighed_by_zeros() -> list[Val]:
            with indices.loops(
                [of.visible(indices, row[2])], [zero.broadcast(lanes.width)]
            ) as keys:
                at = (row[0], of.key_head(row[1]), *keys.index, column)
                keys.carried = [fma(self.read(emitter, of.value, at, lanes), 0, keys.carried[0])]
            return keys.carried

        (kept,) = branch(of.zero_nan_rows and total.ne(total), weighed_by_zeros, lambda: [sums])
        value = emitter.reader().convert(of.normaliser(indices, total)(kept), anchor.element)
        emitter.store(emitter.reader(lanes, {anchor: value}), (*row, column))


def pieces_of(kernel: Kernel) -> Pieces | None:
    """Those that the kernel's schedule asks for. If it cannot have them, emitting it says why."""
    if kernel.anchor.role is not Role.ATTENTION or "schedule" not in kernel.function.attributes:
        return None
    keys = fields_of(kernel.function.attributes["schedule"]).get("split_keys")
    pieces = Pieces(Attention.of(kernel.anchor), keys or 0)
    return pieces if keys and not kernel.is_empty and not pieces.objection() else None


def split_along_keys(launches: Launches, kernel: Kernel) -> list[Kernel]:
    """The one or two kernels to emit in its place."""
    if (pieces := pieces_of(kernel)) is None:
        return [kernel]
    first, second = in_pieces(kernel, [pieces.type])
    first.name += "_pieces"
    relaunch(launches, kernel, first, second)
    first.share, second.share = pieces.few, 1 - pieces.few
    return [first, second]


def _is_within_limits(type_: ir.Type) -> bool:
    probe = rabbet.OutputOp(buffer_type(type_), ip=False)
    try:
        return bool(probe.verify())
    except ir.MLIRError:
        return False
    finally:
        probe.erase()
