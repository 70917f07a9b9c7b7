"""What someone who knows NumPy writes either works as it does there, or says what to write."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet
from rabbet import ops

X = np.random.default_rng(0).standard_normal((2, 1, 3), np.float32)


@pytest.mark.parametrize(
    "text",
    [
        "x.sum(), x.sum(0), x.prod(axis=(0, 2), keepdims=True), np.mean(x, axis=-1), x.std()",
        "x.var(2, ddof=1), x.max(), x.min(-1), x.argmax(), x.argmin(0), (x > 0).all(), x.any(0)",
        "x.cumsum(), x.cumprod(2), x.clip(-0.1), x.clip(max=0), x.copy(), x.flatten(), x.ravel()",
        "x.transpose(), x.transpose(1, 2, 0), x.transpose((2, 0, 1)), x[0, 0].transpose(0)",
        "x.swapaxes(0, -1), x.swapaxes(2, -1), x.squeeze(), x.squeeze(1)",
        "x.dot(x[0, 0]), x.dot(x.transpose(0, 2, 1)), x.dot(x[0, 0, 0])",
        "(xp := x.__array_namespace__()).astype(x, xp.float16), x * xp.finfo(x.dtype).eps + xp.pi",
    ],
)
def test_methods(text):
    def function(x):
        return eval(text, {"np": np}, {"x": x})

    found = rabbet.jit(function).graph(X).evaluate({"input0": X}).values()
    for got, wanted in zip(found, function(X), strict=True):
        assert_allclose(got, wanted, rtol=1e-5, strict=True)


def test_dtypes_can_be_asked_about():
    assert (ops.finfo(ops.bfloat16).eps, ops.iinfo("int8").min) == (2**-7, -128)
    assert ops.isdtype(ops.bfloat16, "real floating")
    assert not ops.isdtype(ops.bool, ("numeric", ops.int8))
    with pytest.raises(rabbet.DTypeError, match="iinfo"):
        ops.finfo(ops.int32)


def test_other_names_point_to_ours():
    x = rabbet.Graph().input("x", (2,))
    for owner, name, ours in [
        (ops, "concatenate", "concat"),
        (ops, "cumsum", "cumulative_sum"),
        (x, "unsqueeze", "expand_dims"),
        (x, "exp", "exp"),
    ]:
        with pytest.raises(AttributeError, match=rf"'{name}': use ops\.{ours}$"):
            getattr(owner, name)


@pytest.mark.parametrize(
    "text", ["n > 1", "2 >= n", "n / 2", "n**-0.5", "0.5 * n", "range(n)", "n + 0.5"]
)
def test_a_free_extent_is_no_number(text):
    (n,) = rabbet.Graph().input("x", ("batch",)).shape
    with pytest.raises(rabbet.ShapeError, match=r"(?s)extent batch has no value.*<string>:1") as e:
        eval(text, {"n": n})
    assert isinstance(pickle.loads(pickle.dumps(e.value)), TypeError)


def test_a_comparison_that_holds_for_all_sizes_is_answered():
    n, m = rabbet.Graph().input("x", ("n[from 2 to 9]", "m")).shape
    assert (n > 1, n < 2, n <= 9, m >= 0, m + n > m) == (True, False, True, True, True)


def test_a_slice_between_tensors_is_clamped(target):
    def slices(x, k, j):
        return x[k : k + 2], x[k:j:2], x[j:k:-1], x[:j], x[2 * k : 2 * (k + 1), 0]

    compiled, x = rabbet.jit(slices, **target), np.arange(10).reshape(5, 2)
    for k, j in itertools.product(np.int32([-7, -3, -2, -1, 0, 3, 4, 6]), np.int32([-9, -1, 4])):
        for got, wanted in zip(compiled(x, k, j), slices(x, k, j), strict=True):
            assert_array_equal(got, wanted, strict=True)


def test_a_slice_between_tensors_has_its_written_size_where_that_is_needed():
    @rabbet.jit
    def windows(x, count):
        def step(k, total, y):
            return k + 1, total + x[k : k + 2], y.at[k : k + 2].add(total)

        return ops.while_loop(lambda k, *_: k < count, step, (0, ops.zeros(2), x))[1:]

    x = np.float32([1, 2, 4, 8])
    total, y = windows(x, np.int64(3))
    assert (total.tolist(), y.tolist()) == ([7, 14], [1, 3, 9, 14])
    with pytest.raises(rabbet.InputError, match="must lie inside an axis of extent 4"):
        windows(x, np.int64(4))


def test_random_numbers_have_their_distributions(target):
    def draws(scale):
        return (
            ops.random.uniform(-1, 3, 4000),
            ops.random.random(4000, ops.bfloat16),
            ops.random.normal(1, scale),
            ops.random.standard_normal(4000, ops.float64),
            ops.random.integers(-128, 128, 4000, ops.int8),
            ops.random.integers(3, size=4000),
        )

    scale = np.full(4000, 2, np.float32)
    first, again = (rabbet.jit(draws, seed=1, **target) for _ in range(2))
    drawn = [x.astype(float) for x in first(scale)]
    means = [1, 0.5, 1, 0, -0.5, 1]
    deviations = [4 / 12**0.5, 12**-0.5, 2, 1, 256 / 12**0.5, (2 / 3) ** 0.5]
    for x, mean, deviation in zip(drawn, means, deviations, strict=True):
        assert abs(x.mean() - mean) < 0.06 * deviation
        assert abs(x.std() / deviation - 1) < 0.05
    assert (drawn[1].max() < 1, set(drawn[5]), np.ptp(drawn[4])) == (True, {0, 1, 2}, 255)
    assert abs(np.corrcoef(drawn[2], drawn[3])[0, 1]) < 0.06
    assert_array_equal(again(scale)[0], drawn[0])
    assert (first(scale)[0] != drawn[0]).any()


def test_a_free_extent_compares_with_a_tensor_from_either_side():
    @rabbet.jit(dims={"v": ("n",)})
    def marks(v):
        n, head = v.shape[0], v[:2].shape[0]
        return n - 1 == ops.arange(n), n != ops.arange(n) + 1, head == ops.arange(n)

    assert np.array(marks(np.zeros(3))).tolist() == [[0, 0, 1], [1, 1, 0], [0, 0, 1]]


def test_a_branch_on_a_free_extent_is_checked():
    mean = rabbet.jit(lambda v: (kept := v[v > 1], kept.mean() if kept.size else 0)[1])
    assert mean(np.float32([0, 2, 4])) == 3
    with pytest.raises(rabbet.InputError, match="Python took the extent nonzero to be true"):
        mean(np.zeros(3, np.float32))


@pytest.mark.parametrize(
    "test",
    [
        lambda x, y: x.shape[0] == 1,
        lambda x, y: x.shape[0] != 2,
        lambda x, y: x.shape[0],
        lambda x, y: x.shape[0] in (1, 3),
        lambda x, y: x.shape == y.shape,
        lambda x, y: x.shape[0] == 1.0,
        lambda x, y: x[2:].shape[0] == 0,
        lambda x, y: x[:4].shape[0] == 1,
        lambda x, y: x[:4].shape[0] == 4,
        lambda x, y: x[:2].shape == x.shape,
    ],
)
@pytest.mark.filterwarnings("ignore:Rabbet has specialised")
def test_free_dimensions_do_not_change_which_way_python_branches(test):
    def choose(x, y):
        return x.sum() + 1 if test(x, y) else y.sum() * 10

    jitted = rabbet.jit(choose, dims={"x": ("n",), "y": ("m",)})
    for n in range(6):
        x, y = np.ones(n, np.float32), np.ones(3, np.float32)
        assert jitted(x, y) == choose(x, y)


def test_a_module_named_after_rabbet_is_still_the_users():
    choose = eval("lambda x: x * 10 if x.shape[0] == 1 else x", {"__name__": "rabbet_demo"})
    assert rabbet.jit(choose, dims={"x": ("n",)})(np.ones(1)) == 10


def test_a_function_that_asserts_its_sizes_is_traced_at_each():
    @rabbet.jit(dims={"x": ("n", "m")})
    def trace(x):
        assert x.shape[0] == x.shape[1], "not square"
        return ops.trace(x)

    assert [trace(np.ones((n, n), np.float32)) for n in (2, 3, 2)] == [2, 3, 2]
    with pytest.raises(AssertionError, match="not square"):
        trace(np.ones((2, 3), np.float32))


@pytest.mark.parametrize("size", [lambda x: x.shape[0], lambda x: x[:8].shape[0]])
def test_a_set_cannot_look_up_a_free_extent(size):
    with pytest.raises(rabbet.ShapeError, match="a set or a dict cannot look it up"):
        rabbet.jit(lambda x: x * (size(x) in {1, 2}), dims={"x": ("n",)})(np.ones(2))


def test_a_comparison_of_a_size_that_depends_on_data_is_checked():
    mean = rabbet.jit(lambda v: (kept := v[v > 1], 0 if kept.size == 0 else kept.mean())[1])
    assert mean(np.float32([0, 2, 4])) == 3
    with pytest.raises(rabbet.InputError, match=r"(?s)nonzero and 0 to differ.*test_numpy_habits"):
        mean(np.zeros(3, np.float32))


def test_a_guess_that_no_call_checks_draws_a_warning():
    x = rabbet.Graph().input("x", ("n",))
    with pytest.warns(UserWarning, match="took the extent n to be true") as first:
        bool(x.shape[0])
    with pytest.warns(UserWarning, match="Python's False in every call") as second:
        ops.cond(x.shape[0] == 1, ops.negative, ops.abs, x)
    assert first[0].filename == second[0].filename == __file__


def test_a_misused_extent_blames_the_users_line():
    x = rabbet.Graph().input("x", ("n",))
    with pytest.raises(rabbet.ShapeError) as refusal:
        _ = x.shape[0] > 1
    assert refusal.value.origin.frames[0].source == "_ = x.shape[0] > 1"


@pytest.mark.parametrize(("dtype", "most"), [("int8", 127), ("float16", 65504)])
def test_a_free_extent_must_fit_a_narrow_dtype(dtype, most):
    traced = rabbet.jit(lambda v: v < v.shape[0], dims={"v": ("n",)})
    is_less = rabbet.compile(traced.graph(np.ones(1, dtype)))
    assert is_less(np.ones(most, dtype)).all()
    with pytest.raises(rabbet.InputError, match=f"must fit {dtype}"):
        is_less(np.ones(most + 1, dtype))


def test_none_is_a_result_and_a_masked_update_needs_no_count():
    clear = rabbet.vmap(lambda row: row.at[row < 2].set(0))
    x = np.int32([[1, 5], [3, 4]])
    found = rabbet.jit(lambda x: {"a": None, "b": clear(x), "c": x.at[x[0] > 1].set(9)})(x)
    assert found["a"] is None
    assert (found["b"].tolist(), found["c"].tolist()) == ([[0, 5], [3, 4]], [[1, 5], [9, 9]])
