"""Products of quantised tensors, against NumPy in 64 bits, on every way of multiplying them."""

import platform

import ml_dtypes
import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet_lowering.cpu import libllvm

# Those that this machine can run. Each has another row in the table of dot products.
X86 = {"x86-64": "sse2", "x86-64-v2": "ssse3", "znver3": "avx2", "alderlake": "avxvnni"}
X86 |= {"skylake-avx512": "avx512bw", "znver4": "avx512vnni"}
PLACES = {"sm_80": {"device": "sim"}, "sm_90a": {"device": "sim"}, "sm_75": {"device": "sim"}}
PLACES |= {name: {} for name in X86} if platform.machine() == "x86_64" else {"native": {}}


@pytest.fixture(params=PLACES)
def place(request):
    if X86.get(request.param, "sse2") not in {*libllvm.host_cpu()[1], "sse2"}:
        pytest.skip(f"this CPU lacks {X86[request.param]}")
    return {"arch": request.param, "cache": False, **PLACES[request.param]}


def integers(rng, shape, dtype, bound=None):
    info = ml_dtypes.iinfo(getattr(ml_dtypes, dtype, dtype))
    low, high = (max(info.min, -bound), min(info.max, bound)) if bound else (info.min, info.max)
    values = rng.integers(low, high + 1, shape)
    # The extremes side by side are what would saturate.
    values[rng.random(shape) < 0.3] = high
    return values.astype(dtype)


def centred(x, zero):
    return prim.dequantize(x, ops.ones_like(zero, dtype="int32"), zero)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "left", "right", "bound"),
    [
        (13, 64, 70, "uint8", "int8", None),
        ("m", 96, 64, "uint8", "int8", 64),
        (7, 37, 33, "int8", "uint8", None),
        (1, 128, 130, "int8", "int8", None),
    ],
)
def test_a_product_with_a_constant_is_exact(place, rows, depth, columns, left, right, bound):
    rng = np.random.default_rng(depth)
    weight, zeros = integers(rng, (depth, columns), right, bound), integers(rng, (1, columns), right)
    g = rabbet.Graph()
    x, zero = g.input("x", (rows, depth), left), g.input("zero", (), left)
    g.output("y", centred(x, zero) @ centred(g.constant(weight), g.constant(zeros)))
    model = rabbet.compile(g, **place)
    for count in (1, 9) if rows == "m" else (rows,):
        x, zero = integers(rng, (count, depth), left), integers(rng, (1,), left)[0]
        expected = (x.astype(int) - zero) @ (weight.astype(int) - zeros)
        np.testing.assert_array_equal(model(x, zero), expected)


@pytest.mark.parametrize(("left", "right"), [("uint8", "uint8"), ("int8", "uint8")])
def test_a_product_of_two_inputs_is_exact(place, left, right):
    rng = np.random.default_rng(0)
    a, b = integers(rng, (2, 19, 48), left), integers(rng, (2, 21, 48), right)
    g = rabbet.Graph()
    x, y = (ops.astype(g.input(n, v.shape, v.dtype), "int32") for n, v in (("a", a), ("b", b)))
    g.output("y", x @ y.mT)
    np.testing.assert_array_equal(rabbet.compile(g, **place)(a, b), a.astype(int) @ b.mT)


@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "dtype"),
    [(3, 24, 1, "int8"), (32, 40, 1, "uint8"), (16, 32, 2, "int8"), (24, 24, 24, "uint8")],
)
def test_a_convolution_is_exact(place, channels, outputs, groups, dtype):
    rng = np.random.default_rng(channels)
    x = integers(rng, (1, channels, 7, 9), "uint8")
    weight = integers(rng, (outputs, channels // groups, 3, 3), dtype)
    zeros = integers(rng, (outputs, 1, 1, 1), dtype)
    g = rabbet.Graph()
    image = centred(g.input("x", x.shape, "uint8"), g.constant(np.uint8(77)))
    padded = ops.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    filters = centred(g.constant(weight), g.constant(zeros))
    g.output("y", prim.conv(padded, filters, [1, 2], [1, 1], groups))

    image = np.pad(x.astype(int) - 77, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))[0, :, :, ::2]
    filters = (weight.astype(int) - zeros).reshape(groups, outputs // groups, -1, 3, 3)
    expected = np.einsum("gchwij,gocij->gohw", windows.reshape(groups, -1, 7, 5, 3, 3), filters)
    np.testing.assert_array_equal(rabbet.compile(g, **place)(x)[0], expected.reshape(outputs, 7, 5))


def rounded_by_blocks(x):
    blocks = x.reshape(len(x), -1, 32)
    scale = np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / 127)
    return (np.rint(blocks / scale) * scale).reshape(x.shape)


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize(
    ("dtype", "block", "has_zero", "columns"),
    [("uint4", 32, True, 128), ("int4", 64, False, 75), ("int8", 32, False, 64)],
)
def test_a_weight_in_blocks(place, dtype, block, has_zero, columns, may_round):
    rng, depth = np.random.default_rng(block), 192
    values = integers(rng, (columns, depth), dtype)
    scales = rng.uniform(0.5, 2, (columns, depth // block)).astype(np.float32)
    zeros = integers(rng, scales.shape, dtype) if has_zero else np.zeros(scales.shape, dtype)
    g = rabbet.Graph()
    weight = prim.dequantize(*map(g.constant, (values, scales, zeros)), block)
    g.output("y", prim.matmul(g.input("x", ("m", depth)), weight.mT, may_round))
    model = rabbet.compile(g, **place)

    weight = (values.astype(float) - zeros.astype(float).repeat(block, 1)) * scales.repeat(block, 1)
    for rows in (1, 11):
        x = rng.standard_normal((rows, depth), np.float32)
        expected = (rounded_by_blocks(x) if may_round and "device" not in place else x) @ weight.T
        np.testing.assert_allclose(model(x), expected, atol=2e-6 * np.abs(expected).max())
