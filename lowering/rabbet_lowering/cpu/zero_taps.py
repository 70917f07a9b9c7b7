"""Skips the taps of a convolution at which a tile would read only zeros.

Over half of a widely dilated window can lie in the padding. That is a launch of its own, so the
tile finds out by looking: at one vector of each row, unless those are all zero.
"""

from __future__ import annotations

from functools import reduce
from operator import or_

import numpy as np

from rabbet_lowering.cpu.task import Task
from rabbet_lowering.cpu.tiles import Source
from rabbet_lowering.emit.control import branch
from rabbet_lowering.emit.scalar import Val, any_lane, constant
from rabbet_lowering.kernel.contraction import Contraction
from rabbet_lowering.kernel.indices import Lanes
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.tensor import Tensor
from rabbet_runtime.extent import Extent

_LEAST_SHARE = 0.06  # of the taps
_LEAST_SPAN = 6  # pixels, or no whole tile would lie in the padding
_FEWEST_CHANNELS = 32
_TYPICAL_SIDE, _TYPICAL_LENGTH = 64, 512  # of an image and of a sequence, where they are free


def pays_to_skip(task: Task, weight: Tensor) -> bool:
    """Whether many taps would be zero under "same" padding. Zero times infinity is not zero."""
    of, lanes = Contraction(task), task.machine.lanes("f32")
    anchor, share = of.anchor, 0.0
    windows = [sorted(terms) for terms in anchor.maps[0].dimensions if len(terms) == 2]
    typical = _TYPICAL_SIDE if len(windows) > 1 else _TYPICAL_LENGTH
    for (pixel, stride), (tap, dilation) in windows:
        side, taps = anchor.loops[pixel], anchor.loops[tap]
        if isinstance(taps, int) and (span := (taps - 1) * dilation) >= _LEAST_SPAN:
            share += span / (4 * (side * stride if isinstance(side, int) else typical))
    channels = of.depth[-1]
    is_deep = isinstance(channels, int) and channels >= _FEWEST_CHANNELS
    if share < _LEAST_SHARE or not (is_deep and of.is_contiguous_in_depth(0, lanes)):
        return False
    return all(np.isfinite(x).all() for x in task.launches.contents(task.kernel, weight))


def has_nonzeros(task: Task, read: Source, rows: Index, first: Index, count: Extent) -> Val:
    """Whether `rows` have a bit set, in `count` channels of one tap from the `first` on."""
    lanes, (*tap, start) = Lanes(task.machine.lanes("f32")), first

    def merged(channel: Extent, on: Lanes, before: list[Val]) -> list[Val]:
        values = (read(row, (*tap, start + channel), on).convert("bitcast", "i32") for row in rows)
        return [reduce(or_, (*before, *values))]

    def in_any_channel() -> list[Val]:
        none = constant(0, "i32", lanes.width)
        (bits,) = task.sweep(count, lanes.width, merged, [none])
        return [any_lane(bits.ne(0))]

    is_seen = any_lane(merged(lanes.lane, lanes, [])[0].ne(0))
    return branch(is_seen, lambda: [is_seen], in_any_channel)[0]
