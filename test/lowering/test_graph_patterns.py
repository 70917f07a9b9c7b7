"""Each matcher fires on the forms that exporters write, and on nothing that only looks alike."""

import collections

import numpy as np
import pytest
from mlir import ir

import rabbet
from rabbet import ops
from rabbet._graph import primitives as p
from rabbet_dialect import reference
from rabbet_dialect.module import entry_function
from rabbet_dialect.types import attribute_values, dtype_name
from rabbet_lowering import graph
from rabbet_lowering.graph.half_factors import half_of_factors
from rabbet_lowering.graph.node import Node

LOWEST = float(np.finfo(np.float32).min)


class Case:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.graph = rabbet.Graph("case")
        self.arrays = []

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def input(self, *shape, value=None, symbolic=None):
        array = self.random(*shape) if value is None else value
        self.arrays.append(array)
        return self.graph.input(f"x{len(self.arrays)}", symbolic or array.shape, array.dtype)

    def weight(self, *shape):
        return self.graph.constant(self.random(*shape))

    def optimize(self, *outputs, precision="float32", tolerance=1e-5):
        """Run the pipeline, check that the results stay, and give the ops by kind."""
        for number, output in enumerate(outputs):
            self.graph.output(f"y{number}", output)
        module = self.graph.module
        with module.context, ir.Location.unknown():
            expected = reference.run(module, self.arrays)
            for step in graph.pipeline({}, precision):
                step.run(module)
            module.operation.verify()
            for actual, wanted in zip(reference.run(module, self.arrays), expected, strict=True):
                assert actual.dtype == wanted.dtype
                scale = np.abs(wanted).max(initial=0, where=np.isfinite(wanted))
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance * scale)
        found = collections.defaultdict(list)
        for op in entry_function(module).body.blocks[0]:
            found[op.operation.name.removeprefix("rabbet.")].append(op)
        return found


@pytest.fixture
def c():
    return Case()


def dtype_of(op):
    return dtype_name(op.result.type.element_type)


def heads(c, *batch):
    return c.input(*batch, 5, 4), c.input(*batch, 6, 4), c.input(*batch, 6, 3)


def visible(c):
    """A mask whose first row hides every key."""
    mask = c.random(5, 6) > 0
    mask[0], mask[1:, 0] = False, True
    return c.input(value=mask)


SCORES = {
    "unscaled": lambda c, q, k: q @ k.mT,
    "divided": lambda c, q, k: q @ k.mT / 3.0,
    "scaled query": lambda c, q, k: (q * 0.3) @ k.mT,
    "split scale": lambda c, q, k: (q * 0.7) @ (k.mT * 0.7),
    "scale under the transpose": lambda c, q, k: q @ (k / 3.0).mT,
    "added mask": lambda c, q, k: c.input(6) + q @ k.mT * 0.3,
    "scaled after the mask": lambda c, q, k: (q @ k.mT - c.input(5, 6)) * 0.3,
    "two masks": lambda c, q, k: ops.where(visible(c), q @ k.mT + c.input(6), LOWEST) + c.input(6),
    "a mild fill": lambda c, q, k: ops.where(visible(c), q @ k.mT, -1.0),
    "masked fill": lambda c, q, k: ops.where(visible(c), -np.inf, q @ k.mT),
}


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (2, 3, 2)])
@pytest.mark.parametrize("form", SCORES)
def test_attention_is_recognised(c, form, batch):
    q, k, v = heads(c, *batch)
    found = c.optimize(ops.softmax(SCORES[form](c, q, k), axis=-1) @ v)
    assert len(found["attention"]) == 1
    assert not found["matmul"]
    assert found["attention"][0].operands[0].owner not in found["mul"]


@pytest.mark.parametrize("zeroed", [False, True])
def test_a_fully_masked_row_is_nan_unless_the_graph_zeroes_it(c, zeroed):
    q, k, v = heads(c, 2, 3)
    weights = ops.softmax(
        q @ k.mT + ops.where(visible(c), ops.zeros_like(q @ k.mT), -np.inf), axis=-1
    )
    weights = ops.where(ops.isnan(weights), 0.0, weights) if zeroed else weights
    [attention] = c.optimize(weights @ v)["attention"]
    assert attribute_values(attention)["zero_masked_rows"] is zeroed


@pytest.mark.parametrize("depth", [4, 16])
def test_a_row_that_the_graph_zeroes_for_its_nan_gives_zeros(c, depth, target):
    query = c.random(2, 5, depth)
    query[0, 1, 2], query[1, 3, 0] = np.nan, np.inf
    q, k, v = c.input(value=query), c.input(2, 6, depth), c.input(2, 6, depth)
    weights = ops.softmax(q @ k.mT + c.input(5, 6), axis=-1)
    assert c.optimize(ops.where(ops.isnan(weights), 0.0, weights) @ v)["attention"]
    result = rabbet.compile(c.graph, **target)(*c.arrays)
    assert np.argwhere((result == 0).all(-1)).tolist() == [[0, 1], [1, 3]]


@pytest.mark.parametrize(("offset", "hole"), [(0, False), (1, False), (1, True)])
def test_a_constant_triangle_becomes_the_causal_offset(c, offset, hole):
    q, k, v = heads(c, 2, 3)
    mask = np.tri(5, 6, offset, dtype=bool)
    mask[3, 1] = not hole
    scores = ops.where(c.graph.constant(mask), q @ k.mT, -np.inf)
    [attention] = c.optimize(ops.softmax(scores, axis=-1) @ v)["attention"]
    assert attribute_values(attention).get("causal_offset") == (None if hole else offset)


def test_heads_merged_into_the_batch_are_split_as_the_mask_is(c):
    q, k, v = heads(c, 6)
    scores = ops.reshape(q @ k.mT, (2, 3, 5, 6)) + c.input(2, 1, 5, 6)
    [attention] = c.optimize(ops.softmax(ops.reshape(scores, (6, 5, 6)), axis=-1) @ v)["attention"]
    assert attention.result.type.shape == [2, 3, 5, 3]


@pytest.mark.parametrize(("axis", "key_heads"), [(2, 2), (1, 6)])
def test_only_consecutive_copies_of_a_head_are_shared(c, axis, key_heads):
    def repeated(x):
        shape = (2, 2, 3, 6, 4) if axis == 2 else (2, 3, 2, 6, 4)
        return ops.reshape(ops.broadcast_to(ops.expand_dims(x, axis=axis), shape), (2, 6, 6, 4))

    q, k, v = c.input(2, 6, 5, 4), repeated(c.input(2, 2, 6, 4)), repeated(c.input(2, 2, 6, 4))
    keys = ops.reshape(ops.reshape(k, (12, 6, 4)).mT, (2, 6, 4, 6)) * 0.5
    [attention] = c.optimize(ops.softmax(q @ keys, axis=-1) @ v)["attention"]
    assert attention.operands[1].type.shape[1] == key_heads


def softmax(x):
    return ops.softmax(x, axis=-1)


LOOKALIKES = {
    "another axis": lambda c, s, v: [ops.softmax(s, axis=-2) @ v],
    "a scale for each key": lambda c, s, v: [softmax(s * c.weight(6)) @ v],
    "a reciprocal": lambda c, s, v: [softmax(2.0 / s) @ v],
    "negated scores": lambda c, s, v: [softmax(c.input(6) - s) @ v],
    "a fill from data": lambda c, s, v: [softmax(ops.where(visible(c), s, c.input(6))) @ v],
    "NaN made one": lambda c, s, v: [ops.where(ops.isnan(w := softmax(s)), 1.0, w) @ v],
    "weights on the right": lambda c, s, v: [c.input(2, 3, 5) @ softmax(s)],
    "scores as an output": lambda c, s, v: [softmax(s) @ v, s],
    "weights as an output": lambda c, s, v: [(w := softmax(s)) @ v, w],
    "regrouped rows": lambda c, s, v: [
        ops.reshape(softmax(ops.reshape(s, (2, 6, 5))), s.shape) @ v
    ],
}


@pytest.mark.parametrize("form", LOOKALIKES)
def test_a_lookalike_is_not_attention(c, form):
    q, k, v = heads(c, 2)
    assert not c.optimize(*LOOKALIKES[form](c, q @ k.mT, v))["attention"]


def test_projections_merge_with_or_without_a_bias(c):
    x = c.input(2, 5, 8, symbolic=("batch", "seq", 8))
    found = c.optimize(x @ c.weight(8, 4) + c.weight(4), x @ c.weight(8, 2), x @ c.weight(8, 4) + 1)
    assert [len(found[kind]) for kind in ("matmul", "add", "slice", "concat")] == [1, 1, 3, 0]


def test_large_transposed_weights_merge_and_stay_as_they_are_stored(c):
    x = c.input(5, 300)
    found = c.optimize(x @ c.weight(300, 300).mT, x @ c.weight(250, 300).mT)
    assert len(found["matmul"]) == 1
    assert [op.result.type.shape for op in found["constant"]] == [[550, 300]]


def test_a_merged_weight_that_is_also_an_output_keeps_its_value(c):
    x, shared = c.input(5, 8), c.weight(8, 4)
    assert len(c.optimize(x @ shared, x @ c.weight(8, 4), shared)["matmul"]) == 1


@pytest.mark.parametrize(("count", "width", "left"), [(4, 128, 1), (5, 128, 5), (9, 16, 1)])
def test_many_projections_merge_only_if_they_are_narrow(c, count, width, left):
    x = c.input(5, 8)
    assert len(c.optimize(*(x @ c.weight(8, width) for _ in range(count)))["matmul"]) == left


def test_keys_and_values_merge_within_each_layer(c):
    state, memory = c.input(1, 2, 3, 8), c.input(1, 2, 5, 8)
    for _ in range(3):
        state = ops.attention(state, memory @ c.weight(8, 8), memory @ c.weight(8, 8))
    assert len(c.optimize(state)["matmul"]) == 3


UNMERGED = {
    "another input": lambda c, x: [c.input(5, 8) @ c.weight(8, 4)],
    "a weight that varies": lambda c, x: [x @ c.input(8, 4)],
    "an activation": lambda c, x: [ops.relu(x @ c.weight(8, 4))],
    "a reshaped activation": lambda c, x: [ops.relu((x @ c.weight(8, 4))[None])],
    "a bias for each row": lambda c, x: [x @ c.weight(8, 4) + c.weight(5, 1)],
    "a product read before its bias": lambda c, x: [y := x @ c.weight(8, 4), y + c.weight(4)],
}


@pytest.mark.parametrize("form", UNMERGED)
def test_other_matmuls_are_not_merged(c, form):
    x = c.input(5, 8)
    assert len(c.optimize(x @ c.weight(8, 4), *UNMERGED[form](c, x))["matmul"]) == 2


def test_a_large_weight_is_not_copied_to_fold_a_view_or_a_widening(c):
    stored = c.graph.constant((c.random(300, 300) * 9).astype(np.int8))
    found = c.optimize(c.input(2, 300) @ (ops.astype(stored, "float32") * 0.5).mT)
    assert found["cast"]
    assert found["transpose"]


def test_a_wide_concat_becomes_a_tree(c):
    pieces = [c.input(1), c.input(2), c.input(3)]
    found = c.optimize(ops.concat([pieces[i * i % 7 % 3] for i in range(1100)]))
    assert max(len(op.operands) for op in found["concat"]) == 32


@pytest.mark.parametrize(
    ("kind", "value", "is_trimmed"),
    [("sum", 0, True), ("max", -np.inf, True), ("max", 0, False), ("sum", 1, False)],
)
def test_a_lone_window_skips_only_neutral_padding(c, kind, value, is_trimmed):
    x = p.pad(c.input(2, 7, 9), c.graph.constant(np.float32(value)), [0, 1, 2], [0, 30, 0], [0] * 3)
    found = c.optimize(p.pool(x, kind, [1, 36, 8], [1, 36, 8], [1, 1, 1]))
    assert bool(found["reduce"]) == is_trimmed
    assert bool(found["pad"]) == bool(found["pool"]) != is_trimmed


def conv(x, weight):
    return p.conv(x, weight, [1, 1], [1, 1])


def test_batch_norm_folds_into_the_weight(c):
    y = conv(c.input(2, 3, 5, 5), c.weight(4, 3, 2, 2)) + c.weight(4, 1, 1)
    deviation = ops.sqrt(ops.abs(c.weight(4, 1, 1)) + 1e-5)
    found = c.optimize((y - c.weight(4, 1, 1)) / deviation * c.weight(4, 1, 1) + c.weight(4, 1, 1))
    assert [len(found[kind]) for kind in ("add", "sub", "mul", "div")] == [1, 0, 0, 0]


def per_channel(c, *values):
    return c.graph.constant(np.float32(values).reshape(4, 1, 1))


UNFOLDED = {
    "another axis": lambda c, y, w: [y * c.weight(4)],
    "a scale that varies": lambda c, y, w: [y * c.input(4, 1, 1)],
    "an infinite scale": lambda c, y, w: [y * per_channel(c, 1, 2, 3, np.inf)],
    "a shared weight": lambda c, y, w: [y * c.weight(4, 1, 1), conv(c.input(1, 3, 2, 2), w)],
    "the convolution as an output": lambda c, y, w: [y * c.weight(4, 1, 1), y],
}


@pytest.mark.parametrize("form", UNFOLDED)
def test_other_scaling_is_not_folded(c, form):
    weight = c.weight(4, 3, 2, 2)
    assert c.optimize(*UNFOLDED[form](c, conv(c.input(2, 3, 5, 5), weight), weight))["mul"]


BETWEEN_CONVS = {
    "residual": lambda c, y: ops.relu(y + conv(y, c.weight(4, 4, 1, 1))),
    "pad and pool": lambda c, y: ops.max_pool(y, (3, 3), padding=1),
    "slice and concat": lambda c, y: ops.concat([y[:, 2:], y[:, :2]], axis=1),
    "instance norm": lambda c, y: ops.relu(p.normalize(y, 2, 1e-5, True)),
    "instance RMS norm": lambda c, y: p.normalize(y, 2, 1e-5, False),
    "reverse": lambda c, y: ops.flip(y, axis=2),
    "softmax": lambda c, y: ops.softmax(y, axis=1),
    "squeeze and excite": lambda c, y: (
        y * conv(ops.mean(y, axis=(2, 3), keepdims=True), c.weight(4, 4, 1, 1))
    ),
    "channel statistics": lambda c, y: y - ops.mean(y, axis=1, keepdims=True),
    "resize": lambda c, y: ops.take(y, c.graph.constant(np.array([0, 0, 1, 1, 3])), axis=3),
    "channels-last block": lambda c, y: ops.permute_dims(
        ops.permute_dims(y, (0, 2, 3, 1)) @ c.weight(4, 4), (0, 3, 1, 2)
    ),
}


@pytest.mark.parametrize("form", BETWEEN_CONVS)
def test_only_the_input_is_transposed(c, form):
    y = conv(c.input(2, 3, 7, 6), c.weight(4, 3, 2, 2))
    y = conv(BETWEEN_CONVS[form](c, y), c.weight(2, 4, 1, 1))
    found = c.optimize(ops.sum(y, axis=(2, 3)))
    assert len(found["transpose"]) == 1
    assert all(attribute_values(op)["channels_last"] for op in found["conv"])


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 3e-3), ("bfloat16", 3e-2)])
def test_half_precision_keeps_spelled_out_statistics_wide(c, precision, tolerance):
    y = (c.input(3, 16) * 300) @ c.weight(16, 16) + c.weight(16)
    centred = y - ops.mean(y, axis=-1, keepdims=True)
    y = centred / ops.sqrt(ops.mean(centred**2, axis=-1, keepdims=True) + 1e-12)
    found = c.optimize(y @ c.weight(16, 4), precision=precision, tolerance=tolerance)
    biased, plain = found["matmul"]
    with biased.context:
        assert half_of_factors(Node(biased.result)) == dtype_of(plain) == precision
    assert {dtype_of(op) for op in found["reduce"] + found["sqrt"]} == {"float32"}


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("weights_are_read", [False, True])
def test_half_precision_keeps_a_large_mask_finite(c, precision, weights_are_read):
    q, k, v = heads(c, 2, 3)
    mask = (1 - ops.astype(visible(c), "float32")) * LOWEST
    weights = softmax(
        (q * ops.where(c.input(value=np.arange(5)[:, None] > 0), q, 0.0)) @ k.mT + mask
    )
    outputs = [weights @ v, weights] if weights_are_read else [weights @ v]
    c.optimize(*outputs, precision=precision, tolerance=3e-2)


def test_half_precision_leaves_an_outer_product_alone(c):
    angles = c.input(value=np.float32([[4097], [70001]])) @ c.weight(1, 4)
    assert not c.optimize(ops.sin(angles), precision="float16")["cast"]
