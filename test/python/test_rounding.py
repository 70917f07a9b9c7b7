"""No result has a rounding that its source lacks, or drifts with the length of its input."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_helpers import Interpreted, onnx_runtime, parse

import rabbet
from rabbet import ops

RNG = np.random.default_rng(0)


def run(model, target, **inputs):
    return rabbet.compile(model, **target).run(inputs)["y"]


@pytest.mark.parametrize(
    ("call", "shapes", "bias"),
    [
        ("Gemm<alpha = 0.5, transB = 1>(x, w, b)", ("2,64", "3,64", "2,3"), -1024),
        ("Gemm(x, w, b)", ("2,64", "64,3", "2,3"), -52224),
        ("Conv<pads = [1, 1]>(x, w, b)", ("1,32,1", "3,32,3", "1,3,1"), -1024),
        ("Conv(x, w, b)", ("1,32,2", "3,32,2", "1,3,1"), -52224),
        ("ConvTranspose<strides = [2]>(x, w, b)", ("1,64,2", "64,3,2", "1,3,4"), -52224),
    ],
)
def test_a_half_product_is_rounded_after_its_scale_and_bias(call, shapes, bias, target):
    """64 products of 1,600 are past the largest half."""
    x, w, y = shapes
    model = parse(
        f"g (float16[{x}] x, float16[{w}] w, float16[3] b) => (float16[{y}] y) {{ y = {call} }}"
    )
    x, w, y = (tuple(map(int, shape.split(","))) for shape in shapes)
    operands = {"x": np.full(x, 40, "float16"), "w": np.full(w, 40, "float16")}
    result = run(model, target, **operands, b=np.full(3, bias, "float16"))
    assert_array_equal(result, np.full(y, 50176, "float16"), strict=True)


@pytest.mark.parametrize(("alpha", "bias"), [(0.5, -1024), (1, -52224)])
def test_a_product_that_precision_narrows_is_rounded_after_them_too(alpha, bias, target):
    x, weight = np.full((2, 64), 40, "float32"), np.full((64, 3), 40, "float32")
    with rabbet.Graph() as g:
        g.output("y", g.input("x", x.shape) @ weight * alpha + bias)
    assert_array_equal(run(g, {**target, "precision": "float16"}, x=x), np.full((2, 3), 50176))


@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize(("dtype", "channels"), [("float16", 16), (ml_dtypes.bfloat16, 96)])
def test_a_biased_half_convolution_stays_on_the_tensor_cores(dtype, channels, precision):
    """The smaller weight is folded to float32 on the way, and the larger is not."""
    weight = RNG.standard_normal((channels, channels, 3, 3)).astype(dtype)
    with rabbet.Graph() as g:
        x, bias = g.input("x", (1, channels, 8, 8), dtype), g.input("bias", (channels,), dtype)
        g.output("y", ops.conv(x, weight, bias, padding=1))
    ptx = rabbet.lower(g, to="ptx", arch="sm_80", precision=precision)
    assert (".f32.f16.f16.f32" if dtype == "float16" else ".f32.bf16.bf16.f32") in ptx


def test_a_float32_weight_beside_a_widened_half_keeps_its_digits(target):
    weight, x = np.ones((128, 8), np.float32), np.ones((4, 128), np.float16)
    weight[-1] += 2.0**-14
    with rabbet.Graph() as g:
        g.output("y", ops.astype(g.input("x", x.shape, x.dtype), "float32") @ weight)
    assert_array_equal(run(g, target, x=x), x @ weight)


def test_half_projections_with_biases_still_merge(target):
    weights = RNG.standard_normal((2, 16, 8)).astype(np.float16)
    biases, x = RNG.standard_normal((2, 8)).astype(np.float16), np.ones((4, 16), np.float16)
    with rabbet.Graph() as g:
        wide = ops.astype(g.input("x", x.shape, x.dtype), "float32")
        for name, weight, bias in zip("ab", np.float32(weights), np.float32(biases), strict=True):
            g.output(name, ops.astype(wide @ weight + bias, "float16"))
    assert rabbet.lower(g, to="rabbet").count("rabbet.matmul") == 1
    expected = np.float16(np.float64(x) @ weights + biases[:, None])
    assert_array_equal(rabbet.compile(g, **target)(x), expected, strict=True)


def test_a_float32_mask_on_half_attention_is_not_rounded():
    model = parse(
        "g (float16[1,1,2,4] q, float[2,2] mask) => (float16[1,1,2,4] y)"
        "{ y = Attention(q, q, q, mask) }",
        opset=23,
    )
    q, mask = (
        RNG.standard_normal((1, 1, 2, 4)).astype(np.float16),
        np.float32([[0, -1e9], [-1e9] * 2]),
    )
    result = Interpreted(model).run({"q": q, "mask": mask})["y"]
    assert_allclose(result[0, 0], [q[0, 0, 0], q[0, 0].mean(0)], atol=2e-3)


def test_a_binary_network_gives_0_where_a_sum_equals_its_mean(target):
    model = parse(
        "g (float[1,16,12,12] x) => (float[1,8,10,10] y)"
        "{ c = Conv(x, w) z = BatchNormalization(c, scale, bias, mean, variance) y = Sign(z) }"
    )
    x, w = (RNG.choice(np.float32([-1, 1]), shape) for shape in [(1, 16, 12, 12), (8, 16, 3, 3)])
    scale, variance = RNG.random((2, 8)) + 0.5
    constants = w, scale, np.zeros(8), np.arange(-8, 8, 2), variance
    for name, value in zip(["w", "scale", "bias", "mean", "variance"], constants, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    expected = onnx_runtime(model, {"x": x})["y"]
    assert (expected == 0).any()
    assert_array_equal(run(model, target, x=x), expected)


@pytest.mark.parametrize(("shape", "dtype"), [((60_000,), "float32"), ((30, 4000), "float16")])
def test_a_running_sum_does_not_drift(shape, dtype, target):
    x = np.full(shape, 0.1, dtype)
    with rabbet.Graph() as g:
        g.output("y", ops.cumulative_sum(g.input("x", shape, dtype), axis=0))
    assert_array_equal(run(g, target, x=x), np.cumsum(x, 0, float).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("name", "dtype", "mean", "error"),
    [("float16", "f2", 300, 2e-3), ("float", "f4", 1e5, 1e-5), ("double", "f8", 1e9, 1e-12)],
)
def test_mean_variance_normalization_of_a_large_mean(name, dtype, mean, error, target):
    x = (RNG.standard_normal((2, 3, 5, 7)) + mean).astype(dtype)
    declared = f"{name}[2,3,5,7]"
    model = parse(f"g ({declared} x) => ({declared} y) {{ y = MeanVarianceNormalization(x) }}")
    centred = x.astype(float) - mean
    centred -= centred.mean((0, 2, 3), keepdims=True)
    expected = centred / (centred.std((0, 2, 3), keepdims=True) + 1e-9)
    assert_allclose(run(model, target, x=x), expected.astype(dtype), 0, error, strict=True)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel"])
def test_nearest_resizing_at_scales_that_float32_cannot_hold(transform, rounding):
    x = {"x": np.arange(60, dtype=np.float32)}
    for scale in (1 / 3, 0.3, 0.6, 1.1, 1.2, 1.3, 7 / 3):
        model = parse(
            f"g (float[60] x) => (float[n] y) <float[1] s = {{{scale}}}> {{ y = Resize"
            f'<coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}">'
            '(x, "", s) }'
        )
        assert_array_equal(Interpreted(model).run(x)["y"], onnx_runtime(model, x)["y"], scale)


def test_nearest_resizing_by_a_third_of_a_long_axis(target):
    """Too long for the positions to be folded."""
    model = parse(
        "g (float[210000] x) => (float[n] y) <float[1] s = {0.33333334}> { y = Resize"
        '<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", s) }'
    )
    x = np.arange(210_000, dtype=np.float32)
    assert_array_equal(run(model, target, x=x), onnx_runtime(model, {"x": x})["y"])
