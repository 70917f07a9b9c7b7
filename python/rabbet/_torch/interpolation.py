"""`F.interpolate`, as PyTorch's kernels compute it.

PyTorch takes it apart before any back end can ask to keep it, into operators that lack the kernels'
shortcuts and roundings, and that need the sizes. So each call first becomes an operator of our own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from rabbet import ops
from rabbet._frontend.resizing import TRANSFORMS, Axis, Filter, interpolated
from rabbet._graph.operands import gathered
from rabbet._graph.tensor import Tensor
from rabbet._torch.table import Call, cast, converts, fixed

_NEAREST = ("nearest", "nearest-exact")
_FILTERED = ("linear", "bilinear", "trilinear", "bicubic")
_KERNELS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{mode}{rank}d": mode for mode, rank in zip(_FILTERED, (1, 2, 3, 2), strict=True)},
}

# Up to this height plus width, the kernel for channels-last images takes all the others too.
_SMALL_IMAGE = 128

torch.library.define(
    "rabbet::interpolate",
    "(Tensor x, SymInt[] sizes, float[]? scales, str mode, bool align_corners, bool antialias)"
    " -> Tensor",
)


@torch.library.register_fake("rabbet::interpolate")  # type: ignore[untyped-decorator]
def _traced(x: torch.Tensor, sizes: Sequence[int], *_: Any) -> torch.Tensor:
    layout = suggest_memory_format(x)
    return torch.empty([*x.shape[:2], *sizes], dtype=x.dtype, device=x.device, memory_format=layout)


def keep_whole(module: torch.fx.GraphModule) -> None:
    """Have a graph that Dynamo captured call our operator in place of `F.interpolate`."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = _REPLACEMENTS.get(node.target, node.target)
    module.recompile()


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    arguments = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    own = functional.interpolate(input, *arguments)
    sizes, scales = own.shape[2:], None
    if scale_factor is not None and not recompute_scale_factor:
        is_list = isinstance(scale_factor, list | tuple)
        scales = list(map(float, scale_factor if is_list else [scale_factor] * len(sizes)))
        # `2 * height` can be seen to fit other tensors, and PyTorch's `int(2.0 * height)` cannot.
        triples = zip(input.shape[2:], scales, sizes, strict=True)
        sizes = [old * int(scale) if scale.is_integer() else new for old, scale, new in triples]
    return _in_place_of(own, input, sizes, scales, mode, bool(align_corners), antialias)


def _in_place_of(own: torch.Tensor, x: torch.Tensor, sizes: Any, scales: Any, *how: Any) -> Any:
    """Our operator, if it can stand for PyTorch's `own` result, which has checked the arguments."""
    mode = how[0]
    if own.requires_grad or not (
        mode in _NEAREST or (mode in _FILTERED and own.is_floating_point())
    ):
        return own
    return torch.ops.rabbet.interpolate(x.to(own.dtype), sizes, scales, *how)


def _for_kernel(kernel: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """The replacement for one of the operators behind `F.interpolate`, as in an exported graph."""

    def upsample(*arguments: Any, **keywords: Any) -> Any:
        own = kernel(*arguments, **keywords)
        if keywords:
            return own
        x, _, *given = arguments
        aligns = mode not in _NEAREST and given.pop(0)
        given = list(given[0]) if given and isinstance(given[0], list | tuple) else given
        scales = [float(scale or 0) for scale in [*given, 0, 0, 0][: x.ndim - 2]]
        return _in_place_of(own, x, own.shape[2:], scales, mode, aligns, False)

    return upsample


def _upsample_bilinear(input: torch.Tensor, size: Any = None, scale_factor: Any = None) -> Any:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: _upsample_bilinear,
}
for _name, _mode in _KERNELS.items():
    _aten = getattr(torch.ops.aten, _name)
    for _kernel in (getattr(torch._C._nn, _name), _aten, _aten.default, _aten.vec):
        _REPLACEMENTS[_kernel] = _for_kernel(_kernel, _mode)


@converts("rabbet.interpolate")
def _resize(call: Call, x: Tensor, *rest: Any) -> Tensor:
    sizes, scales, mode, aligns, antialias = rest
    if mode not in _NEAREST:
        x = call.operand(x)
    for index, (new, scale) in enumerate(zip(sizes, scales or [None] * len(sizes), strict=True), 2):
        axis = Axis(index, x.shape[index], new, scale or None)
        if axis.old == new and (antialias or axis.scale in (None, 1)):
            continue
        if mode in _NEAREST and axis.repeats in (2, 4, 8):  # where no kernel rounds
            x = ops.repeat(x, axis.repeats, axis=index)
        elif mode in _NEAREST:
            x = gathered(x, _nearest(call, axis, mode == "nearest-exact"), index)
        else:
            x = _filtered(x, axis, mode == "bicubic", aligns, antialias)
    return x


def _step(axis: Axis, dtype: str) -> Tensor:
    """How far the source moves for each position of the result, rounded to `dtype`."""
    if axis.scale is not None:
        return cast(1 / axis.scale, dtype)
    return cast(cast(axis.old, "float64") / cast(axis.new, "float64"), dtype)


def _nearest(call: Call, axis: Axis, is_exact: bool) -> Tensor:
    """The index of each position's source.

    PyTorch has a general kernel and one for channels-last images, which disagree. Products are
    exact in float64, so the casts here are the only roundings, and are where the kernels have them.
    """
    positions = ops.arange(axis.new)
    centres = cast(positions, "float64") + (0.5 if is_exact else 0)

    def rounded(x: Tensor, dtype: str = "float32") -> Tensor:
        return cast(cast(x, dtype), "float64")

    precision = "float64" if call.dtype == "float64" else "float32"
    general = centres * cast(_step(axis, precision), "float64")
    if is_exact:
        general = rounded(general - 0.5, precision) + 0.5
    for_images = centres * cast(_step(axis, "float32"), "float64")
    general, for_images = (cast(rounded(source), "int64") for source in (general, for_images))
    if not is_exact:
        old, new = cast(axis.old, "int64"), cast(axis.new, "int64")
        for_images = ops.where(new == 2 * old, positions >> 1, for_images)
        for_images = ops.where(new == old, positions, for_images)
    return ops.minimum(ops.where(_is_image_kernel(call), for_images, general), axis.old - 1)


def _is_image_kernel(call: Call) -> Tensor:
    traced, (_, channels, *sizes) = call.node.args[0].meta["val"], call.shape
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(len(sizes))
    is_last = layout is not None and traced.is_contiguous(memory_format=layout)
    chosen = cast(channels if is_last else 0, "int64") > 3
    return chosen | (cast(sum(sizes), "int64") <= _SMALL_IMAGE) if len(sizes) == 2 else chosen


def _filtered(x: Tensor, axis: Axis, is_cubic: bool, aligns: bool, antialias: bool) -> Tensor:
    positions = ops.arange(axis.new, dtype="float64")
    if antialias:
        old, new = fixed(axis.old), fixed(axis.new)
        step = (old - 1) / max(new - 1, 1) * (new > 1) if aligns else 1 / (axis.scale or new / old)
        how = Filter(-0.5 if is_cubic else None, 1 / max(step, 1), excludes_outside=True)
        return interpolated(x, axis, (positions + 0.5) * step - 0.5, how)
    source = TRANSFORMS["align_corners" if aligns else "half_pixel"](axis, positions)
    if not is_cubic:  # whatever the scale, an axis that keeps its size is copied
        source = ops.where(cast(axis.new, "int64") == axis.old, positions, ops.maximum(source, 0))
    return interpolated(x, axis, source, Filter(-0.75 if is_cubic else None, 1, False))
