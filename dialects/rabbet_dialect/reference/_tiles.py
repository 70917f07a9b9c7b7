"""The buffers and the tiles of a `rabbet.tiled`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from mlir import ir

from rabbet_dialect.diagnostics import origin_of
from rabbet_dialect.reference._elementwise import Array
from rabbet_dialect.types import attribute_values, dtype_of, shape_of, tensor_in
from rabbet_runtime.errors import RequirementError
from rabbet_runtime.extent import evaluate

# Where the schedule would choose. It is odd, so that a kernel that counts on some size shows it.
_STEP = 37


def buffers(
    op: ir.OpView, operands: list[Array], symbols: Mapping[str, int]
) -> tuple[list[Array], list[Array]]:
    """What the body takes, and those of them that are the results."""
    updates = attribute_values(op).get("updates", ())
    inputs = [np.array(x) if position in updates else x for position, x in enumerate(operands)]
    fresh = [zeros(type_, symbols) for type_ in op.results.types[: len(op.results) - len(updates)]]
    return inputs + fresh, fresh + [inputs[position] for position in updates]


def zeros(type_: ir.Type, symbols: Mapping[str, int]) -> Array:
    tensor = tensor_in(type_)
    shape = [evaluate(extent, symbols) for extent in shape_of(tensor)]
    if min(shape, default=0) < 0:
        raise RequirementError(f"a kernel's buffer would have the shape {shape}")
    return np.zeros(shape, dtype_of(tensor))


def tiles(loop: ir.OpView, symbols: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The values of the loop's symbols in each iteration."""
    options = attribute_values(loop)
    extent, step = evaluate(options["extent"], symbols), options.get("step", _STEP)
    for start in range(0, extent, step):
        yield {options["start"]: start, options["size"]: min(step, extent - start)}


def elements(access: ir.OpView, buffer: Array, tile: ir.Type, symbols: Mapping[str, int]) -> Array:
    """A view of what a read or a write reaches."""
    options = attribute_values(access)
    key: list[Any] = []
    spans = zip(options["starts"], shape_of(tile), options["strides"], buffer.shape, strict=True)
    for axis, (first, count, stride, extent) in enumerate(spans):
        start, size = evaluate(first, symbols), evaluate(count, symbols)
        stop = start + (size - 1) * stride + 1
        if min(start, size) < 0 or stop > extent:
            index = f"the index {start}" if size == 1 else f"the range {start}:{stop}"
            message = f"{index} must lie within axis {axis}, of extent {extent}"
            raise RequirementError(message, origin_of(access.location))
        key.append(slice(start, start + size * stride, stride))
    key.append(...)  # which makes a view even at rank 0
    view: Array = buffer[tuple(key)]
    return view
