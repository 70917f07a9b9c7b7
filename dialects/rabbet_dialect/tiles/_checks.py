"""The rules of a `rabbet.tiled` that need all of its iterations: ranges, races and coverage."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.tiles._bounds import (
    for_all_iterations,
    if_loops_run,
    in_any_iteration,
    is_certain,
)
from rabbet_dialect.tiles._structure import Access, Loop, Tiled, settled
from rabbet_dialect.types import attribute_values
from rabbet_runtime.errors import ShapeError, UnsupportedError, VerifyError
from rabbet_runtime.extent import Extent, is_nonnegative, substitute

_INSTEAD = {
    "rabbet.attention": "Write it as products and a softmax",
    "rabbet.bind": "Compute the size before the kernel",
    "rabbet.compact": "Find the positions before the kernel",
    "rabbet.cond": "Use where",
    "rabbet.scatter": "Store to a part of a local",
    "rabbet.sort": "Sort before or after the kernel",
    "rabbet.suppress": "Suppress after the kernel",
    "rabbet.while_loop": "Use kernel.range or kernel.steps",
    "func.call": "Call a plain Python function",
}


class Requirement(NamedTuple):
    """Each call must check that `claim` is at least 0, for the sake of `op`."""

    op: ir.Operation
    claim: Extent
    message: str


def check(tiled: Tiled) -> None:
    """Refuse a kernel that has no one meaning, or that one launch cannot compute."""
    for op in tiled.around:
        if op.name in _INSTEAD:
            message = f"{op.name} cannot be computed on a tile. {_INSTEAD[op.name]}."
            raise UnsupportedError(message, origin_of(op.location))
    requirements(tiled)
    for loop in tiled.loops.values():
        if loop.is_parallel:
            _check_independent(tiled, loop)
    _check_grid(tiled)


def requirements(tiled: Tiled) -> list[Requirement]:
    """What keeps all accesses in range, and the body's `require`s true, if that is not certain."""
    claims = ((op, *claim) for op in tiled.around for claim in _claims(tiled, op))
    extents = (n for result in tiled.fresh for n in tiled.shape_of(result) if not is_nonnegative(n))
    return [
        *(
            Requirement(tiled.op, n, f"the extent {n} of a result must not be negative")
            for n in extents
        ),
        *(found for claim in claims for found in outside(tiled, *claim)),
    ]


def outside(tiled: Tiled, op: ir.Operation, claim: Extent, message: str) -> list[Requirement]:
    """What makes `claim` at least 0 whenever `op` runs. It is an error if nothing can."""
    loops = tiled.around[op]
    claims, if_reached = for_all_iterations(settled(claim, loops), loops), if_loops_run(loops)
    if if_reached == 0:
        return []
    if claims is None:
        problem = f"it cannot be shown for every tile that {message}"
        fix = "Keep indices linear in the loops' starts and sizes"
    elif any(is_nonnegative(-1 - each) for each in claims):
        problem = f"{message}, but in some tile that does not hold"
        fix = "Correct the index, or pad the argument"
    else:
        return [Requirement(op, each * if_reached, message) for each in claims]
    raise ShapeError(f"[tiled.bounds] {problem}. {fix}.", origin_of(op.location))


def _claims(tiled: Tiled, op: ir.Operation) -> Iterator[tuple[Extent, str]]:
    if op.name == "rabbet.require":
        given = attribute_values(op)
        slack = given["rhs"] - given["lhs"]
        for claim in (slack, -slack) if given["predicate"] == "eq" else (slack,):
            yield claim, given["message"]
    elif op.name == "rabbet.local":
        for extent in tiled.shape_of(op.result):
            yield extent, f"the extent {extent} of a local must not be negative"
    elif (access := tiled.accesses.get(op)) is not None:
        shape = tiled.shape_of(access.buffer)
        spans = zip(access.starts, access.sizes, access.stops, shape, strict=True)
        for axis, (start, size, stop, extent) in enumerate(spans):
            index = f"the index {start}" if size == 1 else f"the range {start}:{stop}"
            for claim in (size, start, extent - stop):
                yield claim, f"{index} must lie within axis {axis}, of extent {extent}"


def _check_grid(tiled: Tiled) -> None:
    """Only the end of a launch waits for all cores or blocks."""
    outermost = next((loop for loop in tiled.loops.values() if loop.is_parallel), None)
    if outermost is None or tiled.grid:
        return
    beside = (op for op, loops in tiled.around.items() if not loops and op != outermost.op)
    other = next(op for op in beside if tiled.has_effect(op))
    raise VerifyError(
        "[tiled.grid] this is outside the kernel's parallel tiles, and all of them would have to "
        "wait for it, or it for them. Move it into that loop, or into a second kernel.",
        origin_of(other.location),
    )


def _check_independent(tiled: Tiled, loop: Loop) -> None:
    if is_certain((loop.step or 1) - loop.extent, tiled.around[loop.op]):
        return
    shared = [
        access
        for access in tiled.accesses.values()
        if loop in access.loops and loop not in tiled.loops_around(access.buffer)
    ]
    for write in (access for access in shared if access.is_write):
        for other in (write, *(access for access in shared if access.buffer == write.buffer)):
            if not any(_are_apart(write, other, axis, loop) for axis in range(len(write.starts))):
                what = "store to" if other.is_write else "read and store"
                raise VerifyError(
                    f"[tiled.race] two parallel tiles may {what} one element. Index an axis by "
                    "each tile of kernel.tiles, or use kernel.steps, whose tiles run in order.",
                    origin_of(other.op.location),
                )


def _are_apart(a: Access, b: Access, axis: int, loop: Loop) -> bool:
    """Whether `a` in one tile of `loop`, and `b` in another, have no index in common."""

    def lies_in(access: Access, window: tuple[Extent, Extent]) -> bool:
        claims = access.starts[axis] - window[0], window[1] - access.stops[axis]
        return all(is_certain(claim, access.loops) for claim in claims)

    def precedes(first: Access, second: Access) -> bool:
        start = in_any_iteration(second.starts[axis], second.loops, first.loops.index(loop))
        return is_nonnegative(start - in_any_iteration(first.stops[axis], first.loops))

    if loop.step and a.starts[axis] == b.starts[axis] and a.sizes[axis] == b.sizes[axis] == 1:
        rest = a.starts[axis] - loop.start // loop.step  # The index is the tile's number.
        inner = [x for each in (a, b) for x in each.loops[each.loops.index(loop) :]]
        if not any(each.changes(rest) for each in inner):
            return True

    windows = filter(None, (_window(access, axis, loop) for access in (a, b)))
    return any(lies_in(a, w) and lies_in(b, w) for w in windows) or precedes(a, b) or precedes(b, a)


def _window(access: Access, axis: int, loop: Loop) -> tuple[Extent, Extent] | None:
    """A range that begins where `access` does, and that is the tile's alone: the tile, scaled."""
    inner = access.loops[access.loops.index(loop) + 1 :]
    firsts = {each.start_name: 0 for each in inner} | {each.size_name: 1 for each in inner}
    low = substitute(access.starts[axis], firsts)
    scale = substitute(low, {loop.start_name: loop.start + 1}) - low
    for width, edge in ((scale, loop.start), (-scale, loop.start + loop.size)):
        if is_nonnegative(width) and not any(map(loop.changes, (scale, low - scale * edge))):
            return low, low + width * loop.size
    return None


def is_overwritten(tiled: Tiled, buffer: ir.Value) -> bool:
    """Whether `buffer` is never read and certainly all written, so what it held is of no use."""
    accesses, shape = tiled.accesses_of(buffer), tiled.shape_of(buffer)
    if not all(access.is_write for access in accesses):
        return False
    boxes = [box for access in accesses if (box := _written(access, shape)) is not None]
    whole = [(0, extent, 1) for extent in shape]
    return whole in boxes or any(
        _fill([b[axis] for b in boxes if [*b[:axis], whole[axis], *b[axis + 1 :]] == whole], extent)
        for axis, extent in enumerate(shape)
    )


_Span = tuple[Extent, Extent, int]  # a start, a count and a stride


def _written(access: Access, shape: tuple[Extent, ...]) -> list[_Span] | None:
    """Along each axis, what a write reaches over all iterations, if each axis has its own loop."""
    spans: list[_Span] = []
    left = list(access.loops)
    for start, size, stride in zip(access.starts, access.sizes, access.strides, strict=True):
        for loop in (each for each in access.loops if each.changes(start)):
            forwards = start - stride * loop.start
            backwards = start - stride * (loop.extent - loop.start - loop.size)
            start = backwards if loop.changes(forwards) else forwards
            if loop not in left or size != loop.size:
                return None
            left.remove(loop)
            size = loop.extent
        spans.append((start, size, stride))
    extents = [extent for span in spans for extent in span[:2]]
    if any(loop.changes(extent) for loop, extent in product(access.loops, extents)):
        return None
    # Any other loop must run at least once, unless the buffer is empty.
    runs = (loop.extent in shape or is_nonnegative(loop.extent - 1) for loop in left)
    return spans if all(runs) else None


def _fill(spans: list[_Span], extent: Extent) -> bool:
    """Whether the spans hold all indices below `extent`: end to end, or interleaved."""
    reached: set[Extent] = {0}
    for _ in spans:
        reached |= {
            start + size for start, size, stride in spans if stride == 1 and start in reached
        }
    return extent in reached or any(
        size * stride == extent and all((start, size, stride) in spans for start in range(stride))
        for _, size, stride in spans
    )
