"""Linalg on tensors that Rabbet did not write, against upstream's loops."""

import math
import re

import numpy as np
import pytest
from foreign_linalg import ACCEPTED, FORMS, REFUSED, SAVED, TORCH_MLIR, inputs_for
from mlir import ir
from upstream_oracle import evaluate

import rabbet
from rabbet_dialect import create_context
from rabbet_dialect.module import entry_function
from rabbet_lowering.kernel.tensor import ANCHORS, TensorGraph
from rabbet_lowering.normalize import NormalizeLinalg
from rabbet_lowering.pipeline import run


def results(model, inputs):
    outputs = model(*inputs)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def compiled(text, target):
    return rabbet.compile(text.encode(), cache=False, **target)


def check(model, text, inputs):
    for actual, expected in zip(results(model, inputs), evaluate(text, inputs), strict=True):
        tolerance = 2e-2 if expected.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_saved_results(path, target):
    with np.load(path.with_suffix(".npz")) as saved:
        inputs = [saved[f"arr_{i}"] for i in range(len(saved.files) - 1)]
        actual = rabbet.compile(path, **target)(*inputs)
        np.testing.assert_allclose(actual, saved["expected"], rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ACCEPTED)
def test_matches_upstream(name, target):
    text = ACCEPTED[name]
    check(compiled(text, target), text, inputs_for(text))


@pytest.mark.parametrize("name", ACCEPTED)
def test_its_kernels_can_be_saved_and_resumed(name):
    """What normalisation wrote, it leaves as it is."""
    kernels = rabbet.lower(ACCEPTED[name].encode(), "kernels", target="cpu")
    assert rabbet.lower(kernels.encode(), "kernels", target="cpu") == kernels


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("dynamic_matmul", [[(1, 1), (1, 1)], [(33, 5), (5, 40)], [(3, 0), (0, 2)]]),
        ("clamped_slice", [[(3, n)] for n in (0, 1, 2, 6, 7, 20)]),
        ("dynamic_expand", [[(4, 6), (4, 6)], [(1, 6), (9, 6)]]),
    ],
)
def test_one_program_serves_every_size(name, shapes, target):
    model = compiled(TORCH_MLIR[name], target)
    for each in shapes:
        check(model, TORCH_MLIR[name], inputs_for(TORCH_MLIR[name], each))


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("dynamic_matmul", [(3, 4), (5, 2)], "axis 0 is 5"),
        ("dynamic_conv", [(1, 2, 5, 5), (4, 3, 3, 3)], "3"),
        ("dynamic_view", [(4, 5)], "must agree"),
        ("dynamic_expand", [(3, 6), (4, 6)], "out of range for axis 0"),
    ],
)
def test_sizes_are_checked_on_each_call(name, shapes, message, target):
    with pytest.raises(rabbet.InputError, match=message):
        compiled(TORCH_MLIR[name], target)(*inputs_for(TORCH_MLIR[name], shapes))


def test_an_assertion_in_a_body_is_reported_with_its_message(target):
    model = compiled(TORCH_MLIR["embedding"], target)
    table, indices = inputs_for(TORCH_MLIR["embedding"])
    for bad, message in (
        (10, "smaller than dim size"),
        (2**40, "smaller"),
        (-1, "larger or equal"),
    ):
        indices[1, 3] = bad
        with pytest.raises(rabbet.InputError, match=message):
            model(table, indices)


def test_an_index_out_of_range_is_reported_without_an_assertion(target):
    text = re.sub("cf.assert.*", "", TORCH_MLIR["embedding"])
    table, indices = inputs_for(text)
    indices[0, 2] = -(2**33)
    with pytest.raises(rabbet.InputError, match="out of range for axis 0"):
        compiled(text, target)(table, indices)


@pytest.mark.parametrize(
    ("name", "roles", "kernels"),
    [
        ("linear_relu", ["CONTRACTION"], 1),
        ("dynamic_matmul", ["CONTRACTION"], 1),
        ("quantized_matmul", ["CONTRACTION"], 1),
        ("conv_bias_pool", ["CONTRACTION", "WINDOW"], 2),
        ("grouped_and_depthwise_conv", ["CONTRACTION", "CONTRACTION"], 2),
        ("softmax", ["ROW", "ROW"], 1),
        ("rms_norm", ["ROW"], 1),
        ("products of halves, and of a matrix and a vector", ["CONTRACTION"] * 3, 3),
    ],
)
def test_common_forms_get_the_fast_schedules(name, roles, kernels):
    text = ACCEPTED[name]
    module = run(ir.Module.parse(text, create_context()), [NormalizeLinalg()])
    with module.context:
        graph = TensorGraph(entry_function(module).body.blocks[0])
    assert [t.role.name for made in graph.results for t in made if t.role in ANCHORS] == roles
    assert rabbet.lower(text.encode(), "kernels", target="cuda").count("rabbet.launch") == kernels


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_left_is_refused_by_name(name):
    error, message = name.split(": ", 1)
    with pytest.raises(getattr(rabbet, error), match=re.escape(message)) as caught:
        compiled(REFUSED[name], {"target": "cpu"})
    assert caught.value.origin is not None


def test_softmax(target):
    text = """func.func @main(%x: tensor<3x9x4xf32>) -> tensor<3x9x4xf32> {
      %y = linalg.softmax dimension(1) ins(%x : tensor<3x9x4xf32>) outs(%x : tensor<3x9x4xf32>)
          -> tensor<3x9x4xf32>
      return %y : tensor<3x9x4xf32>
    }"""
    (x,) = inputs_for(text)
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(compiled(text, target)(x), expected, rtol=1e-5)


def test_scalars_cross_as_tensors_of_rank_0(target):
    text = """func.func @main(%x: tensor<4xf32>, %k: f32) -> f32 {
      %c2 = arith.constant 2 : index
      %e = tensor.extract %x[%c2] : tensor<4xf32>
      %ok = arith.cmpf olt, %k, %e : f32
      cf.assert %ok, "k must be small"
      %y = arith.mulf %e, %k : f32
      return %y : f32
    }"""
    model, x = compiled(text, target), np.arange(4, dtype=np.float32)
    assert model(x, np.float32(1.5)) == 3
    with pytest.raises(rabbet.InputError, match="k must be small"):
        model(x, np.float32(5))


def test_an_output_map_must_stay_within_the_result(target):
    text = FORMS["outputs that are strided, diagonal and overlapping"].replace("<9x", "<?x")
    with pytest.raises(rabbet.InputError, match="0 to 8"):
        compiled(text, target)(*inputs_for(text, [(4, 3), (8,), (4, 4)]))


def test_nothing_is_poison(target):
    text = """func.func @main(%n: tensor<3xi32>) -> (tensor<3xi32>, tensor<3xi8>) {
      %far = arith.constant dense<40> : tensor<3xi32>
      %huge = arith.constant dense<1.0e20> : tensor<3xf32>
      %a = arith.shrsi %n, %far : tensor<3xi32>
      %b = arith.fptosi %huge : tensor<3xf32> to tensor<3xi8>
      return %a, %b : tensor<3xi32>, tensor<3xi8>
    }"""
    shifted, saturated = compiled(text, target)(np.array([5, -5, 0], np.int32))
    assert (shifted.tolist(), saturated.tolist()) == ([0, -1, 0], [127] * 3)


def on_tensors(ops, element, count, result=None):
    """A function that applies each of `ops`, which may use %a and %b, to whole tensors."""
    type_ = f"tensor<{count}x{element}>"
    types = ", ".join([f"tensor<{count}x{result or element}>"] * len(ops))
    lines = "\n".join(f"%r{i} = {op} : {type_}" for i, op in enumerate(ops))
    returned = ", ".join(f"%r{i}" for i in range(len(ops)))
    head = f"func.func @main(%a: {type_}, %b: {type_}) -> ({types})"
    return f"{head} {{\n{lines}\nreturn {returned} : {types}\n}}"


UNARY = {
    **{name: getattr(np, name) for name in ("ceil", "trunc", "cbrt", "exp2", "log2", "log10")},
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "atan", "asin", "acos")},
    **{name: getattr(np, name) for name in ("asinh", "acosh", "atanh")},
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erfc": np.vectorize(math.erfc),
}
BINARY = {"math.copysign": np.copysign, "arith.maxnumf": np.fmax, "arith.minnumf": np.fmin}


@pytest.mark.parametrize(
    ("element", "dtype", "tolerance"),
    [
        ("f32", np.float32, 4e-6),
        pytest.param("f16", np.float16, 1e-3, marks=pytest.mark.slow),
        pytest.param("f64", np.float64, 1e-13, marks=pytest.mark.slow),
    ],
)
def test_float_functions(element, dtype, tolerance, target):
    sizes = [0, 1e-6, 0.01, 0.3, 0.5, 0.9, 1, 1.0625, 1.2, 1.3, 1.9, 2.125, 2.5, 5, 27, 89, 6e4]
    a = np.array([*sizes, np.inf, *np.negative(sizes), -np.inf, np.nan]).astype(dtype)
    b = np.roll(a, 5)
    ops = [f"math.{name} %a" for name in UNARY] + [f"{name} %a, %b" for name in BINARY]
    actual = compiled(on_tensors(ops, element, len(a)), target)(a, b)
    with np.errstate(all="ignore"):
        wide = a.astype(np.float64)
        expected = [f(wide) for f in UNARY.values()] + [f(wide, b) for f in BINARY.values()]
        for op, x, y in zip(ops, actual, expected, strict=True):
            atol = np.finfo(dtype).smallest_subnormal
            np.testing.assert_allclose(x, y.astype(dtype), tolerance, atol, err_msg=op)


@pytest.mark.parametrize("element", ["i8", "i64"])
def test_integer_functions(element, target):
    limits = np.iinfo(f"int{element[1:]}")
    values = np.array([1, 2, 3, 7, 96, -2, -3, -7, limits.max, limits.min + 1], limits.dtype)
    a, b = (x.ravel() for x in np.meshgrid(np.append(values, values[:1] - 1), values))
    names = ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
    ops = [f"arith.{name} %a, %b" for name in names]
    ops += [f"math.{name} %a" for name in ("ctlz", "cttz", "ctpop", "absi")]
    text = on_tensors(ops, element, len(a))
    model = compiled(text, target)
    for op, x, y in zip(ops, model(a, b), evaluate(text, [a, b]), strict=True):
        np.testing.assert_array_equal(x, y, err_msg=op)
    assert not model(a, np.zeros_like(b))[0].any()  # and the process lives


def test_a_bare_question_mark_is_enough_to_tell_it_from_a_graph(target):
    text = b"func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> { return %x : tensor<?xf32> }"
    assert rabbet.compile(text, **target)(np.float32([1, 2, 3])).tolist() == [1, 2, 3]
    with pytest.raises(rabbet.OptionError, match="its shapes and types are settled"):
        rabbet.compile(text, shapes={"input0_dim0": 3}, **target)


@pytest.mark.parametrize("op", ["divsi", "divui", "floordivsi", "ceildivsi", "ceildivui"])
def test_a_division_by_zero_gives_zero(op):
    text = f"""func.func @main(%a: tensor<3xi32>, %b: tensor<3xi32>) -> tensor<3xi32> {{
      %0 = arith.{op} %a, %b : tensor<3xi32>
      return %0 : tensor<3xi32>
    }}"""
    model = rabbet.compile(text.encode(), target="cpu")
    assert model(np.int32([256, -7, 0]), np.int32([0, 0, 0])).tolist() == [0, 0, 0]


def test_a_returned_splat_may_also_be_an_earlier_kernels_destination(target):
    text = b"""func.func @main(%x: tensor<2x3xf32>) -> (tensor<2x3xf32>, tensor<2x3xf32>) {
      %empty = tensor.empty() : tensor<2x3xf32>
      %0 = linalg.negf ins(%x : tensor<2x3xf32>) outs(%empty : tensor<2x3xf32>) -> tensor<2x3xf32>
      %1 = rabbet.scan %0 {axis = 1, kind = "sum"} : tensor<2x3xf32>
      return %1, %empty : tensor<2x3xf32>, tensor<2x3xf32>
    }"""
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    sums, zeros = rabbet.compile(text, **target)(x)
    assert np.array_equal(sums, np.cumsum(-x, 1)) and np.array_equal(zeros, 0 * x)


def test_a_read_that_nothing_uses_is_not_checked(target):
    text = b"""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = linalg.map ins(%x : tensor<4xf32>) outs(%x : tensor<4xf32>) (%in: f32, %out: f32) {
        %beyond = arith.constant 9 : index
        %unused = tensor.extract %x[%beyond] : tensor<4xf32>
        linalg.yield %in : f32
      }
      return %0 : tensor<4xf32>
    }"""
    assert rabbet.compile(text, **target)(np.float32([1, 2, 3, 4])).tolist() == [1, 2, 3, 4]
