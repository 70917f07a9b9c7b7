"""A `rabbet.tiled` keeps its loops, and its body becomes linalg. The host's share moves out of it.

That is its checks, its constants, and the memory of the results that it does not simply overwrite.
"""

from __future__ import annotations

import math

from mlir import ir

from rabbet_dialect import rabbet, tiles
from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.types import buffer_type, extent_attr, shape_of, tensor_in
from rabbet_lowering.graph.conditions import Condition, Facts
from rabbet_lowering.graph.node import Node
from rabbet_lowering.graph.specialize import substitute_symbols
from rabbet_lowering.graph.traversal import find_ops
from rabbet_lowering.linalg.index_ranges import behind_views, is_within
from rabbet_lowering.linalg.lookups import check_indices
from rabbet_lowering.linalg.rewriter import Rewriter, element_of
from rabbet_lowering.linalg.tile_scans import expand_scan
from rabbet_runtime.errors import UnsupportedError
from rabbet_runtime.extent import Extent, is_nonnegative

_HOISTED = ("rabbet.cast", "rabbet.reshape", "rabbet.transpose")


class TiledConversion:
    """Made before any op is converted, since it reads and rearranges the graph's own."""

    def __init__(self, module: ir.Module) -> None:
        self.in_range: set[tuple[ir.Value, int]] = set()
        """The look-ups that need no check in the body."""
        self._checks: dict[ir.Value, list[tuple[int, Extent]]] = {}  # by the first result
        for op in (view.operation for view in find_ops(module.operation, {"rabbet.tiled"})):
            scans = [Node(x.result) for x in tiles.Tiled(op).around if x.name == "rabbet.scan"]
            for number, scan in enumerate(scans):
                expand_scan(scan, f"scan{number}.start", f"scan{number}.size")
            _require_outside(tiles.Tiled(op))
            _fix_sizes(tiles.Tiled(op))
            _hoist_views(tiles.Tiled(op))
            self._checks[op.results[0]] = self._checks_of(tiles.Tiled(op))

    def _checks_of(self, tiled: tiles.Tiled) -> list[tuple[int, Extent]]:
        """The operands whose elements are indices, and what each must be below."""
        checks = []
        for op in (op for op in tiled.around if op.name == "rabbet.gather"):
            node, loops = Node(op.result), tiled.around[op]
            bounds = node.input.shape[node.integer("batch_dims") :]
            for number, (index, bound) in enumerate(zip(node.operands[1:], bounds, strict=False)):
                self.in_range.add((op.result, number))
                index = behind_views(index)
                if _is_within(index, bound, loops):
                    continue
                is_given = index.kind == "read" and tiled.is_read_only(index.values[0])
                if not is_given or any(loop.changes(bound) for loop in loops):
                    raise UnsupportedError(
                        "a kernel cannot report a computed index that is out of range. Index by "
                        "the elements of an argument, or bring the index into range with ops.clip.",
                        origin_of(op.location),
                    )
                checks.append((tiled.inputs.index(index.values[0]), bound))
        return checks

    def convert(self, r: Rewriter, view: ir.OpView) -> list[ir.Value]:
        tiled = tiles.Tiled(op := view.operation)
        for position, bound in self._checks.pop(op.results[0]):
            check_indices(r, Node(op.operands[position]), bound)

        given = dict(zip(tiled.inputs, op.operands, strict=True))
        for buffer, value in given.items():
            if buffer in tiled.outputs and not _is_spare(value):
                given[buffer] = _copy(r, value)
        for buffer, result in zip(tiled.fresh, op.results, strict=False):
            if not tiles.is_overwritten(tiled, buffer):
                given[buffer] = _copy(r, r.fill(shape_of(result.type), element_of(result), 0))
        constants = [x for x in tiled.around if x.name == "arith.constant" and _has_data(x.result)]
        for constant in constants:
            given[_read_instead(constant, tiled.block)] = constant.result
            constant.move_before(op)

        fresh = [buffer for buffer in tiled.fresh if buffer not in given]
        updated = [buffer for buffer in tiled.outputs if buffer in given]
        outputs, buffers = fresh + updated, [*given, *fresh]
        updates = [buffers.index(buffer) for buffer in updated]
        types = [tensor_in(buffer.type) for buffer in outputs]
        with r.ip, r.location:
            new = rabbet.TiledOp(types, tiled.label, [*given.values()], updates=updates or None)
            block = new.regions[0].blocks.append(*(buffer.type for buffer in buffers))
        for inner in list(tiled.block):
            block.append(inner)
        for buffer, argument in zip(buffers, block.arguments, strict=True):
            buffer.replace_all_uses_with(argument)
        return [new.results[outputs.index(buffer)] for buffer in tiled.outputs]


def _is_within(index: Node, bound: Extent, loops: tuple[tiles.Loop, ...]) -> bool:
    """Also if it is clipped to two that are. The gather has checked that `bound` is not 0."""

    def is_certain(claim: Extent) -> bool:
        return any(tiles.is_certain(each, loops) for each in (claim, claim - bound + 1))

    return is_within(index, -bound, bound - 1, is_certain, math.inf)


def _require_outside(tiled: tiles.Tiled) -> None:
    facts = Facts()
    for op, claim, message in tiles.requirements(tiled):
        if facts.learn(Condition(0, claim, message)):
            place = {"loc": op.location, "ip": ir.InsertionPoint(tiled.op)}
            rabbet.RequireOp(extent_attr(0), extent_attr(claim), "le", message, **place)
    for op in [op for op in tiled.around if op.name == "rabbet.require"]:
        op.erase()


def _fix_sizes(tiled: tiles.Tiled) -> None:
    """A batch of matrices goes one at a time, and a size that is certain becomes a number."""
    products = [Node(op.result).shape for op in tiled.around if op.name == "rabbet.matmul"]
    batches = {extent for shape in products if 1 not in shape[-2:] for extent in shape[:-2]}
    for loop in tiled.loops.values():
        size = loop.size
        if loop.step is None and (size in batches or is_nonnegative(1 - loop.extent)):
            loop.op.opview.step = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), size := 1)
        if isinstance(size, int):
            substitute_symbols(loop.op, {loop.size_name: size})


def _hoist_views(tiled: tiles.Tiled) -> None:
    """Then a factor that a loop only transposes or widens is staged once, before the loop."""
    for op in (op for op in tiled.around if op.name in _HOISTED):
        loops, source = tiled.around[op], op.operands[0]
        depth = len(tiled.loops_around(source))
        extents = shape_of(op.result.type)
        if depth < len(loops) and not any(x.changes(n) for x in loops[depth:] for n in extents):
            op.move_before(loops[depth].op)
            tiled.around[op] = loops[:depth]


def _is_spare(value: ir.Value) -> bool:
    """Whether it can be overwritten where it is, with no other reader to think of."""
    is_made = isinstance(value, ir.OpResult)
    is_constant = is_made and value.owner.operation.name in ("arith.constant", "linalg.fill")
    return not is_constant and len(list(value.uses)) == 1


def _copy(r: Rewriter, value: ir.Value) -> ir.Value:
    return r.broadcast(value, shape_of(value.type))


def _has_data(value: ir.Value) -> bool:
    attribute = value.owner.attributes["value"]
    is_splat = isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat
    return isinstance(value.type, ir.RankedTensorType) and not is_splat


def _read_instead(constant: ir.Operation, body: ir.Block) -> ir.Value:
    """Have the constant's users read a new argument of `body`, and return that."""
    type_ = constant.result.type
    rank = len(shape_of(type_))
    with ir.InsertionPoint(constant), constant.location:
        buffer: ir.Value = body.add_argument(buffer_type(type_), constant.location)
        read = rabbet.ReadOp(type_, buffer, [0] * rank, [1] * rank)
    constant.result.replace_all_uses_with(read.result)
    return buffer
