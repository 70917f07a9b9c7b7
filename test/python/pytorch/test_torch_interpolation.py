"""`F.interpolate` reads the pixels that PyTorch's kernels read, at fixed and at free sizes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F


def check(function, inputs, target, dynamic=None):
    fast = torch.compile(
        function, backend="rabbet", fullgraph=True, dynamic=dynamic, options=target
    )
    for x in inputs:
        torch.testing.assert_close(
            fast(x), function(x), rtol=1e-4, atol=1e-4, equal_nan=True, check_stride=True
        )


def numbered(*shape):
    return torch.arange(float(math.prod(shape))).reshape(shape)


def nearest(x):
    """Scales that keep or double a size without being 1 or 2, and sizes that fall on a tie."""
    last = x.contiguous(memory_format=torch.channels_last)
    return [
        F.interpolate(x, scale_factor=(1.2, 2.1)),
        F.interpolate(x, scale_factor=(1.2, 30.0)),
        F.interpolate(last, scale_factor=(1.2, 30.0)),
        F.interpolate(x[0], scale_factor=1.1),
        F.interpolate(x, scale_factor=(2, 4), mode="nearest-exact"),
        F.interpolate(x.double(), size=(82, 141)),
        F.interpolate(x.byte(), scale_factor=0.6, recompute_scale_factor=True),
        F.interpolate(x[None], scale_factor=1.2),
        F.interpolate(x, size=(41, 141), mode="nearest-exact"),
        F.interpolate(x, scale_factor=(1.2, 0.7), mode="nearest-exact"),
    ]


def filtered(x):
    return [
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(1.1, 0.7), mode="bilinear"),
        F.interpolate(x, size=(1, 9), mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=1.1, mode="bicubic"),
        F.interpolate(x[0], scale_factor=1.5, mode="linear"),
        F.interpolate(x[None], size=(2, 3, 8), mode="trilinear"),
    ]


def test_nearest(target):
    check(nearest, [numbered(1, 4, 4, 6)], target)


def test_linear_and_cubic(target):
    check(filtered, [torch.randn(1, 2, 5, 7)], target)


@pytest.mark.slow
@pytest.mark.parametrize("function", [nearest, filtered])
def test_one_program_serves_every_size(function, target, compiles):
    shapes = [(2, 4, 5, 6), (2, 4, 4, 14), (2, 4, 10, 4), (2, 4, 26, 22)]
    check(function, [numbered(*shape) % 17 for shape in shapes], target, dynamic=True)
    assert len(compiles) == 1


def test_a_doubled_size_fits_a_skip_connection(target, compiles):
    up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)

    def function(x):
        return torch.cat([up(x), x.repeat(1, 1, 2, 2)], 1) + F.interpolate(x[:, :1], scale_factor=2)

    check(function, [torch.randn(1, 2, *size) for size in [(5, 7), (6, 4), (3, 9)]], target)
    assert len(compiles) == 2  # for the first sizes, and then for all


def test_the_operators_of_an_exported_graph():
    def function(x):
        return [
            torch.ops.aten.upsample_nearest2d.vec(x, None, [1.1, 2.0]),
            torch.ops.aten.upsample_nearest2d(x, [5, 9], 1.1),
            torch.ops.aten.upsample_bilinear2d.default(x, [5, 9], False, 1.1, 1.4),
            torch._C._nn.upsample_bicubic2d(x, [3, 9], True, None),
        ]

    check(function, [torch.randn(1, 2, 5, 7)], {})


def test_antialiasing():
    def function(x):
        return [
            F.interpolate(x, size=(4, 20), mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=(0.35, 1.05), mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True, align_corners=True),
        ]

    check(function, [torch.randn(1, 2, 11, 13)], {})


def of_bytes(x):
    return [
        F.interpolate(x, size=(14, 7), mode="bilinear"),
        F.interpolate(x, scale_factor=(1.05, 2), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=(1.7, 1.05), mode="bicubic"),
    ]


def test_bytes_are_filtered_in_fixed_point(target):
    def function(x):
        modes = "bilinear", "bicubic"
        return of_bytes(x) + [F.interpolate(x, (4, 13), mode=m, antialias=True) for m in modes]

    check(function, [torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)], target)


def with_poles(*shape):
    x = torch.randn(shape)
    x[..., 0, 1], x[..., 3, 4], x[..., -1, -1] = math.inf, math.nan, -math.inf
    return x


def at_kept_sizes(x):
    return [
        F.interpolate(x, size=x.shape[2:], mode="bilinear"),
        F.interpolate(x, size=x.shape[2:], mode="bicubic"),
        F.interpolate(x, scale_factor=(1.1, 2), mode="bilinear"),
        F.interpolate(x[0], scale_factor=1.1, mode="linear"),
    ]


def test_an_infinity_reaches_the_same_pixels(target):
    def function(x):
        return [*at_kept_sizes(x), F.interpolate(x, (9, 5), mode="bilinear", antialias=True)]

    check(function, [with_poles(1, 2, 7, 8)], target)


@pytest.mark.slow
def test_bytes_and_infinities_at_free_sizes(target, compiles):
    shapes = [(2, 3, 9, 11), (2, 3, 14, 7), (2, 3, 23, 6)]
    check(of_bytes, [torch.randint(256, s, dtype=torch.uint8) for s in shapes], target, True)
    check(at_kept_sizes, [with_poles(*shape) for shape in shapes], target, True)
    assert len(compiles) == 2
