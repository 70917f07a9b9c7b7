"""Quantised ONNX models in each of their spellings, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_helpers import onnx_runtime
from onnxruntime import quantization

import rabbet

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def scales(*shape):
    return RNG.uniform(0.01, 0.03, shape).astype(np.float32)


def steps(*shape, dtype=np.uint8):
    """Signed ones have seven bits, since ONNX Runtime's own sums of them saturate on some CPUs."""
    info = ml_dtypes.iinfo(dtype)
    low, high = (-64, 63) if dtype == np.int8 else (info.min, info.max)
    return RNG.integers(low, high + 1, shape).astype(dtype)


def triple(*shape, dtype=np.uint8):
    return steps(*shape, dtype=dtype), scales(), steps(dtype=dtype)


def case(operator, *inputs, fed=(0,), domain="com.microsoft", **attributes):
    """A model of one node, whose inputs at the positions `fed` are not constants."""
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feeds = {f"x{i}": arrays.pop(f"x{i}") for i in fed}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = ["y", "lengths"] if "Embed" in operator else ["y"]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(x, name) for name, x in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return pytest.param(model, feeds, id=operator)


def n_bits(bits, depth, block, zero=None, *others, fed=(0,)):
    blocks = -(-depth // block)
    zeros = {"packed": steps(20, -(-blocks * bits // 8)), "float": floats(20, blocks), None: None}
    inputs = floats(2, 3, depth), steps(20, blocks, block * bits // 8), scales(20, blocks)
    sizes = {"K": depth, "N": 20, "bits": bits, "block_size": block}
    return case("MatMulNBits", *inputs, zeros[zero], *others, fed=fed, **sizes)


RESULT = np.float32(0.05), np.uint8(100)
WIDE_RESULT = np.float32(0.4), np.uint8(128)
WEIGHT = steps(24, 12, dtype=np.int8), scales(12), np.zeros(12, np.int8)
ROWS = np.array([[3, 0], [-1, 2]])
TABLES = [triple(*shape) for shape in ((9, 8), (5, 8), (2, 8), (8,), (8,))]
CASES = [
    case("QLinearAdd", *triple(2, 5, 7), *triple(7), *RESULT, fed=(0, 3)),
    case("QLinearMul", *triple(5, 1, dtype=np.int8), *triple(7, dtype=np.int8), RESULT[0]),
    case("QLinearSigmoid", *triple(3, 40), np.float32(1 / 256), np.uint8(0)),
    case("QLinearLeakyRelu", *triple(3, 40), *RESULT, alpha=0.2),
    case("QLinearSoftmax", *triple(2, 3, 9), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    case("QLinearWhere", floats(3, 1) > 0, *triple(3, 4), *triple(4), *RESULT, fed=(0, 1)),
    case("QLinearConcat", *RESULT, *triple(2, 3), *triple(2, 5), fed=(2, 5), axis=-1),
    case("QLinearGlobalAveragePool", *triple(2, 5, 4, 6), *RESULT, channels_last=1),
    case("QLinearAveragePool", *triple(1, 3, 7, 6), *RESULT, kernel_shape=[3, 2], pads=[1, 0] * 2),
    case(
        "QLinearAveragePool",
        *triple(1, 2, 5, 5),
        *RESULT,
        kernel_shape=[2, 2],
        strides=[2, 2],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("NhwcMaxPool", steps(1, 7, 6, 5), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    case(
        "QLinearConv",
        *triple(1, 6, 7, 8),
        *triple(5, 8, 3, 3, dtype=np.int8)[:2],
        np.int8(0),
        *WIDE_RESULT,
        np.int32([900, -700, 0, 5, 4000]),
        channels_last=1,
        pads=[1] * 4,
    ),
    case("QGemm", *triple(5, 24), *WEIGHT, np.arange(12, dtype=np.int32) * 90, *WIDE_RESULT),
    case("QGemm", *triple(24, 5), WEIGHT[0].T, *WEIGHT[1:], transA=1, transB=1, alpha=0.5),
    case("DynamicQuantizeMatMul", floats(2, 5, 24), *WEIGHT, floats(12)),
    case("DynamicQuantizeMatMul", floats(5, 24), *triple(24, 12)),
    case("MatMulIntegerToFloat", steps(5, 24), WEIGHT[0], scales(), WEIGHT[1], steps(), WEIGHT[2]),
    case("QuantizeLinear", floats(3, 4), scales(4), steps(4, dtype=np.int16)),
    case("DequantizeLinear", steps(3, 4, dtype=np.uint16), scales(3), axis=0),
    case(
        "QAttention", steps(2, 5, 24), WEIGHT[0], floats(12), scales() / 9, WEIGHT[1], num_heads=2
    ),
    case(
        "QEmbedLayerNormalization",
        np.int32([[1, 8, 3]]),
        np.int32([[0, 1, 1]]),
        *(table[0] for table in TABLES),
        None,
        *(table[part] for part in (1, 2) for table in TABLES),
    ),
    n_bits(4, 96, 32),
    n_bits(4, 72, 16, "packed", None, floats(20)),
    n_bits(4, 96, 32, "packed", fed=(0, 1, 2, 3)),
    n_bits(4, 64, 32, "float"),
    n_bits(8, 128, 64, "packed"),
    n_bits(2, 128, 32),
    case(
        "GatherBlockQuantized",
        *(
            steps(5, 40, dtype=ml_dtypes.int4),
            ROWS,
            scales(5, 3),
            steps(5, 3, dtype=ml_dtypes.int4),
        ),
        fed=(1,),
        block_size=16,
    ),
    case(
        "GatherBlockQuantized",
        *(steps(33, 4, dtype=ml_dtypes.uint4), ROWS, scales(3, 4)),
        fed=(1,),
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    ),
    case("GatherBlockQuantized", steps(5, 32), ROWS, scales(5, 4), fed=(1,), block_size=16),
    case(
        "GatherBlockQuantized",
        *(steps(5, 24), ROWS, scales(5, 3), steps(5, 2)),
        fed=(1,),
        block_size=16,
    ),
]


def assert_close(actual, expected, step=1):
    """ONNX Runtime has several orders for its multiplications, so it may round the other way."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    difference = np.abs(actual.astype(float) - expected)
    is_same = difference <= 1e-5 * np.abs(expected).max()
    assert is_same.all() if step == 0 else (difference.max() <= step and is_same.mean() > 0.95)


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_an_operator(model, feeds, target):
    expected = onnx_runtime(model, feeds)["y"]
    assert_close(
        rabbet.compile(model, **target)(**feeds), expected, int(expected.dtype.kind != "f")
    )


def test_rows_in_any_order_of_blocks(target):
    groups = RNG.permutation(64).astype(np.int32) // 16
    model, feeds = n_bits(4, 64, 16, None, groups).values
    packed, scale, _ = map(numpy_helper.to_array, model.graph.initializer)
    weight = (np.stack([packed & 15, packed >> 4], -1).reshape(20, 64) - 8.0) * scale[:, groups]
    assert_close(rabbet.compile(model, **target)(**feeds), np.float32(feeds["x0"] @ weight.T), 0)


def residual_network():
    weights = {"w1": floats(16, 3, 3, 3), "w2": floats(16, 1, 3, 3), "w3": floats(16, 16, 1, 1)}
    weights |= {"b1": floats(16), "w4": floats(10, 16), "b4": floats(10)}
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[n, 3, 12, 12] x) => (float[n, 10] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<pads = [1, 1, 1, 1], group = 16>(c, w2)  e = Conv(d, w3)  f = Add(c, e)
            h = GlobalAveragePool(f)  i = Flatten(h)  y = Gemm<transB = 1>(i, w4, b4)
        }""")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, *calls):
        self._calls = iter(calls)

    def get_next(self):
        return next(self._calls, None)


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QInt8"), ("QDQ", "QUInt8"), ("QOperator", "QUInt8")]
)
def test_a_network_stays_in_bytes(tmp_path, form, activations, target):
    feeds, path = {"x": floats(4, 3, 12, 12)}, tmp_path / "model.onnx"
    options = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
    options |= {"activation_type": quantization.QuantType[activations], "reduce_range": True}
    quantization.quantize_static(residual_network(), path, Calibration(feeds), **options)

    expected = onnx_runtime(path, feeds)["y"]
    assert_close(rabbet.compile(path, **target)(**feeds), expected, np.ptp(expected) / 250)
    graph = rabbet.lower(path, "rabbet", **target).splitlines()
    products = [line for line in graph if "rabbet.conv" in line or "rabbet.matmul" in line]
    assert [("accumulator = i32" in line) for line in products] == [True] * 4
    slots = [line for line in rabbet.lower(path, "plan", **target).splitlines() if ".slot" in line]
    assert not [slot for slot in slots if "6x6x16xf32" in slot or "12x12x16xf32" in slot]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_narrow_input_may_be_an_array_of_its_own_type(dtype, target):
    x = np.float32([-6, -1, 0, 3, 7]).astype(dtype)
    model, feeds = case("DequantizeLinear", x, np.float32(0.5), domain="").values
    np.testing.assert_array_equal(rabbet.compile(model, **target)(**feeds), x.astype(float) / 2)


def test_bytes_given_for_a_4_bit_input_are_not_cut_short(target):
    model, _ = case("DequantizeLinear", steps(3, dtype=ml_dtypes.int4), scales(), domain="").values
    y = rabbet.compile(model, **target)(np.int8([1, -9, 100]))
    np.testing.assert_allclose(y / y[0], [1, -9, 100], rtol=1e-6)


@pytest.mark.parametrize("shape", [(2,), (2, 20)])
def test_a_quantised_lstm_is_near_onnx_runtimes(shape, target):
    w, r = (steps(2, depth, 20, dtype=np.int8) for depth in (7, 5))
    parameters = [x for _ in "wr" for x in (scales(*shape) / 2, np.zeros(shape, np.int8))]
    inputs = floats(4, 3, 7), w, r, floats(2, 40), *[None] * 4, *parameters
    options = {"hidden_size": 5, "direction": "bidirectional"}
    model, feeds = case("DynamicQuantizeLSTM", *inputs, **options).values
    expected = onnx_runtime(model, feeds)["y"]
    np.testing.assert_allclose(rabbet.compile(model, **target)(**feeds), expected, atol=0.02)
