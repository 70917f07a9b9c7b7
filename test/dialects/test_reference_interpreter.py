"""The reference interpreter, against loops over Python numbers and values worked out on paper."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from mlir import ir
from mlir.dialects import func
from numpy.testing import assert_allclose, assert_array_equal

from rabbet_dialect import rabbet, reference
from rabbet_dialect.types import DTYPE_NAMES, element_type, tensor_type
from rabbet_runtime.errors import InputError, RequirementError

pytestmark = pytest.mark.usefixtures("context")

INTEGERS = [name for name in DTYPE_NAMES if "int" in name and not name.endswith("int4")]
NAN, INF = math.nan, math.inf


def apply(name, *arrays, **options):
    """Build one op on arguments like `arrays`, and evaluate it."""
    types = [tensor_type(array.shape, element_type(array.dtype.name)) for array in arrays]
    function = func.FuncOp("main", (types, []))
    with ir.InsertionPoint(function.add_entry_block()):
        operands = list(function.arguments)
        if (
            fixed := {"concat": 0, "gather": 1, "scatter": 2, "attention": 3}.get(name)
        ) is not None:
            operands[fixed:] = [operands[fixed:]]
        op = getattr(rabbet, "".join(map(str.capitalize, name.split("_"))) + "Op")(
            *operands, **options
        )
    results = reference.evaluate(op, arrays)
    return results[0] if len(results) == 1 else results


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def tabulate(shape, function):
    return np.array([function(*index) for index in np.ndindex(*shape)]).reshape(shape)


def truncated(a, b):
    return int(Fraction(a, b)) if b else 0


def power(a, b, bits):
    if b < 0:
        return a ** (b % 2) if abs(a) == 1 else 0
    return pow(a, b, 1 << bits)


INTEGER_OPS = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul": lambda a, b, bits: a * b,
    "div": lambda a, b, bits: truncated(a, b),
    "rem": lambda a, b, bits: a - truncated(a, b) * b if b else 0,
    "pow": power,
    "max": lambda a, b, bits: max(a, b),
    "min": lambda a, b, bits: min(a, b),
    "and": lambda a, b, bits: a & b,
    "or": lambda a, b, bits: a | b,
    "xor": lambda a, b, bits: a ^ b,
    "shift_left": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shift_right": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_at_the_edges(dtype):
    limits = np.iinfo(dtype)
    edges = [limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, limits.bits, limits.max]
    edges = [edge for edge in edges if edge >= limits.min]
    pairs = list(itertools.product(edges, repeat=2))
    lhs, rhs = np.array(pairs, dtype).T

    def wrapped(values):
        return [(value - limits.min) % (1 << limits.bits) + limits.min for value in values]

    for name, meaning in INTEGER_OPS.items():
        expected = wrapped(meaning(a, b, limits.bits) for a, b in pairs)
        assert apply(name, lhs, rhs).tolist() == expected, name
    for name, meaning in {"neg": operator.neg, "abs": abs, "not": operator.invert}.items():
        assert apply(name, np.array(edges, dtype)).tolist() == wrapped(map(meaning, edges)), name
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        expected = list(itertools.starmap(getattr(operator, name), pairs))
        assert apply("compare", lhs, rhs, predicate=name).tolist() == expected, name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_float_functions_are_rounded_once(dtype):
    x, y = (np.abs(noise(50, seed=seed)).astype(dtype) for seed in (0, 1))
    xs, ys = x.astype(float).tolist(), y.astype(float).tolist()
    unary = ["exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor"]
    binary = {"pow": math.pow, "atan2": math.atan2, "rem": math.fmod, "div": operator.truediv}
    cases = [(apply(name, x), map(getattr(math, name), xs)) for name in unary]
    cases += [(apply(name, x, y), map(meaning, xs, ys)) for name, meaning in binary.items()]
    for actual, expected in cases:
        assert actual.dtype == dtype
        rounded = np.array(list(expected), float).astype(dtype)
        assert_allclose(actual.astype(float), rounded.astype(float), rtol=1e-15)


def test_special_floats():
    x, y = np.array([NAN, 1, -INF]), np.array([1, NAN, 0.5])
    assert_array_equal(apply("max", x, y), [NAN, NAN, 0.5])
    assert_array_equal(apply("min", x, y), [NAN, NAN, -INF])
    assert_array_equal(apply("compare", x, x, predicate="ne"), [True, False, False])
    assert_array_equal(apply("pow", x, np.broadcast_to(0.5, 3)), [NAN, 1, INF])
    assert apply("pow", np.array(-INF), np.array(0.5)) == INF
    assert apply("round", np.array([0.5, 1.5, 2.5, -2.5])).tolist() == [0, 2, 2, -2]
    assert apply("rem", np.array([-7.0, 7.0]), np.array([3.0, -3.0])).tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_a_cast_to_an_integer_truncates_and_saturates(dtype):
    limits = np.iinfo(dtype)
    finite = [-1e30, -(2.0**63), -129, -1.9, -0.5, 0.9, 127.5, 256, 2.0**31, 2.0**63, 2.0**64]
    expected = [min(max(int(x), limits.min), limits.max) for x in finite]
    x = np.array([*finite, NAN, INF, -INF], np.float32)
    actual = apply("cast", x, dtype=element_type(dtype))
    assert actual.tolist() == [*expected, 0, limits.max, limits.min]


def test_other_casts():
    x = np.array([0, -0.0, 0.25, NAN], ml_dtypes.bfloat16)
    assert apply("cast", x, dtype=element_type("bool")).tolist() == [False, False, True, True]
    assert apply("cast", np.array([-1, 256]), dtype=element_type("uint8")).tolist() == [255, 0]
    assert apply("bitcast", x[:3], dtype=element_type("uint16")).tolist() == [0, 0x8000, 0x3E80]


def test_movement():
    x, no = noise(4, 6), np.array(False)
    assert_array_equal(apply("select", no, np.array(1), np.array(2)), 2)
    assert_array_equal(apply("reverse", x, axes=[1]), tabulate((4, 6), lambda i, j: x[i, 5 - j]))
    assert_array_equal(apply("reverse", x, axes=[]), x)
    assert_array_equal(apply("reshape", x, shape=[24]), tabulate([24], lambda i: x[i // 6, i % 6]))
    cube = apply("broadcast", x, shape=[2, 4, 6])
    moved = apply("transpose", cube, permutation=[2, 0, 1])
    assert_array_equal(moved, tabulate((6, 2, 4), lambda k, i, j: x[j, k]))
    sliced = apply("slice", x, starts=[1, 1], sizes=[2, 2], strides=[1, 4])
    assert_array_equal(sliced, tabulate((2, 2), lambda i, j: x[1 + i, 1 + 4 * j]))
    joined = apply("concat", np.array([1]), np.array([], int), np.array([2, 3]), axis=0)
    assert joined.tolist() == [1, 2, 3]
    amounts = {"low": [1], "high": [2], "interior": [1]}
    assert apply("pad", joined, np.array(9), **amounts).tolist() == [9, 1, 9, 2, 9, 3, 9, 9]
    assert apply("pad", joined[:0], np.array(9), **amounts).tolist() == [9, 9, 9]


def test_gather():
    x, random = noise(2, 3, 4, 5), np.random.default_rng(0)
    i, j = random.integers(-3, 3, (2, 7), np.int8), random.integers(0, 4, (2, 7), np.uint64)
    expected = tabulate((2, 7, 5), lambda b, s, r: x[b, int(i[b, s]) % 3, j[b, s], r])
    assert_array_equal(apply("gather", x, i, j, batch_dims=1), expected)
    assert_array_equal(apply("gather", x, np.array(-1), batch_dims=0), x[1])
    for bad in (np.array([0, 2]), np.array(-3), np.array([2**64 - 1], np.uint64)):
        with pytest.raises(InputError, match=f"index {bad.flat[-1]} is out of range"):
            apply("gather", x, bad, batch_dims=0)


COMBINE = {"sum": operator.add, "prod": operator.mul, "max": max, "min": min}


@pytest.mark.parametrize("kind", ["set", *COMBINE])
def test_scatter_applies_updates_in_order(kind):
    x, updates = noise(2, 3, 4), noise(2, 9, 4, seed=1)
    index = np.random.default_rng(0).integers(-3, 3, (2, 9))
    combine, expected = COMBINE.get(kind, lambda old, new: new), x.copy()
    for b, s, r in np.ndindex(2, 9, 4):
        expected[b, index[b, s], r] = combine(expected[b, index[b, s], r], updates[b, s, r])
    assert_array_equal(apply("scatter", x, updates, index, batch_dims=1, kind=kind), expected)
    assert_array_equal(x, noise(2, 3, 4))


@pytest.mark.parametrize("kind", COMBINE)
def test_reduce_and_scan(kind):
    x = noise(3, 4, 2)
    running = [list(itertools.accumulate(x[:, j].flat, COMBINE[kind])) for j in range(4)]
    assert_allclose(apply("reduce", x, kind=kind, axes=[2, 0]), [row[-1] for row in running])
    assert_allclose(apply("scan", x.swapaxes(0, 1).reshape(4, 6), kind=kind, axis=1), running)
    assert_array_equal(apply("reduce", x, kind=kind, axes=[]), x)


def test_reductions_at_the_edges():
    def of_nothing(dtype, kinds):
        return [apply("reduce", np.zeros(0, dtype), kind=kind, axes=[0]) for kind in kinds]

    assert of_nothing("float16", COMBINE) == [0, 1, -INF, INF]
    assert of_nothing("int8", COMBINE) == [0, 1, -128, 127]
    assert of_nothing("bool", ["max", "min"]) == [False, True]
    assert apply("reduce", np.ones(4096, ml_dtypes.bfloat16), kind="sum", axes=[0]) == 4096
    assert apply("reduce", np.full(3, 100, np.int8), kind="sum", axes=[0]) == 44
    x = np.array([[1, 3, 3, 1], [1, NAN, 9, NAN]], np.float32)
    assert_array_equal(apply("reduce", x, kind="max", axes=[1]), [3, NAN])
    assert apply("arg_reduce", x, kind="max", axis=1).tolist() == [1, 1]
    assert apply("arg_reduce", x, kind="min", axis=1).tolist() == [0, 1]


@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_largest(descending):
    row = [2, NAN, -0.0, 1, 0.0, 2, INF, NAN, 1]
    keys = [(math.isnan(x), 0 if math.isnan(x) else x) for x in row]
    order = sorted(range(len(row)), key=keys.__getitem__, reverse=descending)
    values, indices = apply(
        "sort", np.array(row, ml_dtypes.bfloat16), axis=0, descending=descending
    )
    assert indices.tolist() == order
    assert_array_equal(values.astype(float), [row[i] for i in order])


def test_softmax_and_normalize():
    x = noise(2, 3, 4)
    expected = tabulate(x.shape, lambda i, j, k: 1 / sum(np.exp(x[i, :, k] - x[i, j, k])))
    assert_allclose(apply("softmax", x + 1000, axis=1), expected)
    layer = [(row - row.mean()) / math.sqrt(row.var() + 0.1) for row in x]
    assert_allclose(apply("normalize", x, axis=1, epsilon=0.1, center=True), layer)
    rms = [row / math.sqrt(np.linalg.norm(row) ** 2 / 12 + 0.1) for row in x]
    assert_allclose(apply("normalize", x, axis=1, epsilon=0.1, center=False), rms)


def test_matmul():
    a, b = noise(2, 3, 4), noise(2, 4, 5, seed=1)
    assert_allclose(apply("matmul", a, b), np.einsum("bmk,bkn->bmn", a, b))
    assert_allclose(apply("matmul", a, b[0]), np.einsum("bmk,kn->bmn", a, b[0]))
    assert_array_equal(apply("matmul", a[..., :0], b[:, :0]), np.zeros((2, 3, 5)))
    big = np.array([[2**31 + 1]])
    assert apply("matmul", big, big).item() == (2**31 + 1) ** 2


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("groups", [1, 2])
def test_conv(rank, groups):
    extents, window, places = (7, 6, 4)[:rank], (3, 2, 2)[:rank], (3, 4, 1)[:rank]
    options = {"strides": (2, 1, 3)[:rank], "dilations": (1, 2, 1)[:rank], "groups": groups}
    x, w = noise(2, 2 * groups, *extents), noise(4, 2, *window, seed=1)

    def element(n, o, *place):
        total = 0
        for c, *offset in np.ndindex(2, *window):
            at = np.multiply(place, options["strides"]) + np.multiply(offset, options["dilations"])
            total += x[n, o // (4 // groups) * 2 + c, *at] * w[o, c, *offset]
        return total

    expected = tabulate((2, 4, *places), element)
    assert_allclose(apply("conv", x, w, channels_last=False, **options), expected)
    last = apply("conv", np.moveaxis(x, 1, -1), w, channels_last=True, **options)
    assert_allclose(last, np.moveaxis(expected, 1, -1))
    assert apply("conv", x[:0], w, channels_last=False, **options).shape == (0, 4, *places)


@pytest.mark.parametrize(("kind", "combine"), [("sum", sum), ("max", max), ("min", min)])
def test_pool(kind, combine):
    x, options = noise(2, 9), {"window": [1, 3], "strides": [1, 3], "dilations": [1, 2]}
    expected = tabulate((2, 2), lambda i, j: combine(x[i, 3 * j + 2 * k] for k in range(3)))
    assert_allclose(apply("pool", x, kind=kind, **options), expected)
    assert apply("pool", x[:0], kind=kind, **options).shape == (0, 2)


@pytest.mark.parametrize("offset", [None, 2, -1])
@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_attention(offset, zero_masked_rows):
    q, k, v = noise(2, 4, 3, 8), noise(2, 2, 5, 8, seed=1), noise(2, 2, 5, 6, seed=2)
    bias = noise(2, 4, 3, 5, seed=3)
    bias[1, 1, 1] = -INF

    def element(b, h, i, d):
        seen = [j for j in range(5) if offset is None or j <= i + offset]
        weights = [math.exp(0.3 * q[b, h, i] @ k[b, h // 2, j] + bias[b, h, i, j]) for j in seen]
        if not any(weights):
            return 0 if zero_masked_rows else NAN
        return np.average(v[b, h // 2, seen, d], weights=weights)

    options = {"scale": 0.3, "zero_masked_rows": zero_masked_rows, "causal_offset": offset}
    assert_allclose(apply("attention", q, k, v, bias, **options), tabulate((2, 4, 3, 6), element))
    assert not apply("attention", q, k[:, :, :0], v[:, :, :0], **options).any()


COLLATZ = """
!i = tensor<i64>
!steps = tensor<?xi64, #rabbet.shape<[steps]>>
func.func private @next(%n: !i) -> !i {
  %one = rabbet.constant dense<1> : !i
  %low = rabbet.and %n, %one : !i
  %odd = rabbet.cast %low {dtype = i1} : !i
  %next = rabbet.cond %odd : tensor<i1> {
    %three = arith.constant dense<3> : !i
    %tripled = rabbet.mul %n, %three : !i
    %up = rabbet.add %tripled, %one : !i
    rabbet.yield %up : !i
  } else {
    %down = rabbet.shift_right %n, %one : !i
    rabbet.yield %down : !i
  }
  return %next : !i
}
func.func @main(%start: !i) -> !steps {
  %zero = rabbet.extent {value = 0}
  %one = rabbet.extent {value = 1}
  %end:2 = rabbet.while_loop %start, %zero : !i {
  ^bb0(%n: !i, %count: !i):
    %more = rabbet.compare %n, %one {predicate = "gt"} : !i
    rabbet.yield %more : tensor<i1>
  } do {
  ^bb0(%n: !i, %count: !i):
    %next = func.call @next(%n) : (!i) -> !i
    %counted = rabbet.add %count, %one : !i
    rabbet.yield %next, %counted : !i
  }
  rabbet.bind %end#1 {symbol = "steps"} : !i
  rabbet.require {lhs = steps, rhs = 100, predicate = "le", message = "too many steps"}
  %result = rabbet.iota {size = steps, dtype = i64}
  return %result : !steps
}
"""


def test_calls_branches_loops_and_sizes_from_data():
    module = ir.Module.parse(COLLATZ)
    for start, steps in [(1, 0), (6, 8), (7, 16)]:
        assert reference.run(module, [np.array(start)])[0].tolist() == list(range(steps))
    with pytest.raises(RequirementError, match=r"too many steps \(111 <= 100"):
        reference.run(module, [np.array(27)])


def test_inputs_and_symbolic_bounds_are_checked():
    module = ir.Module.parse("""
        !x = tensor<?xf64, #rabbet.shape<[2 * n + 1]>>
        func.func @main(%x: !x) -> tensor<2xf64> {
          %0 = rabbet.slice %x {starts = [n], sizes = [2], strides = [1]} : !x
          return %0 : tensor<2xf64>
        }""")
    x = np.arange(7.0)
    [middle] = reference.run(module, [x])
    assert middle.tolist() == [3, 4]
    assert not np.shares_memory(middle, x)
    for inputs, words in [
        ([x[:1]], "does not fit in an extent of 1\n  at -:4"),
        ([x[:6]], "axis 0 is 6"),
        ([x.astype(int)], "expected dtype float64"),
        ([], "given 0"),
    ]:
        with pytest.raises(InputError, match=words):
            reference.run(module, inputs)


def test_calls_may_nest_deeper_than_python_recurses():
    link = """func.func private @f{0}(%x: tensor<i64>) -> tensor<i64> {{
                %0 = call @f{1}(%x) : (tensor<i64>) -> tensor<i64>
                %1 = rabbet.add %0, %x : tensor<i64>
                return %1 : tensor<i64> }}"""
    text = "\n".join(link.format(i, i + 1) for i in range(1500)).replace("private @f0", "@main")
    text += "func.func private @f1500(%x: tensor<i64>) -> tensor<i64> { return %x : tensor<i64> }"
    assert reference.run(ir.Module.parse(text), [np.array(2)]) == [3002]
