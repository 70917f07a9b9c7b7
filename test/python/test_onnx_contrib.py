"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_helpers import Interpreted, assert_same, onnx_runtime, op_names, parse

import rabbet
from rabbet._driver.model import general_program

RNG = np.random.default_rng(0)
# These extents are free dimensions in every model here.
B, S, PAST, OTHER = 3, 5, 7, 9
FREE = {B: "batch", S: "seq", PAST: "past", OTHER: "other"}


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


def one_node(operator, inputs, outputs="y", **attributes):
    """A model of one node, and its inputs. It leaves out an input None, and an output `_`."""
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [name.strip("_") for name in outputs.split()]
    is_plain = operator in ("LayerNormalization", "SimplifiedLayerNormalization", "Conv")
    domain = "" if is_plain else "com.microsoft"
    node = helper.make_node(operator, names, results, "culprit", domain=domain, **attributes)
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [FREE.get(n, n) for n in x.shape]
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        [node], "g", declared, [onnx.ValueInfoProto(name=name) for name in results if name]
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def result(*arguments, **attributes):
    model, feeds = one_node(*arguments, **attributes)
    return Interpreted(model).run(feeds)


def oracle(*arguments, **attributes):
    return onnx_runtime(*one_node(*arguments, **attributes))


X, ROW = floats(B, S, 16), floats(16)
PADDING = ints(np.arange(S) < [[5], [2], [4]])
PROJECTION = [X, floats(16, 48) / 4, floats(48)]
CROSS = [X, floats(B, OTHER, 16), floats(B, OTHER, 24)]
SELF = [X, floats(B, S, 16), floats(B, S, 16)]
CACHE = [floats(B, 2, PAST, 8), floats(B, 2, PAST, 8)]
LONG_MASK = ints(RNG.random((B, PAST + S)) < 0.7)
TURNS = [floats(20, 8), floats(20, 8)]
IDS = RNG.integers(0, 20, (B, S))
EMBED = [ints(IDS), ints(IDS % 2), floats(20, 16), floats(6, 16), floats(2, 16), ROW, floats(16)]
IMAGE = [floats(B, 4, S, PAST), floats(6, 2, 2, 2), floats(6)]
MATRICES = [floats(B, 4), floats(6, 4), floats(6)]


def attention(*inputs, outputs="y", **attributes):
    return one_node("Attention", [*PROJECTION, *inputs], outputs, num_heads=2, **attributes)


def multi_head(inputs, outputs="y", **attributes):
    return one_node("MultiHeadAttention", inputs, outputs, num_heads=2, **attributes)


def grouped(rows, past, lasts, *more, packed=False, **attributes):
    batch = len(lasts)
    qkv = [floats(batch, rows, heads * 16) for heads in (4, 2, 2)]
    qkv = [np.concatenate(qkv, 2), None, None] if packed else qkv
    cache = [None if past is None else floats(batch, 2, past, 16) for _ in "kv"]
    inputs = [*qkv, *cache, ints(lasts), ints(max(rows, max(lasts) + 1)), *more]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return one_node("GroupQueryAttention", inputs, "y k v", **attributes)


CASES = {
    "layer norm": one_node("LayerNormalization", [X, ROW, floats(16)], "y mean inverse"),
    "rms norm": one_node("SimplifiedLayerNormalization", [X, floats(S, 16)], axis=1),
    "rms norm's factor": one_node("SimplifiedLayerNormalization", [X, ROW], "y i", epsilon=0.1),
    "skip norm": one_node("SkipLayerNormalization", [*SELF[:2], ROW]),
    "skip norm in full": one_node(
        "SkipLayerNormalization", [X, floats(S, 16), *floats(3, 16)], "y m i sum", epsilon=0.1
    ),
    "skip rms norm": one_node(
        "SkipSimplifiedLayerNormalization", [X, floats(1, S, 16), *floats(2, 16)], "y m i sum"
    ),
    "embedding": one_node("EmbedLayerNormalization", [*EMBED, PADDING], "y lengths sum"),
    "embedding at positions": one_node(
        "EmbedLayerNormalization",
        [EMBED[0], None, *EMBED[2:4], None, *EMBED[5:], None, ints(IDS[:1] % 6)],
        "y lengths",
    ),
    "gelu": one_node("Gelu", [X]),
    "bias gelu": one_node("BiasGelu", [X, ROW]),
    "fast gelu": one_node("FastGelu", [X, ROW]),
    "quick gelu": one_node("QuickGelu", [X], alpha=1.5),
    "matmul": one_node("FusedMatMul", CROSS[:2], alpha=0.5, transB=1),
    "matmul of a vector": one_node("TransposeMatMul", [floats(16), X], transA=1, transB=1),
    "matmul across batches": one_node(
        "FusedMatMul",
        [floats(4, B, 2, S), floats(4, B, 2, 6)],
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    **{
        f"gemm {name}": one_node("FusedGemm", MATRICES, transB=1, beta=2.0, activation=name, **more)
        for name, more in {
            "Relu": {},
            "LeakyRelu": {"activation_alpha": 0.3},
            "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.1},
            "Selu": {"activation_alpha": 0.3, "activation_gamma": 2.0},
        }.items()
    },
    "conv with a sum": one_node(
        "FusedConv", [*IMAGE, floats(B, 6, S, PAST)], group=2, pads=[1, 0, 0, 1], activation="Relu"
    ),
    **{
        f"conv {name}": one_node(
            "FusedConv", IMAGE, group=2, strides=[2, 1], activation=name, activation_params=[0.1, 2]
        )
        for name in ("Clip", "HardSigmoid")
    },
    "attention": attention(scale=0.1),
    "attention with padding": attention(PADDING, mask_filter_value=-2.0),
    "attention with a mask for each query": attention(ints(RNG.random((B, S, S)) < 0.8)),
    "attention with ends": attention(ints([5, 2, 4])),
    "attention with ends and starts": attention(ints([5, 2, 4, 1, 0, 3])),
    "attention with a past": attention(
        LONG_MASK,
        np.stack(CACHE),
        outputs="y present",
        unidirectional=1,
    ),
    "attention padded on the left": attention(
        PADDING[:, ::-1], unidirectional=1, mask_filter_value=float(np.finfo("f4").min)
    ),
    "attention with a bias": attention(PADDING, None, floats(1, 2, S, S)),
    "attention with wider values": one_node(
        "Attention", [X, floats(16, 40) / 4, floats(40)], num_heads=2, qkv_hidden_sizes=[8, 8, 24]
    ),
    "cross attention": multi_head([*CROSS, floats(56), ints([9, 1, 4]), floats(B, 1, S, OTHER)]),
    "cross attention, with offsets": multi_head([*CROSS, None, ints([9, 1, 4, *[0] * 8])]),
    "cross attention, causal": multi_head(CROSS, unidirectional=1),
    "cross attention of one query": multi_head([X[:, :1], *CROSS[1:]], unidirectional=1),
    "cross attention to a cache": multi_head([X, *CACHE, floats(48)]),
    "self attention with a past": multi_head(
        [*SELF, floats(48), LONG_MASK, None, *CACHE], "y k v", unidirectional=1
    ),
    "grouped prompt": grouped(S, None, [4, 4, 4], scale=0.3),
    "grouped prompt, empty past": grouped(S, 0, [4, 4, 4], *TURNS, do_rotary=1, packed=True),
    "grouped second prompt": grouped(S, PAST, [11], *TURNS, do_rotary=1, rotary_interleaved=1),
    "grouped step": grouped(1, PAST, [7, 2, 5], *TURNS, do_rotary=1),
    "grouped step in a roomy cache": grouped(1, OTHER, [3, 0, 5]),
    "grouped step at positions": grouped(1, PAST, [7, 7, 7], *TURNS, IDS[:, :1], do_rotary=1),
    "grouped prompt at positions": grouped(S, None, [4, 4, 4], *TURNS, IDS % 8, do_rotary=1),
    "grouped second prompt at positions": grouped(S, PAST, [11], *TURNS, IDS[:1], do_rotary=1),
    "grouped with a window": grouped(S, PAST, [11], local_window_size=3),
    "grouped both ways": grouped(S, None, [4, 4, 4], causal=0),
    "grouped with a bias": grouped(S, PAST, [11], None, None, None, floats(1, 4, S, 12)),
    "grouped with a cap": grouped(S, PAST, [11], *[None] * 3, floats(1, 1, S, 12), softcap=0.5),
    "grouped with sinks": grouped(1, PAST, [7, 2, 5], *[None] * 4, floats(4)),
    "grouped and smooth": grouped(S, None, [4], smooth_softmax=1),
    "rotary": one_node("RotaryEmbedding", [floats(B, S, 32), IDS, *TURNS]),
    "rotary from an offset": one_node(
        "RotaryEmbedding", [floats(B, 2, S, 16), np.array([4]), *TURNS], interleaved=1
    ),
    "rotary in part": one_node(
        "RotaryEmbedding", [floats(B, S, 48), IDS, *TURNS], num_heads=2, rotary_embedding_dim=16
    ),
}
COMPILED = ["embedding", "attention with a past", "grouped step", "attention with ends and starts"]


@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_onnx_runtime(name):
    model, feeds = CASES[name]
    assert_same(Interpreted(model).run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    "name", [n if n in COMPILED else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_an_operator_compiles_once_for_all_sizes(name, target, tmp_path):
    model, feeds = CASES[name]
    rabbet.compile(model, **target).save(tmp_path / "saved.rabbet")
    saved = rabbet.load(tmp_path / "saved.rabbet", device=target.get("device"))
    assert_same(saved.run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize("name", ["attention with a past", "cross attention", "grouped step"])
def test_attention_is_one_op(name):
    names = op_names(Interpreted(CASES[name][0]).model.to_graph())
    assert names.count("attention") == 1 and "softmax" not in names


@pytest.mark.parametrize("name", ["skip norm in full", "attention with a past", "grouped step"])
def test_halves_keep_their_type(name):
    model, feeds = CASES[name]
    half = onnx.ModelProto.FromString(model.SerializeToString())
    for declared in (value.type.tensor_type for value in half.graph.input):
        if declared.elem_type == onnx.TensorProto.FLOAT:
            declared.elem_type = onnx.TensorProto.FLOAT16
    feeds = {name: x.astype("f2") if x.dtype == "f4" else x for name, x in feeds.items()}
    assert_same(Interpreted(half).run(feeds), onnx_runtime(half, feeds), 1e-2, 1e-2)


def test_a_fused_half_product_is_rounded_last():
    """64 products of 1,600 are past the largest half."""
    x, bias = np.full((1, 64, 1, 1), 40, "float16"), np.float16([0])
    y = result("FusedConv", [x, x, bias, np.float16([[[[-52224]]]])], activation="Relu")["y"]
    assert y.item() == 50176
    halving = {"activation": "LeakyRelu", "activation_alpha": 0.5}
    assert result("FusedGemm", [x[..., 0, 0], -x[0, :, 0]], **halving)["y"].item() == -51200


def test_a_padded_prompt_agrees_where_it_is_not_padding():
    model, feeds = grouped(S, None, [4, 1, 3], *TURNS, do_rotary=1)
    actual, expected = Interpreted(model).run(feeds), onnx_runtime(model, feeds)
    assert_same({"y": actual["y"][PADDING == 1]}, {"y": expected["y"][PADDING == 1]})


def test_what_lies_in_a_cache_past_a_samples_length_is_not_read(target):
    model, feeds = CASES["grouped step"]
    spoiled = {name: x.copy() for name, x in feeds.items()}
    spoiled["x3"][1, :, 2:] = spoiled["x4"][1, :, 2:] = np.nan
    compiled = rabbet.compile(model, **target)
    assert_same(compiled.run(spoiled), onnx_runtime(model, feeds))
    for wrong in (-1, 8):
        with pytest.raises(rabbet.InputError, match="out of range"):
            compiled.run(feeds | {"x5": ints([7, wrong, 5])})


# ONNX Runtime has the forms below only for GPUs, so they are held against equivalents.


def test_a_session_updates_a_grouped_cache_in_place(target):
    """As ONNX Runtime GenAI exports it: lengths from a mask, and a name for the cache's depth."""
    cache = "float[batch, 2, past, depth]"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[batch, new, 128] x, int64[batch, total] mask, {cache} past_k, {cache} past_v)
          => (float[batch, new, 64] y, float[batch, 2, total, depth] present_k,
              float[batch, 2, total, depth] present_v) <int64[1] axis = {{1}}, int64 one = {{1}}> {{
          lengths = ReduceSum<keepdims = 0>(mask, axis)
          wide_lasts = Sub(lengths, one)
          lasts = Cast<to = 6>(wide_lasts)
          shape = Shape(mask)
          wide_total = Gather(shape, one)
          total = Cast<to = 6>(wide_total)
          y, present_k, present_v = com.microsoft.GroupQueryAttention<
              num_heads = 4, kv_num_heads = 2>(x, , , past_k, past_v, lasts, total)
        }}""")
    compiled = rabbet.compile(model, state="auto", **target)
    assert all(state.current for state in general_program(compiled).state[:2])
    session, state = compiled.session(), dict.fromkeys(["past_k", "past_v"], floats(2, 2, 0, 16))
    mask = np.int64([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    for new in (5, 1, 1, 1, 1):
        inputs = {"x": floats(2, new, 128), "mask": mask}
        expected, real = onnx_runtime(model, inputs | state), mask[:, -new:] == 1
        np.testing.assert_allclose(session.run(inputs)["y"][real], expected["y"][real], atol=1e-5)
        state = {name: expected[name.replace("past", "present")] for name in state}
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
    np.testing.assert_array_equal(session.state()["past_k"][0], state["past_k"][0])


def test_packed_projections_and_a_mask_for_the_longest_sequence():
    expected = onnx_runtime(*multi_head(SELF))
    packed = np.stack([x.reshape(B, S, 2, 8) for x in SELF], 3)
    for inputs in ([packed], [X, packed[:, :, :, 1:]]):
        assert_same(result("MultiHeadAttention", inputs, num_heads=2), expected)
    mask = ints(RNG.random((B, 1, 16, 16)) < 0.7)
    model, feeds = attention(mask, np.stack(CACHE), outputs="y present")
    cut = attention(mask[:, 0, PAST : PAST + S, : PAST + S], np.stack(CACHE), outputs="y present")
    assert_same(Interpreted(model).run(feeds), onnx_runtime(*cut))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_group_norms(channels_last):
    x, skip, (scale, shift, bias) = floats(B, S, 2, 6), floats(B, 6), floats(3, 6)
    total = x + skip[:, None, None] + bias
    groups = total.reshape(B, -1, 2, 3)
    y = (groups - groups.mean((1, 3), keepdims=True)) / groups.std((1, 3), keepdims=True)
    y = y.reshape(x.shape) * scale + shift
    x, total, y = (a if channels_last else np.moveaxis(a, 3, 1) for a in (x, total, y))
    options = {"groups": 2, "channels_last": channels_last}
    assert_same(result("GroupNorm", [total, scale, shift], activation=0, **options), {"y": y})
    both = result("SkipGroupNorm", [x, scale, shift, skip, bias], "y s", activation=1, **options)
    assert_same(both, {"y": y / (1 + np.exp(-y)), "s": total})


def test_the_fusions_of_diffusion_models():
    value, gate = np.split(X + ROW, 2, axis=2)
    assert_same(result("BiasSplitGelu", [X, ROW]), {"y": value * oracle("Gelu", [gate])["y"]})
    assert_same(result("BiasAdd", [X, ROW, X]), {"y": 2 * X + ROW})
    x, weight, bias = PROJECTION
    assert_same(result("GemmFastGelu", PROJECTION), oracle("FastGelu", [x @ weight, bias]))
    moved = [*(np.moveaxis(x, 1, 3) for x in IMAGE[:2]), IMAGE[2]]
    expected = np.moveaxis(oracle("Conv", IMAGE, group=2)["y"], 1, 3)
    assert_same(result("NhwcConv", moved, group=2), {"y": expected})


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        (attention(do_rotary=1), rabbet.UnsupportedError, "do_rotary = 1"),
        (attention(novelty=1), rabbet.UnsupportedError, "attribute 'novelty'"),
        (attention(None, None, None, ints(2)), rabbet.UnsupportedError, "input 6"),
        (multi_head(SELF, "y k v scores"), rabbet.UnsupportedError, "output 3"),
        (one_node("FusedConv", IMAGE, group=2, activation="X"), rabbet.UnsupportedError, "'X'"),
        (one_node("Attention", PROJECTION), rabbet.ModelError, "'num_heads' is missing"),
        (multi_head([*SELF, *[None] * 3, CACHE[0]]), rabbet.ModelError, "together"),
        (multi_head(SELF[:2]), rabbet.ShapeError, "a query, a key and a value"),
        (attention(floats(B, S)), rabbet.DTypeError, "'mask_index'"),
    ],
)
def test_a_refusal_names_the_node(case, kind, words):
    with pytest.raises(kind, match=f"(?s){words}.*node 'culprit'"):
        rabbet.compile(case[0])


def test_inputs_and_outputs_that_are_left_out_may_be_unknown_ones():
    padded = result("MultiHeadAttention", [*SELF, *[None] * 7], "y _ _ _", num_heads=2)
    assert_same(padded, onnx_runtime(*multi_head(SELF)))


def test_a_file_that_onnx_runtime_has_optimised(tmp_path):
    model = parse(
        """g (float[b, s, 16] x, float[16] scale) => (float[b, s, 16] y)
            <float two = {2}, float eps = {0.00001}, float half = {0.5}> {
            mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  square = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(square)  sum = Add(variance, eps)  root = Sqrt(sum)
            unit = Div(centred, root)  scaled = Mul(unit, scale)  q = Add(scaled, scale)
            k = Transpose<perm = [0, 2, 1]>(x)  dot = MatMul(q, k)  scores = Mul(dot, half)
            weights = Softmax(scores)  mixed = MatMul(weights, x)
            gate = Sigmoid(mixed)  y = Mul(mixed, gate) }""",
        opset=14,
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert "com.microsoft" in {node.domain for node in onnx.load(path).graph.node}
    feeds = {"x": X, "scale": ROW}
    assert_same(rabbet.compile(path).run(feeds), onnx_runtime(model, feeds))


def test_a_layout_for_one_cpu_is_refused_with_advice():
    model = parse("g (float[1] x) => (float[1] y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(rabbet.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        rabbet.compile(model)


@pytest.mark.parametrize("call", ["com.microsoft.{}(x, ids, c, s)", "{}(x, c, s, ids)"])
def test_a_negative_position_is_refused(call, target):
    source = parse(
        "g (float[1, 2, 2, 16] x, int64[1, 2] ids, float[9, 8] c, float[9, 8] s) => (float[] y)"
        f"{{ y = {call.format('RotaryEmbedding')} }}",
        opset=23,
    )
    source.opset_import.add(domain="com.microsoft", version=1)
    model = rabbet.compile(source, **target)
    inputs = {
        "x": floats(1, 2, 2, 16),
        "ids": np.array([[8, 0]]),
        "c": floats(9, 8),
        "s": floats(9, 8),
    }
    assert_same(model.run(inputs), onnx_runtime(source, inputs))
    with pytest.raises(rabbet.InputError, match="out of range"):
        model.run({**inputs, "ids": np.array([[0, -1]])})
