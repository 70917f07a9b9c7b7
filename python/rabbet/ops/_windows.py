"""Convolution and pooling, on tensors [batch, channels, spatial...] as in PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from rabbet._graph import primitives as prim
from rabbet._graph.builder import operation
from rabbet._graph.dtypes import lowest
from rabbet._graph.operands import in_full_precision, padded, reshaped, stretched
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import as_integer, as_sequence
from rabbet._graph.tensor import Tensor
from rabbet._graph.transposed_conv import transposed_conv
from rabbet.ops._creation import ones
from rabbet_runtime.extent import Extent, ceildiv, is_nonnegative, product

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["valid", "same"]
_Widths: TypeAlias = list[tuple[Extent, Extent]]

_UNPADDED: _Widths = [(0, 0), (0, 0)]  # the batch and the channels


@dataclass(frozen=True)
class _Window:
    """How a window moves along one axis."""

    size: Extent
    stride: int
    dilation: int

    @property
    def reach(self) -> Extent:
        return (self.size - 1) * self.dilation + 1

    def same_padding(self, extent: Extent) -> tuple[Extent, Extent]:
        """The padding that gives ceil(extent / stride) results, with the odd element last."""
        total = (ceildiv(extent, self.stride) - 1) * self.stride + self.reach - extent
        if is_nonnegative(-total):
            return 0, 0
        if not is_nonnegative(total):
            problem = (
                "'same' padding of a free extent needs a window at least as long as its stride"
            )
            raise shape_error("window.padding", problem, "give the padding in numbers")
        return total // 2, total - total // 2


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


def _windows(sizes: Sequence[Extent], stride: PerAxis, dilation: PerAxis) -> list[_Window]:
    strides = _per_axis(stride, len(sizes), "stride")
    return list(map(_Window, sizes, strides, _per_axis(dilation, len(sizes), "dilation")))


def _kernel_windows(x: Tensor, weight: Tensor, stride: PerAxis, dilation: PerAxis) -> list[_Window]:
    if weight.ndim != _spatial_rank(x) + 2:
        problem = f"the weight has rank {weight.ndim}, and the input {x.ndim}"
        raise shape_error("window.rank", problem, "give the weight an extent for each spatial axis")
    return _windows(weight.shape[2:], stride, dilation)


def _widths(padding: Padding, windows: Sequence[_Window], x: Tensor) -> _Widths:
    """The padding before and after each spatial axis."""
    if isinstance(padding, str) and padding == "same":
        return list(map(_Window.same_padding, windows, x.shape[2:]))
    return [*_explicit_widths(padding, len(windows))]


def _explicit_widths(padding: Padding, count: int) -> list[tuple[int, int]]:
    items = (0,) if isinstance(padding, str) and padding == "valid" else as_sequence(padding)
    items = items * count if len(items) == 1 else items
    if len(items) != count:
        problem = f"the padding {padding} is not for {count} axes"
        fix = "give a width or a (before, after) pair for each spatial axis"
        raise shape_error("window.padding", problem, fix)
    return [(low, high) for low, high in (_per_axis(item, 2, "padding", 0) for item in items)]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x
    per_channel = stretched(bias, [x.shape[1]])
    return x + reshaped(per_channel, [x.shape[1], *[1] * (x.ndim - 2)])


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
    windows = _kernel_windows(x, weight, stride, dilation)
    x = padded(x, _UNPADDED + _widths(padding, windows, x), False)
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    return _biased(prim.conv(x, weight, strides, dilations, groups), bias)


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
    windows = _kernel_windows(x, weight, stride, dilation)
    if isinstance(padding, str):
        problem = f"a transposed convolution has no padding {padding!r}"
        raise shape_error("window.padding", problem, "give the padding in numbers")
    crops = _explicit_widths(padding, len(windows))
    extras = _per_axis(output_padding, len(windows), "output_padding", 0)
    channels, *rest = weight.shape
    if as_integer(groups, "groups") < 1 or channels % groups != 0:
        problem = f"{channels} channels do not make {groups} groups"
        raise shape_error("conv.groups", problem, "use a divisor of the channels")
    grouped = reshaped(weight, (groups, channels // groups, *rest))
    trims = [(low, high - extra) for (low, high), extra in zip(crops, extras, strict=True)]
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    return _biased(transposed_conv(x, grouped, strides, dilations, trims), bias)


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
    windows = _pool_windows(x, kernel_size, stride, dilation)
    widths = _widths(padding, windows, x)
    widths = _with_overhang(widths, windows) if ceil_mode else widths
    return _pooled(padded(x, _UNPADDED + widths, lowest(x.dtype)), "max", windows)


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
    windows = _pool_windows(x, kernel_size, stride, 1)
    given = _widths(padding, windows, x)
    widths = _with_overhang(given, windows) if ceil_mode else given
    counted = given if count_include_pad else [(0, 0)] * len(windows)

    def formula(x: Tensor) -> Tensor:
        total = _pooled(padded(x, _UNPADDED + widths, 0), "sum", windows)
        if counted == widths:
            return total / product(window.size for window in windows)
        present = padded(ones((1, 1, *x.shape[2:]), dtype=x.dtype), _UNPADDED + counted, 1)
        rest = [(a - c, b - d) for (a, b), (c, d) in zip(widths, counted, strict=True)]
        return total / _pooled(padded(present, _UNPADDED + rest, 0), "sum", windows)

    return in_full_precision(formula, x)


def _pool_windows(
    x: Tensor, kernel_size: PerAxis, stride: PerAxis | None, dilation: PerAxis
) -> list[_Window]:
    sizes = _per_axis(kernel_size, _spatial_rank(x), "kernel_size")
    return _windows(sizes, sizes if stride is None else stride, dilation)


def _with_overhang(widths: _Widths, windows: Sequence[_Window]) -> _Widths:
    """Padding that rounds the number of windows up, but lets none start past the input."""
    extended = []
    for (low, high), window in zip(widths, windows, strict=True):
        room = as_integer(window.reach - 1 - high, "with ceil_mode, the padding")
        extended.append((low, high + max(0, min(window.stride - 1, room))))
    return extended


def _pooled(x: Tensor, kind: str, windows: Sequence[_Window]) -> Tensor:
    sizes = [as_integer(window.size, "kernel_size") for window in windows]
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    return prim.pool(x, kind, [1, 1, *sizes], [1, 1, *strides], [1, 1, *dilations])
