"""DFT and STFT against NumPy, at lengths that take each way through the transform."""

import numpy as np
import pytest
from onnx_helpers import parse

import rabbet

# One stage; two; three; an odd last factor; a prime; a prime too large for one stage.
LENGTHS = [1, 20, 96, 2048, 74, 97, 1031, 2062]


def signal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def dft(shape, attributes="", length=None):
    constant = f"n = Constant<value_int = {length}>()" if length else ""
    body = f"{constant} y = DFT{attributes}(x{', n' if length else ''})"
    return parse(f"g (float[{shape}] x) => (float[] y) {{ {body} }}", opset=20)


def assert_close(y, expected):
    assert y.shape[:-1] == expected.shape
    np.testing.assert_allclose(as_complex(y), expected, rtol=0, atol=2e-7 * abs(expected).max())


@pytest.mark.parametrize("length", LENGTHS)
def test_the_spectrum_of_a_real_signal_is_real_at_its_ends(length):
    x = signal(3, length, 1)
    y = rabbet.compile(dft(f"b,{length},1", "<onesided = 1>"), target="cpu")(x)
    assert_close(y, np.fft.rfft(as_complex(x).astype(np.float64)))
    assert not y[:, 0, 1].any() and (length % 2 or not y[:, -1, 1].any())


@pytest.mark.parametrize(("samples", "length"), [(96, 96), (50, 74), (120, 96), (600, 1031)])
def test_a_complex_signal_is_cut_or_padded(target, samples, length):
    x = signal(2, samples, 2)
    y = rabbet.compile(dft(f"2,{samples},2", "<inverse = 1>", length), **target)(x)
    assert_close(y, np.fft.ifft(as_complex(x).astype(np.complex128), length))


@pytest.mark.parametrize("length", [96, 75])
def test_a_one_sided_spectrum_gives_its_signal_back(length):
    x = signal(2, length // 2 + 1, 2)
    model = dft(f"2,{x.shape[1]},2", "<inverse = 1, onesided = 1>", length)
    y = rabbet.compile(model, target="cpu")(x)
    assert_close(y, np.fft.irfft(as_complex(x).astype(np.complex128), length))


@pytest.mark.parametrize("length", [None, 48])
def test_the_signal_may_have_any_length(length):
    model = rabbet.compile(dft("2,t,1", length=length), target="cpu")
    for samples in (5, 60):
        x = signal(2, samples, 1)
        assert_close(model(x), np.fft.fft(as_complex(x).astype(np.float64), length))


def test_a_long_transform_needs_no_square_matrix():
    x = signal(1, 2**18, 1)
    y = rabbet.compile(dft(f"1,{2**18},1"), target="cpu")(x)
    assert_close(y, np.fft.fft(as_complex(x).astype(np.float64)))


def test_a_length_past_the_limit_is_refused():
    with pytest.raises(rabbet.ModelError, match="size limit"):
        rabbet.compile(dft("1,8,1", length=2**33), target="cpu")


def test_a_negative_length_is_refused_by_name():
    with pytest.raises(rabbet.ShapeError, match="dft_length"):
        rabbet.compile(dft("1,8,1", length=-2), target="cpu")


def test_a_spectrogram_of_any_duration():
    model = parse(
        """g (float[1,t,1] x, float[400] w) => (float[] y) {
        hop = Constant<value_int = 160>() y = STFT(x, hop, w) }""",
        opset=20,
    )
    compiled, window = rabbet.compile(model, target="cpu"), np.hanning(400).astype(np.float32)
    for duration in (400, 1234):
        x = signal(1, duration, 1)
        frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, axis=1)[:, ::160]
        assert_close(compiled(x, window), np.fft.rfft(frames.astype(np.float64) * window))
