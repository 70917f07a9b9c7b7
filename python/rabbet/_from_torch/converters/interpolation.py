"""`F.interpolate`, as PyTorch's kernels compute it.

PyTorch takes it apart before any back end can ask to keep it, into operators that lack the kernels'
shortcuts and roundings, and that need the sizes. So each call first becomes an operator of our own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from rabbet import ops
from rabbet._from_torch.table import Call, cast, converts, fixed
from rabbet._frontend.resizing import TRANSFORMS, Axis, Filter, taps_and_weights, weighted
from rabbet._graph import primitives as prim
from rabbet._graph.operands import along, gathered
from rabbet._graph.tensor import Tensor

_NEAREST = ("nearest", "nearest-exact")
_FILTERED = ("linear", "bilinear", "trilinear", "bicubic")
_KERNELS = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    **{f"upsample_{mode}{rank}d": mode for mode, rank in zip(_FILTERED, (1, 2, 3, 2), strict=True)},
    **{f"_upsample_{mode}2d_aa": mode for mode in ("bilinear", "bicubic")},
}

# Up to this height plus width, the kernel for channels-last images takes all the others too.
_SMALL_IMAGE = 128

_MOST_BITS = 22  # after the point, in the weights for bytes

torch.library.define(
    "rabbet::interpolate",
    "(Tensor x, SymInt[] sizes, float[]? scales, str mode, bool align_corners, bool antialias)"
    " -> Tensor",
)


@torch.library.register_fake("rabbet::interpolate")  # type: ignore[untyped-decorator]
def _traced(x: torch.Tensor, sizes: Sequence[int], *_: Any) -> torch.Tensor:
    layout = suggest_memory_format(x)
    return torch.empty([*x.shape[:2], *sizes], dtype=x.dtype, device=x.device, memory_format=layout)


@torch.library.impl("rabbet::interpolate", "default")  # type: ignore[untyped-decorator]
def _in_pytorch(x: torch.Tensor, sizes: Sequence[int], scales: Any, *how: Any) -> Any:
    """For the fallback."""
    mode, aligns, antialias = how
    suffix = f"{len(sizes)}d" + "_aa" * antialias
    (name,) = (name for name in _KERNELS if _KERNELS[name] == mode and name.endswith(suffix))
    rest = [aligns] * (mode not in _NEAREST) + [scale or None for scale in scales or ()]
    return getattr(torch.ops.aten, name).default(x, sizes, *rest)


def keep_whole(module: torch.fx.GraphModule) -> None:
    """Have a graph that Dynamo captured call our operator in place of `F.interpolate`."""
    for node in module.graph.nodes:
        if node.op == "call_function":
            node.target = _REPLACEMENTS.get(node.target, node.target)
    module.recompile()


def keeping_whole(rules: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """What replaces the decompositions of `F.interpolate` among `rules`, for an exported graph."""
    names = {getattr(torch.ops.aten, name).vec: name for name in _KERNELS}
    return {op: _for_kernel(rules[op], name) for op, name in names.items()}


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
    has_filter = own.is_floating_point() or (own.dtype == torch.uint8 and own.ndim == 4)
    if own.requires_grad or not (mode in _NEAREST or (mode in _FILTERED and has_filter)):
        return own
    return torch.ops.rabbet.interpolate(x.to(own.dtype), sizes, scales, *how)


def _for_kernel(kernel: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The replacement for one of the operators behind `F.interpolate`, as in an exported graph."""
    mode, antialias = _KERNELS[name], name.endswith("_aa")

    def upsample(*arguments: Any, **keywords: Any) -> Any:
        own = kernel(*arguments, **keywords)
        if keywords:
            return own
        x, _, *given = arguments
        aligns = mode not in _NEAREST and given.pop(0)
        given = list(given[0]) if given and isinstance(given[0], list | tuple) else given
        scales = [float(scale or 0) for scale in [*given, 0, 0, 0][: x.ndim - 2]]
        return _in_place_of(own, x, own.shape[2:], scales, mode, aligns, antialias)

    return upsample


def _upsample_bilinear(input: torch.Tensor, size: Any = None, scale_factor: Any = None) -> Any:
    return _interpolate(input, size, scale_factor, "bilinear", align_corners=True)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _interpolate,
    functional.upsample: _interpolate,
    functional.upsample_nearest: _interpolate,
    functional.upsample_bilinear: _upsample_bilinear,
}
for _name in _KERNELS:
    _aten = getattr(torch.ops.aten, _name)
    for _kernel in (getattr(torch._C._nn, _name), _aten, _aten.default, _aten.vec):
        _REPLACEMENTS[_kernel] = _for_kernel(_kernel, _name)


@converts("rabbet.interpolate")
def _resize(call: Call, x: Tensor, *rest: Any) -> Tensor:
    sizes, scales, mode, aligns, antialias = rest
    pairs = enumerate(zip(sizes, scales or [None] * len(sizes), strict=True), 2)
    axes = [Axis(index, x.shape[index], new, scale or None) for index, (new, scale) in pairs]
    if mode not in _NEAREST:
        x = call.operand(x)
        for axis in reversed(axes):  # Bytes are rounded after each axis, so the order shows.
            x = _filtered(x, axis, mode == "bicubic", aligns, antialias)
        return x
    for axis in axes:
        if axis.repeats in (2, 4, 8):  # where no kernel rounds
            x = ops.repeat(x, axis.repeats, axis=axis.index)
        elif axis.repeats != 1:
            x = gathered(x, _nearest(call, axis, mode == "nearest-exact"), axis.index)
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
    positions, is_bytes = ops.arange(axis.new, dtype="float64"), x.dtype == "uint8"
    if antialias:
        old, new = fixed(axis.old), fixed(axis.new)
        if old == new:
            return x
        step = (old - 1) / max(new - 1, 1) * (new > 1) if aligns else 1 / (axis.scale or new / old)
        how = Filter(-0.5 if is_cubic else None, 1 / max(step, 1), excludes_outside=True)
        source = (positions + 0.5) * step - 0.5
    else:
        how = Filter(-0.75 if is_cubic else None, 1, excludes_outside=False)
        source = TRANSFORMS["align_corners" if aligns else "half_pixel"](axis, positions)
        source = source if is_cubic else ops.maximum(source, 0)
    # Whatever the scale, these kernels read just one pixel along an axis that keeps its size.
    is_kept = (cast(axis.new, "int64") == axis.old) & (is_bytes or not is_cubic)
    source = ops.where(is_kept, positions, source)
    taps, weights = taps_and_weights(axis, source, how)
    taps = [ops.where(is_kept, positions, tap) for tap in taps]
    if is_bytes:
        return _in_fixed_point(x, axis, taps, weights)
    terms = [weighted(x, axis, *pair) for pair in zip(taps, weights, strict=True)]
    if antialias:  # A tap outside the window is not read, for a weight of 0 would spread a NaN.
        reach = how.radius / how.squeeze
        first, last = ops.maximum(source - reach, -1), ops.minimum(source + reach, axis.old - 1)
        are_read = (along((tap > first) & (tap <= last), axis.index, x.ndim) for tap in taps)
        terms = [ops.where(*pair, 0) for pair in zip(are_read, terms, strict=True)]
    return reduce(prim.add, terms)


def _in_fixed_point(x: Tensor, axis: Axis, taps: list[Tensor], weights: list[Tensor]) -> Tensor:
    """Bytes are filtered with weights of 16 bits, scaled by the largest power of 2 that fits."""
    taps, peak = [ops.clip(tap, 0, axis.old - 1) for tap in taps], weights[0]
    for i in range(1, len(taps)):  # The weights of one pixel are added before they are rounded.
        carried = ops.where(taps[i] == taps[i - 1], weights[i - 1], 0)
        weights[i - 1 : i + 1] = weights[i - 1] - carried, weights[i] + carried
        peak = ops.maximum(peak, weights[i])
    powers = ops.asarray([2.0**bits for bits in range(1, _MOST_BITS + 1)], dtype="float64")
    bits = cast(ops.count_nonzero(ops.max(peak) * powers + 0.5 < 2**15), "int32")
    one, wide = 1 << bits, cast(x, "int32")
    scaled = (weight * cast(one, "float64") + ops.sign(weight) / 2 for weight in weights)
    terms = [weighted(wide, axis, *pair) for pair in zip(taps, scaled, strict=True)]
    return cast(ops.clip((reduce(prim.add, terms) + one // 2) >> bits, 0, 255), "uint8")
