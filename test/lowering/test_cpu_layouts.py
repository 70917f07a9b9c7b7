"""Reads and writes that are not contiguous, against NumPy. Inputs end at unreadable memory."""

import numpy as np
import pytest
from test_cpu_schedules import ARCHS, assert_close, compiled, normal
from test_random_layers import fenced

import rabbet
from rabbet import ops

windows = np.lib.stride_tricks.sliding_window_view


def text_of(function, *shapes, to="kernels"):
    graph = rabbet.Graph("layout")
    inputs = [graph.input(f"x{i}", shape, "float32") for i, shape in enumerate(shapes)]
    graph.output("y", function(*inputs))
    return rabbet.lower(graph, to=to, target="cpu", arch="x86-64-v3")


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("channels", "outputs", "side", "groups"),
    [
        (20, 70, 1, 1),
        (32, 40, 3, 1),
        (24, 24, 3, 24),
        (24, 24, 5, 24),
        (64, 64, 5, 64),
        (32, 32, 7, 32),
        (32, 1, 3, 1),
    ],
)
def test_channels_first_edges_with_a_residual(channels, outputs, side, groups, arch):
    weight = normal(outputs, channels // groups, side, side)
    x, residual = normal(2, channels, 19, 37), normal(2, outputs, 19, 37)

    def layer(x, residual):
        y = ops.conv(x, x.graph.constant(weight), padding=side // 2, groups=groups)
        return ops.relu(y + residual)

    taps = windows(np.pad(x, [(0, 0)] * 2 + [(side // 2,) * 2] * 2), (side, side), (2, 3))
    parts = zip(np.split(taps, groups, 1), np.split(weight, groups), strict=True)
    sums = np.concatenate([np.einsum("nchwij,ocij->nohw", *pair, dtype="f8") for pair in parts], 1)
    got = compiled(layer, x.shape, residual.shape, arch=arch)(fenced(x), fenced(residual))
    assert_close(got, np.maximum(sums + residual, 0))


@pytest.mark.parametrize("arch", ARCHS)
def test_a_turned_result_is_stored_image_by_image(arch):
    weight = normal(12, 40)

    def layer(x, residual):
        return ops.matrix_transpose(x @ x.graph.constant(weight)) + residual

    shapes = ("batch", "length", 12), ("batch", 40, "length")
    assert "scatter" not in text_of(layer, *shapes, to="scheduled")
    model = compiled(layer, *shapes, arch=arch)
    for batch, length in [(1, 1), (9, 1), (7, 5), (3, 251), (2, 16), (0, 4), (2, 0)]:
        x, residual = normal(batch, length, 12), normal(batch, 40, length)
        got = model(fenced(x), fenced(residual))
        np.testing.assert_allclose(got, (x @ weight).mT + residual, atol=1e-4)


def test_an_epilogue_does_not_both_shuffle_pixels_and_turn_them():
    weight, x = normal(24, 32, 2, 2), normal(1, 24, 9, 20)

    def layer(x):
        return ops.conv_transpose(x, x.graph.constant(weight), stride=2)

    assert text_of(layer, x.shape).count("rabbet.launch") == 2
    expected = np.einsum("nchw,coij->nohiwj", x, weight, dtype="f8").reshape(1, 32, 18, 40)
    assert_close(compiled(layer, x.shape)(fenced(x)), expected)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "float64"])
@pytest.mark.parametrize("shape", [(5, 300), (70, 6), (2, 37, 41)])
def test_transposition_of_any_type(shape, dtype):
    x = (normal(*shape) > 0 if dtype == "bool" else abs(normal(*shape)) * 50).astype(dtype)
    got = compiled(ops.matrix_transpose, shape, dtype=dtype)(fenced(x))
    np.testing.assert_array_equal(got, x.mT, strict=True)


NEARBY = {
    "every second": lambda xp, x: x[:, 1::2],
    "every third": lambda xp, x: x[:, 2::3],
    "every fourth": lambda xp, x: x[:, ::4],
    "backwards": lambda xp, x: x[:, ::-1],
    "backwards by two": lambda xp, x: x[:, ::-2],
    "each twice": lambda xp, x: xp.repeat(x, 2, axis=1),
    "interleaved": lambda xp, x: xp.reshape(xp.permute_dims(x, (1, 0)), (-1,)),
    "padded": lambda xp, x: xp.pad(x, ((1, 0), (3, 18))),
    "reflected": lambda xp, x: xp.pad(x, ((1, 1), (2, 1)), "reflect"),
    "wrapped at one end": lambda xp, x: xp.pad(x, ((0, 0), (0, 70)), "wrap"),
    "joined": lambda xp, x: xp.concat([x[:, :1], -x, x[:, 1:]], axis=1),
    "joined from many": lambda xp, x: xp.concat([x[:, i % 3 :] + i for i in range(19)], axis=1),
}


@pytest.mark.parametrize("name", NEARBY)
@pytest.mark.parametrize(("length", "dtype"), [(64, "float32"), (99, "int16"), ("n", "float32")])
def test_lanes_that_lie_near_each_other(name, length, dtype):
    model = compiled(lambda x: NEARBY[name](ops, x), (2, length), dtype=dtype)
    for size in [3, 32, 131] if length == "n" else [length]:
        x = (normal(2, size) * 100).astype(dtype)
        np.testing.assert_array_equal(model(fenced(x)), NEARBY[name](np, x), strict=True)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("side", "stride"), [(3, 2), (2, 2), (5, 1)])
def test_max_pool_keeps_nan_and_the_sign_of_zero(side, stride, arch):
    x, pad = -abs(normal(1, 3, 21, 70)), side // 2
    x[0, 0], x[0, 0, ::4, ::5], x[0, 1, 7, 33] = -0.0, 0.0, np.nan

    def pool(x):
        return ops.max_pool(x, side, stride=stride, padding=pad)

    padded = np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 2, constant_values=-np.inf)
    taps = windows(padded, (side, side), (2, 3))[:, :, ::stride, ::stride]
    got = compiled(pool, x.shape, arch=arch)(fenced(x))
    np.testing.assert_array_equal(got, taps.max((4, 5)))
    np.testing.assert_array_equal(np.signbit(got[0, 0]), np.signbit(taps[0, 0]).all((2, 3)))


def test_tokens_from_a_convolution_stay_in_their_own_layout():
    def embed(image):
        patches = ops.conv(image, image.graph.constant(normal(24, 3, 4, 4)), stride=4)
        tokens = ops.permute_dims(ops.reshape(patches, (1, 24, 35)), (0, 2, 1))
        return tokens + ops.tanh(tokens @ image.graph.constant(normal(24, 24)))

    assert text_of(embed, (1, 3, 20, 28), to="rabbet").count("rabbet.transpose") == 1


def test_a_loop_packs_a_weight_that_was_transposed_outside_it():
    weight, x = normal(300, 300) / 16, normal(1, 300)

    def recur(x):
        turned = x.graph.constant(weight).mT
        return ops.scan(lambda h, _: (ops.tanh(h @ turned), None), x, length=3)[0]

    assert "#rabbet.packing" in text_of(recur, x.shape, to="scheduled")
    expected = np.tanh(np.tanh(np.tanh(x @ weight.T) @ weight.T) @ weight.T)
    assert_close(compiled(recur, x.shape)(x), expected)


@pytest.mark.parametrize("channels", [32, 520])
@pytest.mark.parametrize("weight", [0.5, np.inf])
def test_taps_are_skipped_only_where_they_add_nothing(weight, channels):
    rng = np.random.default_rng(0)
    x = np.zeros((1, channels, 20, 23), np.float32)
    x[..., :4, :] = rng.standard_normal((channels, 4, 23))
    x[0, -1, 11, 12], x[0, 9, 15, 3] = 3, np.nan  # each alone among zeros
    w = rng.standard_normal((20, channels, 3, 3), np.float32)
    w[7, 5, 0, 0] = weight
    got = rabbet.jit(lambda v: ops.conv(v, w, padding=9, dilation=9), target="cpu")(x)

    padded = np.pad(x[0].astype(np.float64), [(0, 0), (9, 9), (9, 9)])
    taps = np.lib.stride_tricks.sliding_window_view(padded, (19, 19), (1, 2))[..., ::9, ::9]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got[0], np.einsum("chwij,ocij->ohw", taps, w), atol=1e-3)


@pytest.mark.parametrize("dtype", ["float64", "int64", "float32"])
@pytest.mark.parametrize("width", [9, 10, 11, 17])
def test_padding_is_zero_where_a_whole_register_of_lanes_is_off(width, dtype):
    x = np.arange(1, 9 * width + 1, dtype=dtype).reshape(1, 3, 3, width)
    widths = [(0, 0), (2, 2), (2, 2), (0, 0)]
    padded = rabbet.jit(lambda v: ops.pad(ops.moveaxis(v, 1, -1), widths), target="cpu")
    np.testing.assert_array_equal(padded(x), np.pad(np.moveaxis(x, 1, -1), widths))
