"""One row of a sort: by radix, unless it is short, or only its first few entries are wanted."""

from __future__ import annotations

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import Val, apply, bits, constant
from rabbet_lowering.kernel.along_axis import Entries, Rows, heap_sort
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent, is_nonnegative, minimum

_DIGITS = 256
_SHORTEST = 64
_LONGEST = 1 << 22  # Every thread has scratch memory for two copies of a row.
_FEW_WANTED = 32  # One entry in so many is quicker to find with a heap.


def sort_row(task: Task, before: Index, after: Index) -> None:
    entries, (length,) = Entries(task, before, after), Rows.of(task.kernel).along
    width = bits(entries.values.element)

    def by_heap() -> list[Val]:
        heap_sort(task, before, after, task.machine.lanes("f32"))
        return []

    def by_radix() -> list[Val]:
        _radix_sort(task, entries, length)
        return []

    is_most = entries.first is None or is_nonnegative(_FEW_WANTED * entries.first - length)
    if not is_most or width < 8:
        by_heap()
        return
    is_long, fits = task.indices.less(_SHORTEST, length), task.indices.less(length, _LONGEST)
    branch(is_long, lambda: branch(fits, by_radix, by_heap), by_heap)


def _radix_sort(task: Task, entries: Entries, length: Extent) -> None:
    """A byte at a time from the lowest, between two halves of scratch. Each pass is stable."""
    indices, width, room = task.indices, bits(entries.values.element), minimum(length, _LONGEST)
    keys, places = task.scratch(f"i{width}", 2 * room), task.scratch("i32", 2 * room)
    starts = task.scratch("i32", _DIGITS)
    with indices.loops([length]) as nest:
        key, position = entries.given(nest.index[0])
        keys.store(nest.index[0], key)
        places.store(nest.index[0], position.convert("trunci", "i32"))

    def index(number: Val) -> Extent:
        return indices.variable(number.convert("index_cast", "index"))

    with indices.loops([width // 8]) as passes:
        source, destination = ((passes.index[0] + i) % 2 * length for i in (0, 1))
        shift = indices.emit(8 * passes.index[0]).convert("index_cast", f"i{width}")

        def digit(key: Val) -> Extent:
            byte = apply("arith.shrui", key, shift).convert("trunci", "i8")
            return index(byte.convert("extui", "i32"))

        with indices.loops([_DIGITS]) as nest:
            starts.store(nest.index[0], constant(0, "i32"))
        with indices.loops([length]) as nest:
            bucket = digit(keys.load(source + nest.index[0]))
            starts.store(bucket, starts.load(bucket) + 1)
        with indices.loops([_DIGITS], [constant(0, "i32")]) as nest:
            count = starts.load(nest.index[0])
            starts.store(nest.index[0], nest.carried[0])
            nest.carried = [nest.carried[0] + count]
        with indices.loops([length]) as nest:
            bucket = digit(key := keys.load(source + nest.index[0]))
            starts.store(bucket, (start := starts.load(bucket)) + 1)
            keys.store(destination + index(start), key)
            places.store(destination + index(start), places.load(source + nest.index[0]))

    wanted = entries.wanted(length)
    with indices.loops([wanted]) as nest:
        place = places.load(width // 8 % 2 * length + nest.index[0])
        entries.finish(nest.index[0], place.convert("extui", "i64"))
    with indices.loops([length - wanted]) as nest:
        entries.clear(wanted + nest.index[0])
