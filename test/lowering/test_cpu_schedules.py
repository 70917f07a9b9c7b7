"""Each CPU schedule against NumPy, at the sizes where tiles, blocks and vectors end."""

import itertools
import platform
import re

import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._driver.model import general_program
from rabbet_lowering.cpu import describe
from rabbet_lowering.kernel.toom_cook import FILTERINGS

RNG = np.random.default_rng(0)

# This machine's own class, and one with narrower vectors and no fused multiply-add.
ARCHS = [None, "x86-64-v2"] if platform.machine() == "x86_64" else [None]


def normal(*shape, dtype=np.float32):
    return RNG.standard_normal(shape).astype(dtype)


def compiled(function, *shapes, dtype="float32", **options):
    graph = rabbet.Graph("schedule")
    inputs = [graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    graph.output("y", function(*inputs))
    return rabbet.compile(graph, target="cpu", threads=2, **options)


def assert_close(got, expected, tolerance=2e-5):
    assert got.shape == expected.shape
    scale = np.abs(expected).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("depth", "columns"), [(64, 48), (67, 45), (5, 3), (1500, 70)])
def test_packed_product_at_any_number_of_rows(depth, columns, arch):
    weight, bias = normal(depth, columns), normal(columns)

    def layer(x):
        return ops.relu(x @ x.graph.constant(weight) + x.graph.constant(bias))

    model = compiled(layer, ("rows", depth), arch=arch)
    for rows in [*range(15), 128, 239, 241, 500]:
        x = normal(rows, depth)
        assert_close(model(x), np.maximum(x @ weight + bias, 0))


@pytest.mark.parametrize("rows", [1, 2, 5, 7, 12, 197, 250, 1001, 3136])
def test_packed_product_at_a_fixed_number_of_rows(rows):
    weight, x = normal(77, 33), normal(rows, 33)
    model = compiled(lambda x: x @ ops.matrix_transpose(x.graph.constant(weight)), x.shape)
    assert_close(model(x), x @ weight.T)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("columns", [24, 160])
def test_one_row_may_span_several_panels(columns, arch):
    weight, x = normal(columns, 33), normal(1, 33)
    model = compiled(lambda x: x @ x.graph.constant(weight).T, x.shape, arch=arch)
    assert_close(model(x), x @ weight.T)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(67, 3, 1531), (5, 32, 272), (250, 7, 5)])
def test_shallow_product_runs_its_epilogue_on_every_element(rows, depth, columns, is_free, arch):
    graph, (m, n) = rabbet.Graph("shallow"), ("m", "n") if is_free else (rows, columns)
    shapes = {"a": (2, m, depth), "b": (2, depth, n), "residual": (2, m, n), "bias": (m, 1)}
    a, b, residual, bias = (graph.input(name, shape) for name, shape in shapes.items())
    graph.output("y", y := a @ b + bias)
    graph.output("z", ops.maximum(y, residual))
    sizes = {"m": rows, "n": columns}
    a, b, residual, bias = (normal(*(sizes.get(x, x) for x in shape)) for shape in shapes.values())
    y, z = rabbet.compile(graph, target="cpu", arch=arch)(a, b, residual, bias)
    assert_close(y, a @ b + bias)
    assert_close(z, np.maximum(a @ b + bias, residual))


@pytest.mark.parametrize("depth", [8, 40])
def test_a_product_whose_epilogue_mostly_reads_down_its_rows(depth):
    def layer(a, b, first, second):
        return a @ b + first.mT + second.mT

    operands = normal(50, depth), normal(depth, 64), normal(64, 50), normal(64, 50)
    assert_close(compiled(layer, *(x.shape for x in operands))(*operands), layer(*operands))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("rows", "columns"), [(2, 64), (5, 1088), (12, 333)])
def test_a_few_rows_times_an_input(rows, columns, arch):
    free = compiled(lambda a, b: ops.relu(a @ b), (3, rows, "k"), (3, "k", columns), arch=arch)
    for depth in (0, 1, 8, 43, 5003):
        a, b = normal(3, rows, depth), normal(3, depth, columns)
        expected = a.astype(np.float64) @ b
        assert_close(free(a, b), np.maximum(expected, 0), 2e-6)
    fixed = compiled(lambda a, b: (a @ b).mT, a.shape, b.shape, arch=arch)
    assert_close(fixed(a, b), expected.mT, 2e-6)


def test_product_with_every_extent_free():
    model = compiled(lambda a, b: a @ b, ("b", "m", "k"), ("b", "k", "n"))
    for m, k, n in itertools.product([0, 1, 9], [0, 1, 6, 8], [0, 1, 8, 16, 25]):
        a, b = normal(2, m, k), normal(2, k, n)
        assert_close(model(a, b), a @ b)


@pytest.mark.parametrize("rows", [1, 4, 13])
@pytest.mark.parametrize("depth", [16, 19])
def test_product_with_a_transposed_operand(rows, depth):
    a, b = normal(rows, depth), normal(21, depth)
    model = compiled(lambda a, b: a @ ops.matrix_transpose(b), a.shape, b.shape)
    assert_close(model(a, b), a @ b.T)


@pytest.mark.parametrize("arch", ARCHS)
def test_product_over_a_free_batch_adds_its_slabs(arch):
    model = compiled(lambda a, b: ops.relu(a.T @ b - 1), ("k", "m"), ("k", 70), arch=arch)
    for k, m in [(0, 7), (1, 1), (256, 13), (257, 250), (777, 20), (5, 9)]:
        a, b = normal(k, m), normal(k, 70)
        assert_close(model(a, b), np.maximum(a.T @ b - 1, 0))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(250, 1104, 600), (13, 1031, 21)])
def test_deep_product_is_finished_once(rows, depth, columns):
    a, b, c = normal(rows, depth), normal(columns, depth), normal(columns, rows)
    model = compiled(lambda a, b, c: ((a * 2) @ b.T).T + c, a.shape, b.shape, c.shape)
    assert_close(model(a, b, c), 2 * b @ a.T + c)


@pytest.mark.parametrize("rows", [1, 20])
def test_quantised_weight_stays_narrow(rows, tmp_path):
    weight, scale = RNG.integers(-127, 128, (512, 500), dtype=np.int8), normal(500)

    def layer(x):
        constant = x.graph.constant
        return (x * 2) @ (ops.astype(constant(weight), "float32") * constant(scale))

    model, x = compiled(layer, (rows, 512)), normal(rows, 512)
    assert_close(model(x), (x * 2) @ (weight * scale))
    model.save(tmp_path / "layer.rabbet")
    assert (tmp_path / "layer.rabbet").stat().st_size < 2 * weight.size


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)])
def test_tied_embedding_is_stored_once_if_the_product_uses_all_of_it(rows, tmp_path):
    table, ids = normal(2001, 70), np.array([0, 2000, -3, 17, 16])

    def head(ids):
        shared = ids.graph.constant(table)
        return ops.tanh(ops.take(shared, ids, axis=0)) @ ops.matrix_transpose(shared[rows])

    model = compiled(head, ("n",), dtype="int64")
    assert_close(model(ids), np.tanh(table[ids]) @ table[rows].T)
    model.save(tmp_path / "tied.rabbet")
    assert (tmp_path / "tied.rabbet").stat().st_size // table.nbytes == (2 if rows.start else 1)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("columns", [512, 505])
def test_one_row_and_many_pack_a_weight_alike(columns, arch):
    weight, packed = normal(24, columns), []
    for x in (normal(1, 24), normal(7, 24)):
        model = compiled(lambda x: x @ x.graph.constant(weight), x.shape, arch=arch)
        assert_close(model(x), x @ weight)
        packed.append(general_program(model).weights)
    np.testing.assert_equal(*packed)


def test_weight_that_is_also_read_elsewhere_is_not_repacked():
    weight, x = normal(20, 20), normal(20, 20)

    def layer(x):
        shared = x.graph.constant(weight)
        return x @ shared + shared

    assert_close(compiled(layer, x.shape)(x), x @ weight + weight)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integer_product_is_exact(dtype):
    a, b = (RNG.integers(0, 127, shape).astype(dtype) for shape in [(13, 40), (40, 21)])
    model = compiled(lambda a: a @ a.graph.constant(b), a.shape, dtype=dtype)
    np.testing.assert_array_equal(model(a), a @ b)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16])
def test_product_of_widened_integers_is_exact(dtype, rows):
    """Those that fit 16 signed bits are multiplied in pairs; the extremes wrap as int32 does."""
    limits = np.iinfo(dtype)
    a, b = (RNG.integers(limits.min, limits.max, s, dtype, True) for s in [(rows, 320), (320, 210)])
    a[0], b[:, 0] = limits.min, limits.min

    def product(a):
        return ops.astype(a, "int32") @ ops.astype(a.graph.constant(b), "int32")

    got = compiled(product, a.shape, dtype=dtype)(a)
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b.astype(np.int32))


def convolve(x, weight, stride, groups):
    x = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    parts = zip(np.split(windows, groups, 1), np.split(weight, groups), strict=True)
    results = [np.einsum("nchwij,ocij->nohw", w, k, dtype=np.float64) for w, k in parts]
    return np.concatenate(results, 1)[:, :, ::stride, ::stride]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("channels", "outputs", "stride", "groups"),
    [
        (3, 20, 2, 1),
        (64, 72, 1, 1),
        (12, 18, 1, 3),
        (40, 40, 2, 40),
        (64, 64, 1, 64),
        (5, 5, 1, 5),
        (6, 12, 1, 6),
    ],
)
def test_convolution_at_any_image_size(channels, outputs, stride, groups, arch):
    weight = normal(outputs, channels // groups, 3, 3)

    def layer(x):
        return ops.conv(x, x.graph.constant(weight), stride=stride, padding=1, groups=groups)

    model = compiled(layer, ("n", channels, "h", "w"), arch=arch)
    for n, h, w in [(1, 1, 1), (2, 7, 10), (1, 20, 37)]:
        x = normal(n, channels, h, w)
        assert_close(model(x), convolve(x, weight, stride, groups))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("channels", "stride"), [(40, 2), (64, 1), (5, 1)])
def test_channels_last_depthwise_at_any_image_size(channels, stride, arch):
    weight = normal(channels, 1, 3, 3)

    def layer(x):
        image, options = ops.permute_dims(x, (0, 3, 1, 2)), {"stride": stride, "groups": channels}
        y = ops.conv(image, x.graph.constant(weight), padding=1, **options)
        return ops.permute_dims(y, (0, 2, 3, 1))

    model = compiled(layer, ("n", "h", "w", channels), arch=arch)
    for size in [(1, 1, 1), (2, 7, 10), (1, 20, 37)]:
        x = normal(*size, channels)
        expected = convolve(x.transpose(0, 3, 1, 2), weight, stride, channels)
        assert_close(model(x), expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("outputs", FILTERINGS)
def test_winograd_is_accurate_and_keeps_each_pixel_to_its_windows(outputs):
    weight = normal(40, 32, 3, 3)
    model = by_winograd(weight, ("n", 32, "h", "w"), outputs)
    for shape in [(1, 32, 1, 2), (3, 32, 9, 22), (1, 32, 24, 24)]:
        x = normal(*shape)
        assert_close(model(x), convolve(x, weight, 1, 1))
    # Each output is as accurate as its own window allows. One of zeros allows no error at all.
    x = normal(2, 32, 23, 22)
    x[0, 1, 4, 4], x[0, :, 9, 14], x[0, 5, 22, 21], x[0, 0, 15, 2] = 1e9, 1e3, -1e20, 3e4
    x[1, :, 5:8, 6:9], x[1, :, 13:, 7:] = 0, 1e-6
    error = abs(model(x) - convolve(x, weight, 1, 1))
    assert (error <= 5e-6 * convolve(abs(x), np.ones_like(weight), 1, 1)).all()
    x = normal(1, 32, 24, 24)
    x[0, 3, 5, 6], x[0, 9, 14, 11] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(model(x), convolve(x, weight, 1, 1), atol=1e-3)


@pytest.mark.parametrize(
    ("weight", "options", "chosen"),
    [
        ((64, 64, 3, 3), {}, True),
        ((64, 64, 3, 3), {"stride": 2}, False),
        ((64, 64, 3, 3), {"dilation": 2}, False),
        ((64, 32, 3, 3), {"groups": 2}, False),
        ((64, 64, 3, 1), {}, False),
    ],
)
def test_winograd_is_only_for_plain_3x3_filters(weight, options, chosen):
    graph = rabbet.Graph("convolution")
    x = graph.input("x", (1, 64, 32, 32), "float32")
    graph.output("y", ops.conv(x, graph.constant(normal(*weight)), **options))
    assert ("#rabbet.winograd" in rabbet.lower(graph, to="scheduled", arch="x86-64-v3")) == chosen


@pytest.mark.parametrize(("weights", "pixels"), [(9, 50), (3000, 1)])
@pytest.mark.parametrize("filters", [slice(None), slice(5, 6)])
def test_a_filter_of_small_integers_is_exact(weights, pixels, filters):
    weight, x = normal(32, 32, 3, 3), np.round(normal(1, 32, 16, 16) * pixels)
    powers = np.float32(2) ** -np.arange(32, dtype="f4").reshape(32, 1, 1, 1)
    weight[filters] = (np.round(weight * weights) * powers)[filters]
    model = compiled(lambda x: ops.conv(x, weight, padding=1), x.shape)
    np.testing.assert_array_equal(model(x)[:, filters], convolve(x, weight, 1, 1)[:, filters])


@pytest.mark.parametrize("scale", [0, 1e-8])
def test_a_large_channel_of_small_weights_hides_no_outlier(scale):
    weight, x = normal(32, 32, 3, 3), normal(1, 32, 16, 16)
    weight[:, 0] *= scale
    x[0, 0], x[0, 1, 9, 9] = x[0, 0] * 1e8, 1e8
    model = compiled(lambda x: ops.conv(x, weight, padding=1), x.shape)
    np.testing.assert_allclose(model(x), convolve(x, weight, 1, 1), rtol=1e-4, atol=1e-3)


def test_a_pixel_under_weights_of_zero_leaves_no_trace():
    weight, x = normal(32, 32, 3, 3), normal(1, 32, 16, 16)
    weight[..., 2, 2], x[0, 0, 1::3, 1::3] = 0, 1e9
    model = compiled(lambda x: ops.conv(x, weight, padding=1), x.shape)
    assert_close(model(x)[..., ::3, ::3], convolve(x, weight, 1, 1)[..., ::3, ::3])


@pytest.mark.parametrize("row", [2, 3])
def test_a_pixel_under_one_weight_of_zero_leaves_no_trace(row):
    """The pixel is in every window of one patch of 2 by 2 outputs."""
    weight, x = normal(256, 256, 3, 3) / 48, normal(1, 256, 10, 10)
    weight[:, 0, 1, 1], x[0, 0, row, 2] = 0, 1e9
    graph = rabbet.Graph("convolution")
    graph.output("y", ops.conv(graph.input("x", x.shape), weight, padding=1))
    assert "#rabbet.winograd<outputs = 2" in rabbet.lower(graph, to="scheduled", arch="x86-64-v3")
    result = rabbet.compile(graph, target="cpu")(x)
    assert_close(result[..., row, 2], convolve(x, weight, 1, 1)[..., row, 2])


def by_winograd(weight, shape, outputs):
    graph = rabbet.Graph("convolution")
    graph.output("y", ops.conv(graph.input("x", shape), weight, padding=1))
    text = rabbet.lower(graph, to="scheduled", target="cpu")
    text, edits = re.subn(r"(winograd = |winograd<outputs = )[24]", rf"\g<1>{outputs}", text)
    assert edits == 2
    return rabbet.compile(text.encode(), cache=False)


@pytest.mark.parametrize("side", [13, 14, 15])
def test_a_pixel_in_every_window_of_a_cut_off_patch_leaves_no_trace(side):
    weight, x = normal(32, 32, 3, 3), normal(1, 32, side, side)
    at = 12 + (side == 15)
    weight[:, 0, 1, 1], x[0, 0, at, at] = 0, 1e9
    result = by_winograd(weight, x.shape, 4)(x)
    assert_close(result[..., at, at], convolve(x, weight, 1, 1)[..., at, at])


@pytest.mark.parametrize("side", [13, 14, 15])
def test_winograd_computes_no_patch_again_for_overhanging_the_padding(side, monkeypatch):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((32, 32, 3, 3), np.float32)
    x = rng.standard_normal((1, 32, side, side), np.float32)
    result = by_winograd(weight, x.shape, 4)(x)
    monkeypatch.setattr("rabbet_lowering.cpu.winograd._OfFloats._mend", lambda *_: None)
    np.testing.assert_array_equal(result, by_winograd(weight, x.shape, 4)(x))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_along_any_axis(axis):
    model = compiled(lambda x: ops.softmax(x, axis=axis), ("a", "b", "c"))
    for shape in [(1, 1, 1), (3, 33, 8), (2, 5, 4100), (70, 2, 31)]:
        x = normal(*shape) * 10
        assert_close(model(x), softmax(x, axis))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("depth", "value_depth"), [(32, 32), (5, 21)])
def test_attention_at_any_length(depth, value_depth, causal, arch):
    def attend(q, k, v, bias):
        return ops.attention(q, k, v, mask=bias, causal=causal, scale=0.3)

    shapes = [(2, 4, "n", depth), (2, 2, "n", depth), (2, 2, "n", value_depth), ("n", "n")]
    model = compiled(attend, *shapes, arch=arch)
    for n in [1, 7, 16, 41, 250, 530]:
        q, k, v, bias = (normal(*(n if e == "n" else e for e in shape)) for shape in shapes)
        scores = q @ np.repeat(k, 2, 1).swapaxes(2, 3) * 0.3 + bias
        scores = np.where(np.tri(n, dtype=bool) | (not causal), scores, -np.inf)
        assert_close(model(q, k, v, bias), softmax(scores) @ np.repeat(v, 2, 1))


@pytest.mark.parametrize("shape", [(5_000_003,), ("n",), (1_000_001, 8), ("n", 8)])
def test_long_sum_keeps_its_digits(shape):
    x = np.full([1_000_003 if n == "n" else n for n in shape], 0.1, np.float32)
    got = compiled(lambda x: ops.sum(x, axis=0), shape)(x)
    np.testing.assert_allclose(got, x.sum(0, np.float64), rtol=3e-5)


@pytest.mark.parametrize(("rows", "depth"), [(1, 8192), (20, 8192), (20, 8100)])
def test_deep_product_keeps_its_digits(rows, depth):
    """One running total of these terms is off by 6e-5."""
    x, weight = np.ones((rows, depth), np.float32), np.full((depth, 32), 0.1, np.float32)
    got = compiled(lambda x: x @ weight, x.shape)(x)
    np.testing.assert_allclose(got, x @ weight.astype(np.float64), rtol=1e-5)


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("is_free", [False, True])
def test_transposition_in_tiles_of_any_size(order, is_free):
    shapes = [(9, 33, 130), (1, 1, 1), (3, 129, 7)] if is_free else [(9, 33, 130)]
    model = compiled(lambda x: -ops.permute_dims(x, order), tuple("abc") if is_free else shapes[0])
    for shape in shapes:
        x = normal(*shape)
        np.testing.assert_array_equal(model(x), -x.transpose(order))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("channels", "dtype"), [(2, "float64"), (3, "float32"), (4, "uint8")])
@pytest.mark.parametrize("is_free", [False, True])
def test_a_few_channels_are_interleaved(channels, dtype, is_free, arch):
    def channels_last(x):
        return ops.permute_dims(x + x, (0, 2, 1))

    sizes = [(2, 4133), (1, 1), (3, 16), (1, 0)] if is_free else [(2, 4133)]
    shape = ("n", channels, "w") if is_free else (2, channels, 4133)
    model = compiled(channels_last, shape, dtype=dtype, arch=arch)
    for images, width in sizes:
        x = RNG.integers(0, 100, (images, channels, width)).astype(dtype)
        np.testing.assert_array_equal(model(x), (x + x).transpose(0, 2, 1))


@pytest.mark.parametrize(
    ("arch", "baseline"),
    [("znver3", "x86-64-v3"), ("sapphirerapids", "x86-64-v4"), ("neoverse-n1", "generic")],
)
def test_named_cpu_is_put_in_its_class(arch, baseline):
    assert describe(arch).baseline == baseline


@pytest.mark.parametrize("arch", ["pentium-pro-max", "i386", "help"])
def test_unknown_cpu_is_refused(arch):
    with pytest.raises(rabbet.Error, match="unknown arch"):
        describe(arch)
