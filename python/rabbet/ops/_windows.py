"""Convolution and pooling, on tensors [batch, channels, spatial...] as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from rabbet._graph.builder import operation
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import along, reshaped, rounded_once, stretched
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import as_integer, as_sequence
from rabbet._graph.tensor import Tensor
from rabbet._graph.transposed_conv import transposed_conv
from rabbet._graph.windows import Pads, Window, halves
from rabbet_runtime.extent import Extent, is_nonnegative

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["valid", "same"]


def _per_axis(value: PerAxis, count: int, what: str, least: int = 1) -> list[int]:
    values = [as_integer(item, what) for item in as_sequence(value)]
    values = values * count if len(values) == 1 else values
    if len(values) != count or any(item < least for item in values):
        problem = f"{what} {value} is not valid for {count} axes"
        fix = f"give one integer, or one for each axis, of at least {least}"
        raise shape_error("window.geometry", problem, fix)
    return values


def _spatial_rank(x: Tensor) -> int:
    if x.ndim < 3:
        problem = f"a tensor of rank {x.ndim} has no spatial axis"
        raise shape_error("window.rank", problem, "shape it [batch, channels, spatial...]")
    return x.ndim - 2


def _window(kernel: Sequence[Extent], stride: PerAxis, dilation: PerAxis) -> Window:
    rank = len(kernel)
    return Window(kernel, _per_axis(stride, rank, "stride"), _per_axis(dilation, rank, "dilation"))


def _kernel_window(x: Tensor, weight: Tensor, stride: PerAxis, dilation: PerAxis) -> Window:
    if weight.ndim != _spatial_rank(x) + 2:
        problem = f"the weight has rank {weight.ndim}, and the input {x.ndim}"
        raise shape_error("window.rank", problem, "give the weight an extent for each spatial axis")
    return _window(weight.shape[2:], stride, dilation)


def _pool_window(
    x: Tensor, kernel_size: PerAxis, stride: PerAxis | None, dilation: PerAxis
) -> Window:
    kernel = _per_axis(kernel_size, _spatial_rank(x), "kernel_size")
    return _window(kernel, kernel if stride is None else stride, dilation)


def _pads(padding: Padding, window: Window, x: Tensor) -> Pads:
    if isinstance(padding, str) and padding == "same":
        return list(map(_same_padding, window.shortfalls(x.shape[2:])))
    return _explicit_pads(padding, x.ndim - 2)


def _same_padding(shortfall: Extent) -> tuple[Extent, Extent]:
    if is_nonnegative(-shortfall):
        return 0, 0
    if not is_nonnegative(shortfall):
        problem = "'same' padding of a free extent needs a window at least as long as its stride"
        raise shape_error("window.padding", problem, "give the padding in numbers")
    return halves(shortfall, is_odd_last=True)


def _explicit_pads(padding: Padding, count: int) -> list[tuple[int, int]]:
    items = (0,) if isinstance(padding, str) and padding == "valid" else as_sequence(padding)
    items = items * count if len(items) == 1 else items
    if len(items) != count:
        problem = f"the padding {padding} is not for {count} axes"
        fix = "give a width or a (before, after) pair for each spatial axis"
        raise shape_error("window.padding", problem, fix)
    return [(low, high) for low, high in (_per_axis(item, 2, "padding", 0) for item in items)]


def _biased(
    convolve: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    def formula(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        y = convolve(x, weight)
        return y + along(stretched(bias, [y.shape[1]]), 1, y.ndim)

    return convolve(x, weight) if bias is None else rounded_once(formula, x, weight, bias)


@operation
def conv(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve in one to three dimensions. `weight` is [outputs, channels / groups, kernel...].

    `padding` is "valid", "same", a width, or a width or a (before, after) pair for each axis.
    """
    window = _kernel_window(x, weight, stride, dilation)
    pads = _pads(padding, window, x)
    return _biased(lambda x, weight: window.convolve(x, weight, pads, groups), x, weight, bias)


@operation
def conv_transpose(
    x: Tensor,
    /,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: int | Sequence[int | Sequence[int]] = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv`. `weight` is [channels, outputs / groups, kernel...].

    `padding` is taken off both ends of the result, and `output_padding` is added to its far end.
    """
    window = _kernel_window(x, weight, stride, dilation)
    if isinstance(padding, str):
        problem = f"a transposed convolution has no padding {padding!r}"
        raise shape_error("window.padding", problem, "give the padding in numbers")
    crops = _explicit_pads(padding, x.ndim - 2)
    extras = _per_axis(output_padding, x.ndim - 2, "output_padding", 0)
    channels, *rest = weight.shape
    if as_integer(groups, "groups") < 1 or channels % groups != 0:
        problem = f"{channels} channels do not make {groups} groups"
        raise shape_error("conv.groups", problem, "use a divisor of the channels")
    grouped = reshaped(weight, (groups, channels // groups, *rest))
    trims = [(low, high - extra) for (low, high), extra in zip(crops, extras, strict=True)]
    geometry = window.strides, window.dilations, trims
    return _biased(lambda x, weight: transposed_conv(x, weight, *geometry), x, grouped, bias)


@operation
def max_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest element of each window. `stride` defaults to `kernel_size`.

    With `ceil_mode`, a last window that hangs over the end counts too.
    """
    window = _pool_window(x, kernel_size, stride, dilation)
    pads = _pads(padding, window, x)
    pads = window.rounded_up(x.shape[2:], pads) if ceil_mode else pads
    return window.pool(x, "max", pads, lowest(x.dtype))


@operation
def avg_pool(
    x: Tensor,
    /,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. Padding counts as zeros if `count_include_pad`."""
    window = _pool_window(x, kernel_size, stride, 1)
    given = _pads(padding, window, x)
    pads = window.rounded_up(x.shape[2:], given) if ceil_mode else given
    return window.average(x, pads, given if count_include_pad else None)
