"""Products of quantised tensors, against NumPy in 64 bits, on every way of multiplying them."""

import platform
import re

import ml_dtypes
import numpy as np
import pytest

import rabbet
from rabbet import ops
from rabbet._graph import primitives as prim
from rabbet_lowering.cpu import libllvm
from rabbet_runtime import artifact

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
    weight, zeros = (
        integers(rng, (depth, columns), right, bound),
        integers(rng, (1, columns), right),
    )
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


@pytest.mark.parametrize("right", ["float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz"])
def test_a_product_of_8_bit_floats(place, right):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((70, 288)).astype(ml_dtypes.float8_e4m3fn)
    weight, scale = rng.standard_normal((288, 40)).astype(right), rng.random(40, np.float32)
    g = rabbet.Graph()
    lhs = ops.dequantize(g.input("x", x.shape, x.dtype), 0.5)
    g.output("y", lhs @ ops.dequantize(g.constant(weight), scale))
    expected = x.astype(float) / 2 @ (weight.astype(float) * scale)
    np.testing.assert_allclose(rabbet.compile(g, **place)(x), expected, atol=1e-4)


def product_of(dtype, weight_dtype):
    g, weight = rabbet.Graph(), np.ones((256, 128), weight_dtype)
    weight[0] = 100 if weight_dtype == "int8" else 3
    weight[1] = weight[0]
    x = g.input("x", (128, 256), dtype)
    x = x if dtype == "float32" else ops.dequantize(x, 0.1)
    g.output("y", x @ ops.dequantize(g.constant(weight), 0.2))
    return g


@pytest.mark.parametrize(
    ("arch", "dtypes", "instruction"),
    [
        ("znver4", ("uint8", "int8"), r"vpdpbusd\s+%zmm"),
        ("alderlake", ("uint8", "int8"), r"\{vex\}\s+vpdpbusd\s+%ymm"),
        ("skylake-avx512", ("uint8", "int8"), r"vpmaddwd\s+%zmm"),
        ("neoverse-n1", ("uint8", "int8"), r"udot\s"),
        ("neoverse-n1", ("int8", "int8"), r"sdot\s"),
        ("sm_80", ("uint8", "int8"), r"mma\S+m16n8k32\S+s32\.u8\.s8"),
        ("sm_90a", ("uint8", "int8"), r"(?s)\.version 8\.4.*wgmma\S+k32\.s32\.u8\.s8"),
        ("sm_90a", ("float8_e4m3fn", "float8_e5m2"), r"wgmma\S+k32\.f32\.e4m3\.e5m2"),
        ("sm_80", ("float8_e4m3fn", "float8_e5m2"), r"mma\S+f32\.f16\.f16"),
        ("sm_80", ("float32", "int4"), r"mma\S+f32\.f16\.f16"),
    ],
)
def test_the_instruction_that_multiplies(arch, dtypes, instruction):
    phase = "ptx" if arch.startswith("sm_") else "asm"
    precision = "float16" if dtypes[0] == "float32" else "float32"
    assert re.search(
        instruction, rabbet.lower(product_of(*dtypes), phase, arch=arch, precision=precision)
    )


def test_only_a_program_that_multiplies_bytes_needs_the_instruction(tmp_path):
    for dtype, is_needed in (("uint8", True), ("float32", False)):
        rabbet.compile(product_of(dtype, "int8"), arch="neoverse-n1").save(tmp_path / dtype)
        assert ("dotprod" in artifact.read(tmp_path / dtype).code.features) == is_needed


@pytest.mark.parametrize("arch", [name for name in PLACES if name in X86][:3])
@pytest.mark.parametrize(
    ("shape", "outputs", "dtype"),
    [
        ((2, 96, 15, 13), 104, "uint8"),
        (("n", 64, "h", 12), 96, "int8"),
        ((1, 1824, 10, 10), 48, "uint8"),
    ],
)
def test_winograd_is_exact_on_bytes(arch, shape, outputs, dtype):
    rng, fixed = np.random.default_rng(0), [n if isinstance(n, int) else 5 for n in shape]
    x, weight = integers(rng, fixed, dtype), integers(rng, (outputs, shape[1], 3, 3), "int8")
    x[0, :, :3], weight[0] = np.iinfo(dtype).max, -128
    g = rabbet.Graph()
    image, filters = g.input("x", shape, dtype), g.constant(weight)
    operands = (centred(t, g.constant(np.zeros((), t.dtype))) for t in (image, filters))
    g.output("y", prim.conv(*operands, [1, 1], [1, 1], 1))
    assert "#rabbet.winograd" in str(rabbet.lower(g, to="scheduled", arch=arch))

    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int), (3, 3), (2, 3))
    expected = np.einsum("nchwij,ocij->nohw", windows, weight)
    np.testing.assert_array_equal(rabbet.compile(g, arch=arch)(x), expected)
