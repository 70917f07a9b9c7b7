"""What PyTorch's own samples leave out: the edges of functions, ties, and long transforms."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 1e-30, -1e-30, 1e30, math.inf, -math.inf, math.nan]


def compiled(function, dynamic=False, **options):
    options = {"fallback": False, **options}
    return torch.compile(
        function, backend="rabbet", fullgraph=True, dynamic=dynamic, options=options
    )


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [(torch.float32, 1e-6), pytest.param(torch.float64, 1e-11, marks=pytest.mark.slow)],
)
def test_special_functions_are_accurate_in_their_tails(dtype, rtol):
    x = torch.cat([torch.linspace(-9.03, 26, 400), torch.tensor(EDGES)]).to(dtype)
    p = torch.cat([torch.rand(200), torch.logspace(-30, 0, 200), torch.tensor(EDGES)]).to(dtype)

    def function(x, p, q):
        return [
            *[x.erfc(), torch.special.erfcx(x), x.lgamma(), x.digamma(), x.exp2(), x.angle()],
            *[p.erfinv(), q.erfinv(), torch.special.ndtri(p)],
        ]

    exact = [y.to(dtype) for y in function(x.double(), p.double(), (p - 1).double())]
    atol = torch.finfo(dtype).tiny
    assert_close(compiled(function)(x, p, p - 1), exact, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_exponents_are_exact(dtype):
    def function(x, n):
        mantissa, exponent = x.frexp()
        return (
            mantissa,
            exponent,
            mantissa.ldexp(exponent),
            n.exp2(),
            x.signbit(),
            x.fmax(-x.flip(0)),
        )

    limits = torch.finfo(dtype)
    x = torch.tensor([*EDGES, limits.max, limits.tiny / 8, 3.7], dtype=dtype)
    n = torch.arange(-126, 128, dtype=dtype)
    assert_close(compiled(function)(x, n), function(x, n), rtol=0, atol=0, equal_nan=True)


def with_ties_and_nans(x):
    table = x.nan_to_num(0).sort().values
    return [
        *[*x.cummax(1), *x.cummin(0), *x.median(1), x.nanmedian(1).values, x.median()],
        *[torch.searchsorted(table, x), torch.bucketize(x, table[0], right=True)],
        *[(x * 300).logcumsumexp(1), x.nan_to_num(0).mode(1).values, x.nan_to_num(0).histc(4)],
        *F.max_pool2d(x[None], 3, 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        *F.adaptive_max_pool2d(x[None], (4, 3), return_indices=True),
    ]


def of_data_dependent_sizes(x):
    n = x.nan_to_num(0).long()
    return [
        *n.unique(return_inverse=True, return_counts=True),
        *n.unique_consecutive(return_counts=True),
        *[
            n.unique() * 2,
            x.repeat_interleave(n[0].abs(), dim=1),
            *n.nonzero(as_tuple=True),
            x[x > 0].shape[0],
            n.nonzero_static(size=70),
        ],
    ]


def through_views(x):
    y = x.T * 2
    y.diagonal(1).add_(1)
    y.as_strided([2, 2], [3, 1], 2).mul_(3)
    y.scatter_(0, torch.zeros(2, 3, dtype=torch.int64), 2.0, reduce="multiply")
    return y, y.take(x[0, 0].long()), torch.tril_indices(4, 5, -1)


@pytest.mark.parametrize(
    "how",
    [
        {},
        *(
            pytest.param(how, marks=pytest.mark.slow)
            for how in ({"dynamic": True}, {"device": "sim"})
        ),
    ],
)
@pytest.mark.parametrize("function", [with_ties_and_nans, of_data_dependent_sizes, through_views])
def test_searching_agrees_with_pytorch(function, how):
    x = torch.randint(-2, 3, (6, 9)).float()
    x[1, 3] = x[1, 4] = x[4] = math.nan
    assert_close(compiled(function, **how)(x), function(x), equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 37, 1021, 2 * 3 * 5 * 7 * 11, 2**17])
def test_fourier_transforms_of_any_length(length):
    def function(x):
        spectrum = torch.fft.rfft(x, norm="ortho")
        return spectrum, torch.fft.irfft(spectrum * (1 + 1j), length, norm="ortho")

    x = torch.randn(2, length)
    assert_close(compiled(function)(x), function(x), rtol=0, atol=1e-5)


def test_a_spectrogram_of_any_duration_is_one_program(compiles):
    def spectrogram(x, window):
        return torch.stft(x, 400, 160, window=window, return_complex=True).abs()

    fast, window = compiled(spectrogram, dynamic=None), torch.hann_window(400)
    for length in (3000, 4321):
        x = torch.randn(length)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_close(fast(x, window), spectrogram(x, window), rtol=1e-4, atol=1e-4)
    assert len(compiles) == 1


def test_overlapping_windows_are_added_at_once(compiles):
    def signal(spectrum, window):
        return torch.istft(spectrum, 64, 16, window=window)

    spectrum, window = torch.randn(2, 33, 7, dtype=torch.complex64), torch.hann_window(64)
    assert_close(compiled(signal)(spectrum, window), signal(spectrum, window))
    assert compiles[0].count("rabbet.scatter") == 2  # the signal and its envelope


def test_a_complex_result_may_be_empty():
    x = torch.ones(0, 10, 3)
    assert_close(compiled(torch.polar)(x, x), torch.polar(x, x))
