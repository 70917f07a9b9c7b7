"""Operators against PyTorch's own, many to a graph, with fixed and with symbolic sizes."""

import math

import pytest
import torch
from torch.nn import functional as F

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p
    log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc isnan isinf"""


def elementwise(x, n):
    special = torch.cat(
        [x, torch.tensor([math.nan, math.inf, -math.inf, 0]).expand(x.shape[0], 4)], 1
    )
    return [
        *[getattr(torch, name)(special) for name in UNARY.split()],
        *[f(x) for f in (F.gelu, F.silu, F.elu, F.leaky_relu, F.hardswish, F.softplus, F.relu6)],
        *[x**2, x**3, x**0.5, x**-0.5, 2**x, x**n, x % 0.7, x.fmod(-0.7), x // 0.3, x.atan2(n)],
        *[x.clamp(-0.5), x.clamp(n, n + 1), x.maximum(n), x.sub(n, alpha=3), 1 - x],
        F.gelu(x, approximate="tanh"),
    ]


def promotion(x, n):
    flag, small, half = n > 0, n.to(torch.uint8), x.to(torch.bfloat16)
    wide = torch.tensor(0.1, dtype=torch.float64)
    return [
        *[n / 2, n * 0.5, n + x, n.exp(), n // -3, n % -3, n.div(3, rounding_mode="trunc"), n**2],
        *[flag + flag, flag * flag, flag + 1, flag * 1.5, ~flag, flag ^ (x > 0), ~n, n & 6],
        *[small + 250, small + n.to(torch.int8), small.sum(), flag.sum(1), flag.cumsum(1)],
        *[n > 0.5, n == 2.5, small < n, x * wide, x.double() + x, x.half() * 1e5 > 1e3],
        *[half * 0.1, half + x.half(), half.mean(1), torch.where(flag, n, 0.5), n.clamp(-0.5, 1.5)],
        *[x.to(torch.int32), x.bool(), torch.cat([n, x]), x / x.shape[1], n * x.shape[0]],
    ]


def reductions(x, n):
    return [
        *[x.sum(), x.sum(0), x.mean(), x.mean(-1, True), x.prod(), x.prod(1), x.sum().sum(0)],
        *[x.max(), x.amin((0, 1)), *x.max(1), *x.min(0, True), x.argmax(), x.argmin(1, True)],
        *[x.var(1), x.std(correction=0), x.norm(dim=1), x.logsumexp(1), x.cumsum(0)],
        *[(n > 2).any(), (n > -3).all(1), x.softmax(0), x.log_softmax(1), F.normalize(x)],
        *[*x.sort(1, True), *n.sort(stable=True), *x.topk(2), x @ x.T, n @ n.T, x @ x[0]],
        torch.addmm(x[0, :1], x, x.T, beta=0.5, alpha=2),
    ]


def movement(x, n):
    index, y = n.abs() % 3, x.clone()
    y[:, 1:3] = 7
    y[0] += 1
    y[:, ::2] *= 2
    y[x > 1] = 0
    y[1:-1] -= x[2:]
    y[:, -2] = y[:, 0]
    y[-1, 2] = 3
    return [
        *[t + 1 for t in (x[1:, ::2], x[-1], x[:, -3:100], x.T, x[None].squeeze(0), x.diagonal())],
        *[x.flip(1), x.repeat(2, 1, 2), x.roll(2, 1), x.tril(), torch.stack([x, x], 1), y],
        *[x[index], x[:, index[0]], x[index, index], x.gather(1, index[1:]), F.embedding(index, x)],
        *[x.index_select(1, index[0]), x.scatter_add(1, index, x), x.scatter(0, index[:1], 2.0)],
        *[x.index_put((index[0],), x[0], accumulate=True), x.masked_fill(n > 0, -math.inf)],
        *[F.pad(x, (2, -1, 0, 1), value=3), F.pad(x, (2, 1), "reflect"), x.split(2, 1)[1] * 2],
        *[torch.arange(1, x.shape[1], 2), torch.arange(0, 1, 0.25), torch.ones_like(n)],
        *[x.new_full((x.shape[0], 2), 1.5), (x + 1).unfold(1, 2, 2) * 2, x.flatten() * 2],
        (x + 1).T.clone().as_strided((2, 3), (4, 2), 1) * 2,
    ]


def layers(x, n):
    image = x[:4, None] * x[:2, :4, None, None] + x.repeat(2, 1)[:8]
    kernel = x[:4, :4].reshape(4, 1, 2, 2)
    keys = image[:, :2, :5].cos()
    mask = (n[:4, :1, None] + n[:1, None, :5]) > 0
    return [
        F.conv2d(image, kernel, x[0, :4], stride=2, padding=1, groups=4),
        F.conv_transpose2d(image, kernel, stride=2, padding=1, output_padding=1),
        F.conv1d(image[:, 0, :2], kernel[:, 0], dilation=2),
        F.max_pool2d(image, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(image[0], 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image, (2, 1)),
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, size=(5, 9), mode="bilinear"),
        F.group_norm(image, 2),
        F.instance_norm(image),
        F.batch_norm(image, x[0, :4], x[1, :4].abs()),
        F.layer_norm(image, image.shape[-2:]),
        F.rms_norm(x, x.shape[-1:]),
        F.scaled_dot_product_attention(image, keys, keys, is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(image, image[:, :, :5], image[:, :, :5], mask[None]),
        F.scaled_dot_product_attention(x, x, x, scale=0.3),
    ]


def scalars(x, n):
    s, zero = x.sum(), n[0, 0] * 0
    return [
        *[s.gather(0, zero), s.gather(-1, zero.expand(2)), x[0].gather(0, zero + 2)],
        *[s.scatter(0, zero, 3.0), s.scatter_add(0, zero, s), x[0].scatter(0, zero, s)],
        *[s.scatter_add(0, zero.expand(2), x[0, :2]), s.index_select(0, zero[None])],
        *[s.index_add(0, zero[None], s), s.index_fill(0, zero, 2), s.index_copy(0, zero, s + 1)],
        *[s.scatter_reduce(0, zero, s + 1, "amax"), s.scatter_reduce(0, zero, s + 1, "mean")],
        *[*s.topk(1), *s.sort(), s.argsort(), s.cumsum(0), s.take_along_dim(zero), s.flip(0)],
        *[s.log_softmax(0), s.unfold(0, 1, 1) * 2, x.gather(0, n[0, :0]), x.scatter(0, n[:0], x)],
    ]


def assignment(x, n):
    cube, index, mask = x[:, :, None] * x[0, :3], n.abs() % 3, n > 0

    def put(target, key, values):
        result = target.clone()
        result[key] = values
        return result

    return [
        put(cube, mask, x[0, :3]),
        put(cube, mask[:, 0], cube[:1]),
        put(cube, (slice(None), mask[0]), cube[:, :1]),
        put(cube, (index[0, :1], slice(None), index[1, :1]), x[0]),
        put(cube, (torch.arange(2)[:, None], ..., torch.arange(3)), x[1]),
        put(cube, (mask[:, 0], slice(None), index[0, :1]), x[0]),
        put(x, mask, x[mask] * 2 + x[mask].sum()),
        put(cube, mask, -cube[mask]),
        put(x, n > 9, x[n > 9] + 1),
        x.index_put((mask,), x[0, :1], accumulate=True),
        x.masked_scatter(mask[0], cube),
        x.masked_select(mask[0]),
        n.nonzero(),
        *[
            x.scatter_reduce(1, index, x, how, include_self=False)
            for how in ("amin", "prod", "mean")
        ],
    ]


def bits(x, n):
    byte, even = (n * 37).to(torch.uint8), x[:, :4].contiguous()
    return [
        *[byte >> 4, byte << 3, n >> 1, n << n, n >> n, 1 << n.abs(), byte.to(torch.int8) >> 9],
        *[byte << 8, byte >> n, torch.bitwise_left_shift(3, n), n.int().bitwise_right_shift(2)],
        *[x.view(torch.int32) >> 23, x.view(torch.uint8) + 0, n.view(torch.int16) + 0],
        *[even.view(torch.int64) + 0, (n > 0).view(torch.int8) + 1, ~(byte & 1).view(torch.bool)],
        *[byte[:, :4].contiguous().view(torch.int32) + 0, x.bfloat16().view(torch.int16) + 0],
        (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
    ]


def complex_numbers(x, n):
    z, w = torch.complex(x, n.float()), torch.polar(x.abs() + 1, x)
    paired = torch.view_as_complex(x[:, :4].reshape(-1, 2, 2).contiguous())
    changed = z.clone()
    changed[n > 0] = 1j
    changed[1] = x[0]
    return [
        *[z + w, z - x, 2j - z, z * w, z * 1j, z / w, x / w, 1 / w, z * 1e30 / (w * 1e30), -z],
        *[z.abs(), z.angle(), z.exp(), w.log(), z.sqrt(), z.sin(), z.cos(), z.sgn(), z**2, w**1.5],
        *[z.conj() * w, z.real * z.imag, z.conj().imag + 1, (1j * x).exp(), z @ w.mH, changed],
        *[z.sum(1), z.mean(), z.cumsum(0), torch.cat([z, x])[1::2].T + 1, z.flip(0), z.roll(1, 1)],
        *[torch.where(n > 0, z, 0), z[n.abs()[0]], z == z.conj(), z != 0, z.to(torch.complex128)],
        *[torch.view_as_real(paired * paired).flatten(1), z.view(torch.float32) + 1, z.bool()],
        *[torch.zeros_like(z), F.pad(z, (1, 1)), z.chunk(2)[1] * 2, F.linear(z, w, w[:, 0])],
    ]


def check(function, dynamic, target):
    x, n = torch.randn(5, 7), torch.randint(-4, 5, (5, 7))
    fast = torch.compile(
        function, backend="rabbet", fullgraph=True, dynamic=dynamic, options=target
    )
    torch.testing.assert_close(fast(x, n), function(x, n), rtol=1e-4, atol=1e-5, equal_nan=True)


FUNCTIONS = [elementwise, promotion, reductions, movement, layers]
FUNCTIONS += [scalars, assignment, bits, complex_numbers]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_operators_agree_with_pytorch(function):
    check(function, False, {"target": "cpu"})


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
def test_operators_agree_with_pytorch_on_the_simulator(function):
    check(function, False, {"device": "sim"})


@pytest.mark.slow
@pytest.mark.parametrize("function", FUNCTIONS)
def test_operators_agree_with_pytorch_at_free_sizes(function, target):
    check(function, True, target)
