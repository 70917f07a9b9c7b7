"""One row of a sort, with hardly a branch that depends on the data.

The entries that may be wanted are copied to scratch memory, and sorted there: a few by counting
each one's rank, and more by radix. Only if they do not fit does it take a heap, in the results.
"""

from __future__ import annotations

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import (
    Val,
    any_lane,
    apply,
    bits,
    both,
    compare,
    constant,
    fold_lanes,
    select,
)
from rabbet_lowering.kernel.along_axis import Entries, Rows, heap_sort
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, minimum

_DIGITS = 256
_MOST_COUNTED = 96
_MOST_ENTRIES = 1 << 22  # Every thread has scratch memory for two copies of them.
_ROOM_PER_GROUP = 16


def sort_row(task: Task, before: Index, after: Index) -> None:
    entries, (length,) = Entries(task, before, after), Rows.of(task.kernel).along

    def by_heap() -> list[Val]:
        heap_sort(task, before, after, task.machine.lanes("f32"))
        return []

    if bits(entries.values.element) < 8:
        by_heap()
        return
    row, less = _Row(task, entries, length), task.indices.less
    count = row.collect()
    branch(both(less(count, row.room + 1), less(length, 2**31)), lambda: row.sort(count), by_heap)


class _Row:
    """Keys, and their places in the input. Each buffer has two halves, and a vector to spare."""

    def __init__(self, task: Task, entries: Entries, length: Extent) -> None:
        self._task, self._entries, self._length = task, entries, length
        self._key = f"i{bits(entries.values.element)}"
        self._lanes = lanes = Lanes(task.machine.lanes(self._key))
        self._groups = ceildiv(2 * (entries.first or 0), lanes.width) * lanes.width
        if is_nonnegative(2 * self._groups - length):
            self._groups = 0
        most = _ROOM_PER_GROUP * self._groups if self._groups else length
        self.room = minimum(minimum(length, most), _MOST_ENTRIES)
        self._keys, self._places = (
            task.scratch(element, 2 * self.room + lanes.width) for element in (self._key, "i32")
        )

    def collect(self) -> Extent:
        """Copy the entries that may be wanted, in order. Returns how many, even past `room`."""
        task, indices, keys = self._task, self._task.indices, self._keys
        if not self._groups:

            def copy(at: Extent, lanes: Lanes, _: list[Val]) -> None:
                key, place = self._entries.given(at, lanes)
                keys.store(at, key, lanes)
                self._places.store(at, place.convert("trunci", "i32"), lanes)

            task.sweep(self.room, self._lanes.width, copy)
            return self._length

        def spot(count: Val) -> Extent:
            return indices.minimum(indices.variable(count), self.room)

        def sift(at: Extent, lanes: Lanes, counts: list[Val]) -> list[Val]:
            key = self._entries.given(at, lanes)[0].broadcast(lanes.width)

            def keep() -> list[Val]:
                start, first = spot(counts[0]), at - lanes.lane
                keys.store(start + lanes.lane, key, self._lanes)
                size = indices.minimum(self._length - first, lanes.width)
                with indices.loops([size], counts) as nest:
                    own, end = keys.load(start + nest.index[0]), spot(nest.carried[0])
                    keys.store(end, own)
                    place = indices.emit(first + nest.index[0]).convert("index_cast", "i32")
                    self._places.store(end, place)
                    nest.carried[0] += select(compare("ule", own, worst), indices.emit(1), 0)
                return nest.carried

            return branch(any_lane(compare("ule", key, worst)), keep, lambda: counts)

        worst = self._threshold()
        (count,) = task.sweep(self._length, self._lanes.width, sift, [indices.emit(0)])
        return indices.variable(count)

    def _threshold(self) -> Val:
        """A key that few more than the wanted entries reach.

        The row is dealt into twice as many groups as entries are wanted. Half of the groups' best
        keys reach this one, which is found a bit at a time.
        """
        indices, lanes, groups = self._task.indices, self._lanes, self._groups
        bests, vectors = self._task.scratch(self._key, groups), groups // lanes.width
        with indices.loops([vectors]) as nest:
            bests.store(nest.index[0] * lanes.width + lanes.lane, constant(-1, self._key), lanes)
        with indices.loops([self._length // groups, vectors]) as nest:
            at = nest.index[1] * lanes.width + lanes.lane
            key, _ = self._entries.given(nest.index[0] * groups + at, lanes)
            bests.store(at, apply("arith.minui", bests.load(at, lanes), key), lanes)
        start = [constant(0, self._key), constant(1 << bits(self._key) - 1, self._key)]
        with indices.loops([bits(self._key)], start) as steps:
            found, bit = steps.carried
            with indices.loops([vectors], [constant(0, "i32", lanes.width)]) as nest:
                best = bests.load(nest.index[0] * lanes.width + lanes.lane, lanes)
                nest.carried[0] += compare("ult", best, found | bit).convert("extui", "i32")
            is_short = fold_lanes(Val.__add__, nest.carried[0]) < (self._entries.first or 0)
            steps.carried = [select(is_short, found | bit, found), apply("arith.shrui", bit, 1)]
        return steps.carried[0]

    def sort(self, count: Extent) -> list[Val]:
        """Fill the results from the `count` entries that were collected."""
        task, indices, entries = self._task, self._task.indices, self._entries
        is_few = indices.less(count, _MOST_COUNTED)
        (start,) = branch(is_few, lambda: self._by_counting(count), lambda: self._by_radix(count))
        wanted = entries.wanted(self._length)
        with indices.loops([wanted]) as nest:
            place = self._places.load(indices.variable(start) + nest.index[0])
            entries.finish(nest.index[0], place.convert("extui", "i64"))
        rest = self._length - wanted
        task.sweep(rest, self._lanes.width, lambda at, on, _: entries.clear(wanted + at, on))
        return []

    def _by_counting(self, count: Extent) -> list[Val]:
        """An entry's rank is how many come before it. Returns where the sorted places start."""
        task, buffers = self._task, (self._keys, self._places)
        with task.indices.loops([count]) as nest:
            key, place = (buffer.load(nest.index[0]) for buffer in buffers)

            def add(at: Extent, lanes: Lanes, ranks: list[Val]) -> list[Val]:
                keys, places = (buffer.load(at, self._lanes) for buffer in buffers)
                precedes = self._entries.precedes((keys, places), (key, place))
                precedes = precedes if lanes.mask is None else precedes & lanes.mask
                return [ranks[0] + precedes.convert("extui", "i32")]

            width = self._lanes.width
            (ranks,) = task.sweep(count, width, add, [constant(0, "i32", width)])
            self._places.store(count + self._index(fold_lanes(Val.__add__, ranks)), place)
        return [task.indices.emit(count)]

    def _by_radix(self, count: Extent) -> list[Val]:
        """A byte at a time from the lowest, between the two halves. Each pass is stable."""
        indices, keys, places = self._task.indices, self._keys, self._places
        starts, passes = self._task.scratch("i32", _DIGITS), bits(self._key) // 8
        with indices.loops([passes]) as outer:
            source, destination = ((outer.index[0] + i) % 2 * count for i in (0, 1))
            shift = indices.emit(8 * outer.index[0]).convert("index_cast", self._key)

            def digit(key: Val) -> Extent:
                byte = apply("arith.shrui", key, shift).convert("trunci", "i8")
                return self._index(byte.convert("extui", "i32"))

            with indices.loops([_DIGITS]) as nest:
                starts.store(nest.index[0], constant(0, "i32"))
            with indices.loops([count]) as nest:
                bucket = digit(keys.load(source + nest.index[0]))
                starts.store(bucket, starts.load(bucket) + 1)
            with indices.loops([_DIGITS], [constant(0, "i32")]) as nest:
                size = starts.load(nest.index[0])
                starts.store(nest.index[0], nest.carried[0])
                nest.carried = [nest.carried[0] + size]
            with indices.loops([count]) as nest:
                bucket = digit(key := keys.load(source + nest.index[0]))
                starts.store(bucket, (start := starts.load(bucket)) + 1)
                at = destination + self._index(start)
                keys.store(at, key)
                places.store(at, places.load(source + nest.index[0]))
        return [indices.emit(passes % 2 * count)]

    def _index(self, number: Val) -> Extent:
        return self._task.indices.variable(number.convert("index_cast", "index"))
