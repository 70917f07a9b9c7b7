"""Shares the arena among tensors whose lives do not overlap.

Sizes may be symbolic, so the arena is a list of slots and not of offsets. A tensor takes the most
recently freed slot that fits it, which is the likeliest to be in cache. Failing that it grows a
free slot, and only then adds one. The search is bounded, so the work is linear.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, islice

from rabbet_lowering.plan.draft import Tensor
from rabbet_runtime.extent import Extent, evaluate, is_nonnegative, symbols
from rabbet_runtime.program import Slot

_SEARCH_DEPTH = 16
_MOST_SIZES = 4
# A small tensor in a large slot would make the next large tensor need another, if there is one.
_MOST_WASTE = 2
# To compare sizes roughly, every symbol is taken to be this, and no size to be below the other.
_TYPICAL_SYMBOL = 64
_NEGLIGIBLE_BYTES = 256


def assign_slots(tensors: Sequence[Tensor], bound_symbols: Sequence[str]) -> None:
    """Set the `index` of each of `tensors`."""
    order = {symbol: stage for stage, symbol in enumerate(bound_symbols, start=1)}
    slots: list[_Slot] = []
    # The runtime places a slot anew when the last of its symbols is bound, so stages cannot share.
    free: defaultdict[int, _FreeSlots] = defaultdict(_FreeSlots)

    starts = [(tensor.start, False, tensor) for tensor in tensors]
    ends = [(tensor.end, True, tensor) for tensor in tensors]
    events = sorted(starts + ends, key=lambda event: event[:2])
    asked = (0 if is_end else _estimate(tensor.size) for _, is_end, tensor in reversed(events))
    largest_to_come = reversed(list(accumulate(asked, max)))
    for (_, is_end, tensor), largest in zip(events, largest_to_come, strict=True):
        if is_end:
            slot = slots[tensor.index]
            free[slot.stage].add(slot)
            continue
        size = tensor.size
        stage = stage_of(size, order)
        if (taken := free[stage].take(size, largest)) is None:
            taken = _Slot(len(slots), stage, (size,), _estimate(size))
            slots.append(taken)
        tensor.index = taken.index


def stage_of(size: Extent, order: Mapping[str, int]) -> int:
    """Which `bind`, counting from 1 in this `order`, is the last that the size waits for."""
    return max((order.get(name, 0) for name in symbols_in(size)), default=0)


def slot_for(sizes: Iterable[Extent]) -> Slot:
    """The slot that holds each of these sizes in turn."""
    return Slot(reduce(_grown, sizes, ()))


def _grown(sizes: tuple[Extent, ...], size: Extent) -> tuple[Extent, ...]:
    if any(_covers(own, size) for own in sizes):
        return sizes
    return (*(own for own in sizes if not _covers(size, own)), size)


@dataclass(eq=False)
class _Slot:
    index: int
    stage: int
    sizes: tuple[Extent, ...]
    estimate: int

    def fits(self, size: Extent) -> bool:
        return any(_covers(own, size) for own in self.sizes)

    def grow(self, size: Extent) -> None:
        self.sizes = _grown(self.sizes, size)
        self.estimate = max(self.estimate, _estimate(size))


class _FreeSlots:
    """Free slots in the order of freeing: all together, and by the size that each last grew to."""

    def __init__(self) -> None:
        self._all: OrderedDict[_Slot, None] = OrderedDict()
        self._by_size: defaultdict[Extent, OrderedDict[_Slot, None]] = defaultdict(OrderedDict)

    def add(self, slot: _Slot) -> None:
        self._all[slot] = self._by_size[slot.sizes[-1]][slot] = None

    def take(self, size: Extent, largest_to_come: int) -> _Slot | None:
        slot = self._choose(size, largest_to_come)
        if slot is not None:
            del self._all[slot], self._by_size[slot.sizes[-1]][slot]
            if not slot.fits(size):
                slot.grow(size)
        return slot

    def _choose(self, size: Extent, largest_to_come: int) -> _Slot | None:
        limit = _MOST_WASTE * _estimate(size)
        latest = list(islice(reversed(self._all), _SEARCH_DEPTH))
        recent = [slot for slot in latest if slot.estimate <= limit]
        for slot in recent + (latest if largest_to_come <= limit else []):
            if slot.fits(size):
                return slot
        if self._by_size.get(size):
            return next(reversed(self._by_size[size]))
        growable = [slot for slot in recent if len(slot.sizes) < _MOST_SIZES]
        return max(growable, key=lambda slot: slot.estimate, default=None)


symbols_in = lru_cache(maxsize=1 << 12)(symbols)


@lru_cache(maxsize=1 << 12)
def _covers(larger: Extent, smaller: Extent) -> bool:
    return is_nonnegative(larger - smaller)


@lru_cache(maxsize=1 << 12)
def _estimate(size: Extent) -> int:
    return max(evaluate(size, dict.fromkeys(symbols(size), _TYPICAL_SYMBOL)), _NEGLIGIBLE_BYTES)
