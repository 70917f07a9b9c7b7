"""The cotangents of the operands of `conv` and `pool`, from that of the result, `g`."""

from __future__ import annotations

from collections.abc import Sequence

from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet._graph.operands import as_tensor, padded, positions, reshaped, transposed
from rabbet._graph.shapes import Shape
from rabbet._graph.tensor import Tensor
from rabbet._graph.transposed_conv import transposed_conv
from rabbet_runtime.extent import Extent, product

_BY_PASSES = "only the compiler's passes change a layout"


def conv_input(
    g: Tensor,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    assert not channels_last, _BY_PASSES
    outputs, *rest = weight.shape
    grouped = reshaped(weight, (groups, outputs // groups, *rest))
    spread = transposed_conv(g, grouped, strides, dilations, [(0, 0)] * len(strides))
    return _extended(spread, x.shape)


def conv_weight(
    g: Tensor,
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    channels_last: bool,
) -> Tensor:
    """`g` slides over the input, with the batch as the channels that are summed."""
    assert not channels_last, _BY_PASSES
    (batch, channels, *sizes), rank = x.shape, x.ndim
    x = reshaped(x, (batch, groups, channels // groups, *sizes))
    x = transposed(x, [2, 1, 0, *range(3, rank + 1)])
    x = reshaped(x, (channels // groups, groups * batch, *sizes))
    taps = prim.conv(x, ops.moveaxis(g, 0, 1), dilations, strides, groups)
    return prim.slice(ops.moveaxis(taps, 0, 1), [0] * rank, weight.shape, [1] * rank)


def pool_input(
    g: Tensor,
    y: Tensor,
    x: Tensor,
    *,
    kind: str,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    if kind == "sum":
        reach = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
        spread = prim.pad(g, as_tensor(0, g.dtype), reach, reach, [s - 1 for s in strides])
        return _extended(prim.pool(spread, "sum", window, [1] * x.ndim, dilations), x.shape)

    def offsets(counts: Sequence[Extent], steps: Sequence[int]) -> Tensor:
        """Where a grid of `counts` points, `steps` apart, lies in the flattened input."""
        terms = (
            positions(count, axis, x.ndim) * (step * product(x.shape[axis + 1 :]))
            for axis, (count, step) in enumerate(zip(counts, steps, strict=True))
        )
        return reshaped(sum(terms, as_tensor(0)), [product(counts)])

    # A window's cotangent goes to the first of its extremes.
    flat, corners, taps = (
        reshaped(x, [x.size]),
        offsets(g.shape, strides),
        offsets(window, dilations),
    )
    first = prim.arg_reduce(prim.gather(flat, [corners[:, None] + taps]), kind, 1)
    places = corners + prim.gather(taps, [first])
    total = prim.scatter(ops.zeros_like(flat), reshaped(g, [g.size]), [places], kind="sum")
    return reshaped(total, x.shape)


def _extended(x: Tensor, shape: Shape) -> Tensor:
    """`x` with zeros for the elements at the end that no window covers."""
    return padded(x, [(0, full - own) for full, own in zip(shape, x.shape, strict=True)], 0)
