"""What the node tests leave out: older opsets, and other attributes. ONNX Runtime is the oracle."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_helpers import Interpreted, assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._from_onnx import schemas
from rabbet._from_onnx.model import open_model

RNG = np.random.default_rng(0)


def f(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def u8(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


def case(operator, opset, *inputs, outputs=1, **attributes):
    """The first input is fed, with every dimension free. The others are initializers."""
    names = ["" if x is None else f"in{i}" for i, x in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)]
    element = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        "g",
        [helper.make_tensor_value_info("in0", element, [None] * inputs[0].ndim)],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), n)
            for n, x in zip(names[1:], inputs[1:], strict=True)
            if n
        ],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    return pytest.param(model, {"in0": inputs[0]}, id=f"{operator}-{opset}")


def recurrent(operator, gates, *, outputs=2, **attributes):
    weights = f(2, gates * 3, 4), f(2, gates * 3, 3), f(2, gates * 6)
    extra = [f(2, 3, 3), f(2, 9)] if operator == "LSTM" else []
    inputs = f(5, 3, 4), *weights, np.int32([5, 2, 0]), f(2, 3, 3), *extra
    attributes |= {"direction": "bidirectional", "hidden_size": 3}
    return case(operator, 14, *inputs, outputs=outputs, **attributes)


IMAGE = f(2, 4, 7, 9)
BOXES = np.float32([[0, 0, 8, 6], [2.5, 1, 4, 9], [-3, -2, 3, 3], [5, 5, 5, 5]])
HOLED = np.float32([[[[np.nan, 1, 2], [3, 4, 5], [6, 7, 8]]]])
QUANTISED = np.float32(0.05), np.uint8(120)

CASES = [
    case("Clip", 7, f(9), min=-0.5),
    case("Slice", 9, IMAGE, starts=[1, -3], ends=[1000, -1], axes=[1, 3]),
    case("Pad", 7, IMAGE, pads=[0, 0, 1, -2, 0, 0, 2, 1], value=1.5),
    case("Pad", 18, IMAGE, [2, -1, 1, 3], None, [2, -1], mode="reflect"),
    case("Split", 11, IMAGE, outputs=2, axis=-1, split=[4, 5]),
    case("Split", 18, IMAGE, outputs=3, axis=2, num_outputs=3),
    case("Squeeze", 11, f(1, 3, 1)),
    case("Unsqueeze", 11, f(3), axes=[-1, 0]),
    case("TopK", 9, IMAGE, outputs=2, k=3, axis=2),
    case("LogSoftmax", 11, IMAGE, axis=2),
    case("Hardmax", 11, IMAGE),
    case("ReduceL2", 11, IMAGE, axes=[-1, 1], keepdims=0),
    case("ReduceMean", 13, np.int32([[-7, 2], [9, 2]]), axes=[1]),
    case("Pow", 15, np.int32([2, 3, 9]), np.float32([0.5, 2, -1])),
    case("Pow", 15, np.float32([-1, 1, -1]), np.int64([2**24 + 1, 2**40, 2**24 + 2])),
    case("Pow", 15, np.int32([0, -1, 1]), np.int64([2**32, 2**32 + 1, 2**40])),
    case("Elu", 7, f(9), alpha=0.3),
    case("HardSigmoid", 7, f(9)),
    case("Selu", 7, f(9)),
    case("Softplus", 7, np.float32([-200, -1, 0, 200])),
    case("PRelu", 9, IMAGE, f(4, 1, 1)),
    case("MeanVarianceNormalization", 9, IMAGE),
    case("BatchNormalization", 7, f(2, 3, 4), f(3, 4), f(3, 4), f(3, 4), f(3, 4) ** 2, spatial=0),
    case("GroupNormalization", 21, IMAGE, f(4), f(4), num_groups=2),
    case("LRN", 13, IMAGE, size=3, alpha=0.5),
    case("Gemm", 7, f(3, 2), f(4, 3), f(1), transA=1, transB=1, alpha=2.0, beta=0.5),
    case("MatMul", 13, f(2, 1, 3, 4), f(5, 4, 2)),
    case("MatMul", 13, f(2, 3, 4), f(1, 1, 4, 2)),
    case("Einsum", 12, f(2, 3, 4), f(4, 5), f(3, 5), equation="...ij,jk,ik->...k"),
    case("Det", 11, f(3, 5, 5)),
    case("Conv", 11, IMAGE, f(6, 2, 3, 2), f(6), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("Conv", 11, IMAGE, f(2, 4, 1, 1), strides=[3, 4], auto_pad="SAME_UPPER"),
    case(
        "ConvTranspose", 11, IMAGE, f(4, 3, 3, 2), f(6), group=2, strides=[2, 3], pads=[3, 0, 1, 2]
    ),
    case("ConvTranspose", 11, IMAGE, f(4, 1, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", 11, IMAGE, f(4, 1, 3, 3), strides=[2, 2], output_shape=[14, 18]),
    case(
        "MaxPool",
        12,
        IMAGE,
        outputs=2,
        kernel_shape=[3, 2],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        ceil_mode=1,
    ),
    case("MaxPool", 12, IMAGE, outputs=2, kernel_shape=[2, 2], dilations=[2, 3], storage_order=1),
    case(
        "AveragePool",
        19,
        IMAGE,
        kernel_shape=[3, 3],
        strides=[3, 3],
        pads=[1, 0, 1, 1],
        ceil_mode=1,
    ),
    case(
        "AveragePool",
        19,
        IMAGE,
        kernel_shape=[4, 3],
        strides=[2, 2],
        pads=[1, 1, 1, 1],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case(
        "MaxRoiPool",
        7,
        IMAGE,
        np.hstack([np.float32([[0], [1], [1], [0]]), BOXES]),
        pooled_shape=[2, 3],
    ),
    case("RoiAlign", 10, IMAGE, BOXES, [0, 1, 1, 0], output_height=2, output_width=3),
    case("RoiAlign", 16, IMAGE, BOXES[:3], [0, 1, 1], output_height=2, spatial_scale=0.5),
    *(
        case(
            "GridSample",
            16,
            IMAGE,
            2 * f(2, 3, 5, 2),
            mode=mode,
            padding_mode=padding,
            align_corners=corners,
        )
        for mode in ("nearest", "bilinear")
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    *(
        case("GridSample", 16, HOLED, np.float32([[[[-3, -3], [-1.1, 0.4], [1, 1]]]]), mode=mode)
        for mode in ("nearest", "bilinear")
    ),
    case("AffineGrid", 20, f(1, 2, 3), [1, 4, 1, 7]),
    case("AffineGrid", 20, f(1, 3, 4), [1, 4, 2, 3, 61], align_corners=1),
    case("Col2Im", 18, f(2, 8, 12), [4, 5], [2, 2]),
    case("Upsample", 7, IMAGE, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", 9, IMAGE, np.float32([1, 1, 2, 3]), mode="linear"),
    case("Resize", 10, IMAGE, np.float32([1, 1, 0.6, 1.7])),
    case("Resize", 11, IMAGE, f(0), f(0), [2, 4, 14, 27]),
    case(
        "Resize",
        13,
        IMAGE,
        None,
        None,
        [2, 4, 1, 5],
        mode="linear",
        coordinate_transformation_mode="pytorch_half_pixel",
    ),
    case("Resize", 13, IMAGE, None, np.float32([1, 1, 2.5, 0.5]), mode="cubic"),
    recurrent(
        "RNN",
        1,
        activations=["LeakyRelu", "Affine"],
        activation_alpha=[0.1, 0.5],
        activation_beta=[0.2, 0.2],
    ),
    recurrent("GRU", 3, linear_before_reset=1),
    recurrent("GRU", 3, clip=0.5),
    recurrent("LSTM", 4, outputs=3),
    recurrent("LSTM", 4, outputs=3, input_forget=1, clip=1.0),
    case(
        "NonMaxSuppression",
        11,
        abs(f(2, 30, 4)),
        f(2, 3, 30),
        [8],
        np.float32([0.2]),
        np.float32([-0.5]),
    ),
    case(
        "NonMaxSuppression",
        11,
        abs(f(2, 150, 4)),
        f(2, 3, 150) + np.float32([[0], [1], [-9]]),  # few are above, more, and none
        [99],
        np.float32([0.3]),
        np.float32([2]),
    ),
    case("Unique", 11, np.int64(u8(9, 2) % 2), outputs=4, axis=0, sorted=0),
    case("DynamicQuantizeLinear", 11, IMAGE, outputs=3),
    case("MatMulInteger", 10, u8(2, 3, 40), u8(40, 5), np.uint8(7), u8(5)),
    case(
        "QLinearConv",
        10,
        u8(1, 2, 5, 5),
        *QUANTISED,
        u8(3, 2, 3, 3),
        abs(f(3)) / 900,
        np.uint8([128] * 3),
        *QUANTISED,
        np.int32([900, 0, -900]),
        pads=[1] * 4,
    ),
    case("STFT", 17, f(2, 40, 1), np.int64(3), f(8)),
    case("DFT", 17, f(2, 6, 2), np.int64(9), inverse=1),
]


@pytest.mark.parametrize(("model", "inputs"), CASES)
def test_operator(model, inputs):
    assert_same(Interpreted(model).run(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_an_empty_axis_is_refused_only_if_it_is_padded(mode):
    text = f'g (float[b,5] x, int64[4] p) => (float[] y) {{ y = Pad<mode = "{mode}">(x, p) }}'
    model = rabbet.compile(parse(text, opset=19), target="cpu")
    assert model(f(0, 5), np.int64([0, 1, 0, 1])).shape == (0, 7)
    with pytest.raises(rabbet.InputError, match="axis 0 if it is empty"):
        model(f(0, 5), np.int64([1, 0, 0, 0]))


def test_one_affine_grid_serves_every_size(target):
    model = parse(
        """g (float[n,2,3] t, float[n,1,h,w] x) => (float[n,h,w,2] y) {
        s = Shape(x) y = AffineGrid(t, s) }""",
        opset=20,
    )
    compiled = rabbet.compile(open_model(model).to_graph(), **target)
    for n, h, w in [(1, 1, 4), (3, 5, 2)]:
        inputs = {"t": f(n, 2, 3), "x": f(n, 1, h, w)}
        assert_same(compiled.run(inputs), onnx_runtime(model, inputs))


def test_a_deformable_convolution_whose_channels_are_free():
    model = parse(
        """g (float[1,c,3,3] x, float[1,c,2,2] w, float[1,16,2,2] offset) => (float[] y) {
        y = DeformConv<offset_group = 2>(x, w, offset) }""",
        opset=19,
    )
    inputs = {"x": f(1, 2, 3, 3), "w": f(1, 2, 2, 2), "offset": f(1, 16, 2, 2)}
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert_same(open_model(model).to_graph().evaluate(inputs), {"y": expected})


@pytest.mark.parametrize("keys", ["n", 3])
@pytest.mark.parametrize("width", [1, 2])
def test_a_short_mask_hides_the_keys_past_its_end(keys, width):
    model = parse(
        f"""g (float[1,1,2,4] q, float[1,1,{keys},4] k, float[2,{width}] mask) => (float[] y) {{
        y = Attention(q, k, k, mask) }}""",
        opset=24,
    )
    inputs = {"q": f(1, 1, 2, 4), "k": f(1, 1, 3, 4), "mask": f(2, width)}
    (expected,) = ReferenceEvaluator(model).run(None, inputs)
    assert_same(Interpreted(model).run(inputs), {"y": expected})


def test_an_old_prelu_has_a_slope_for_each_channel():
    model = parse("g (float[1,2,2] x) => (float[] y) <float[2] s = {2, 3}> { y = PRelu(x, s) }", 6)
    y = Interpreted(model).run({"x": -np.ones((1, 2, 2), np.float32)})["y"]
    assert y.tolist() == [[[-2, -2], [-3, -3]]]


@pytest.mark.parametrize(
    "call",
    [
        'Cast<to = "INT32">(x)',
        "Tile(x, x, x)",
        "Upsample<height_scale = 2.0, width_scale = 2.0>(x)",
        "LpPool<p = 0.5, kernel_shape = [1, 1]>(x)",
        "GlobalLpPool<p = 0.5>(x)",
    ],
)
def test_a_version_with_another_meaning_is_unsupported(call):
    model = parse(f"g (float[1,1,2,2] x) => (float[] y) {{ y = {call} }}", opset=1)
    with pytest.raises(rabbet.UnsupportedError, match="at opset 1"):
        open_model(model).to_graph()


def normalised(attributes):
    call = f"MeanVarianceNormalization<axes = [0]{attributes}>(x)"
    model = parse(f"g (float[2] x) => (float[2] y) {{ y = {call} }}", opset=29)
    return Interpreted(model).run({"x": np.float32([1, 3])})["y"].tolist()


def test_mean_variance_normalization_adds_epsilon_to_the_deviation():
    assert normalised(", epsilon = 3.0") == [-0.25, 0.25]


def test_an_attribute_that_is_newer_than_its_converter_is_not_ignored(monkeypatch):
    monkeypatch.setitem(schemas.CONVERTED_OPSETS, "", 28)
    monkeypatch.setattr(schemas, "find_signature", schemas.find_signature.__wrapped__)
    assert normalised("") == [-1, 1]
    with pytest.raises(rabbet.UnsupportedError, match="'epsilon' is not supported"):
        normalised(", epsilon = 3.0")


@pytest.mark.parametrize(
    "name",
    [
        "FLOAT8E4M3FN",
        "FLOAT8E4M3FNUZ",
        "FLOAT8E5M2",
        "FLOAT8E5M2FNUZ",
        "FLOAT6E2M3",
        "FLOAT6E3M2",
        "FLOAT4E2M1",
    ],
)
def test_every_float16_rounds_to_a_narrow_float_as_in_ml_dtypes(name):
    element = getattr(TensorProto, name)
    dtype = helper.tensor_dtype_to_np_dtype(element)
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = x if ml_dtypes.finfo(dtype).bits == 8 else x[~np.isnan(x)]
    model = parse(
        f"""g (float16[n] x) => (float16[n] y) {{
        narrow = Cast<to = {element}, saturate = 0>(x) y = Cast<to = 10>(narrow) }}""",
        opset=28,
    )
    with np.errstate(all="ignore"):
        expected = x.astype(dtype).astype(np.float16)
        np.testing.assert_array_equal(Interpreted(model).run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    ("peak", "is_log_softmax"),
    [
        ("ReduceMax<axes = [1]>(x)", True),
        ("ReduceMax<axes = [0]>(x)", False),
        ("ReduceMax<axes = [1], keepdims = 0>(x)", False),
        ("ReduceMin<axes = [1]>(x)", False),
        ("ReduceMax<axes = [1]>(other)", False),
    ],
)
def test_a_log_softmax_is_recognised_only_when_it_is_one(peak, is_log_softmax):
    model = parse(
        f"""g (float[3,3] x) => (float[3,1] y) <int64[1] axes = {{1}}> {{
        other = Abs(x) m = {peak} d = Sub(x, m) e = Exp(d) s = ReduceSum(e, axes) y = Log(s) }}""",
        opset=13,
    )
    graph, inputs = open_model(model).to_graph(), {"x": 10 * f(3, 3)}
    assert ("log1p" in op_names(graph)) == is_log_softmax
    assert_same(graph.evaluate(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize(
    ("call", "op"),
    [
        ("Softmax(x)", "softmax"),
        ("LayerNormalization(x, x)", "normalize"),
        ("RMSNormalization(x, x)", "normalize"),
        ("Attention<is_causal = 1>(x, x, x)", "attention"),
        ("Conv(x, x)", "conv"),
        ("MaxPool<kernel_shape = [2, 2]>(x)", "pool"),
    ],
)
def test_anchors_stay_whole(call, op):
    model = parse(f"g (float[n,2,4,4] x) => (float[] y) {{ y = {call} }}", opset=23)
    assert op_names(open_model(model).to_graph())[0] == op
