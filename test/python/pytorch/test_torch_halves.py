"""Nothing is rounded to a half sooner than PyTorch rounds it."""

import pytest
import torch
from torch.nn import functional as F


def check(function, target, *arguments):
    fast = torch.compile(function, backend="rabbet", fullgraph=True, options=target)
    expected = function(*arguments)
    assert all(result.isfinite().all() for result in expected)
    torch.testing.assert_close(fast(*arguments), expected, rtol=1e-2, atol=1e-2)


def test_a_product_is_scaled_and_biased_before_it_is_rounded(target):
    def function(x, bias):
        return [
            torch.addmm(bias, x, x.T, alpha=1 / 64, beta=0),
            torch.addmm(bias, x, x.T, beta=2),
            torch.addmv(bias, x, x[0], alpha=1 / 64, beta=0),
            torch.baddbmm(bias, x[None], x.T[None], alpha=1 / 64, beta=0),
            F.linear(x[None], x, bias),
        ]

    # The product is 102400, and the largest half 65504.
    check(function, target, torch.full((2, 64), 40.0).half(), torch.full((2,), -50000.0).half())


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
def test_a_convolution_is_biased_before_it_is_rounded(convolve, target):
    x, bias = torch.full((64, 64, 1), 40.0).half(), torch.full((64,), -50000.0).half()
    fast = torch.compile(lambda x, bias: convolve(x[:1], x, bias), backend="rabbet", options=target)
    expected = convolve(x[:1].float(), x.float(), bias.float()).half()
    torch.testing.assert_close(fast(x, bias), expected)


def test_float32_operands_stay_float32(target):
    def function(x, large, weight):
        normalised = F.layer_norm(x, [3], weight, -weight * F.layer_norm(x.float(), [3]))
        return [x * large, x * 1e4 / large, x * (1 / large) * large.int(), normalised]

    x = torch.tensor([0.001, 0.5, -0.25]).half()
    check(function, target, x, torch.tensor(1e5), torch.full((3,), 1000.3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float32_attention_mask_stays_float32(dtype, target):
    def function(q, k, v, *masks):
        return [F.scaled_dot_product_attention(q, k, v, mask) for mask in masks]

    masks = torch.full((4, 4), -1e9).triu(), 3000 + torch.randn(4, 4)
    check(function, target, *torch.randn(3, 1, 2, 4, 8).to(dtype), *masks)
