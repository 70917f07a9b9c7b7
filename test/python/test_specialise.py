"""Models that no single program can serve are compiled on first use, behind the same interface."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import rabbet
from rabbet._frontend import specialise

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)

SUM_OVER_GIVEN_AXES = """(float[n, 3, 4] x, int64[1] axes) => (float[a, b] y) {
    y = ReduceSum <keepdims = 0> (x, axes)
}"""
# The importer assumes that `n` is at least 2, so that the slice is not clamped.
SECOND = """(float[n] x, float[m] z) => (float[] y, float[m] w)
    <int64[1] start = {1}, int64[1] end = {2}> { y = Slice(x, start, end) w = Neg(z) }"""
SQUEEZE_ALL = "(float[n, 3] x) => (float[] y) { y = Squeeze(x) }"
# How many axes are indexed, and so the rank of the result, is the size of `depth`.
LOOK_UP = "(float[2, 3, 4] x, int64[n, depth] at) => (float[] y) { y = GatherND(x, at) }"
ADD_TWO_LENGTHS = "(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"
WITH_DEFAULT = "(float[3] x, float[3] w) => (float[3] y) <float[3] w = {1, 2, 3}> { y = Mul(x, w) }"


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> model {text}')


def compile_text(text, **options):
    return rabbet.compile(parse(text), **{"target": "cpu", "cache": False, **options})


def floats(*values):
    return np.array(values, np.float32)


def test_a_variant_fixes_only_what_it_must(target, builds):
    model = compile_text(SUM_OVER_GIVEN_AXES, **target)
    assert [str(spec) for spec in model.inputs] == ["x: float32[n, 3, 4]", "axes: int64[1]"]
    assert [spec.name for spec in model.outputs] == ["y"]
    axes = np.zeros(1, np.int64)
    for axis, x in [(1, X), (2, X), (1, X[:1]), (2, X[:1])]:
        axes[0] = axis
        assert np.array_equal(model(x, axes), x.sum(axis))
        assert np.array_equal(model.run({"axes": [axis], "x": x})["y"], x.sum(axis))
    assert len(builds) == 2


def test_a_size_that_decides_a_rank(builds):
    model = compile_text(LOOK_UP)
    assert np.array_equal(model(X, [[1]]), X[[1]])
    assert np.array_equal(model(X, [[1, 2]]), X[[1], [2]])
    assert np.array_equal(model(X, [[1, 2], [0, 1]]), X[[1, 0], [2, 1]])
    assert len(builds) == 2


def test_a_broken_assumption_fixes_only_its_own_dimensions(builds):
    model = compile_text(SECOND)
    assert model(floats(5), floats(1))[0].tolist() == []
    assert model(floats(5, 6, 7), floats(1))[0].tolist() == [6]
    assert model(floats(5), floats(1, 2))[1].tolist() == [-1, -2]
    assert len(builds) == 2


def test_a_squeeze_of_whatever_is_1_has_no_single_program(tmp_path):
    model = compile_text(SQUEEZE_ALL)
    assert [model(X[0, :n, :3]).shape for n in (1, 2)] == [(3,), (2, 3)]
    with pytest.raises(rabbet.Error, match=r"Squeeze.*shapes=\{'n': N\}"):
        model.save(tmp_path / "m.rabbet")


def test_saving_says_which_shapes_to_give(tmp_path):
    with pytest.raises(rabbet.Error, match=r"GatherND.*shapes=\{'depth': N\}"):
        compile_text(LOOK_UP).save(tmp_path / "m.rabbet")
    with pytest.raises(rabbet.Error, match="values of the input 'axes'"):
        rabbet.lower(parse(SUM_OVER_GIVEN_AXES), to="linalg")
    compile_text(LOOK_UP, shapes={"depth": 2}).save(tmp_path / "m.rabbet")
    assert np.array_equal(rabbet.load(tmp_path / "m.rabbet")(X, [[1, 2]]), X[[1], [2]])


def test_a_broken_assumption_is_not_the_callers_fault(target):
    model = compile_text(ADD_TWO_LENGTHS, **target)
    assert model(floats(1, 2), floats(10, 20)).tolist() == [11, 22]
    assert model(floats(1, 2), floats(10)).tolist() == [11, 12]
    assert model(floats(1), floats(10, 20, 30)).tolist() == [11, 21, 31]
    with pytest.raises(rabbet.InputError, match=r"'a'.*'b'|'b'.*'a'"):
        model(floats(1, 2), floats(10, 20, 30))
    assert model(floats(1), floats(2)).tolist() == [3]


def test_invalid_inputs_are_input_errors():
    model = compile_text(SUM_OVER_GIVEN_AXES)
    with pytest.raises(rabbet.InputError, match="missing input 'axes'"):
        model(X)
    with pytest.raises(rabbet.InputError, match="'x': expected shape"):
        model(X[0], [0])
    with pytest.raises(rabbet.InputError, match="'axes'"):
        model(X, [7])
    assert np.array_equal(model(X, [0]), X.sum(0))


def test_an_initializer_that_is_an_input_can_be_overridden(builds):
    model = compile_text(WITH_DEFAULT)
    assert [spec.name for spec in model.inputs] == ["x"]
    assert model(floats(1, 1, 2), w=floats(5, 6, 7)).tolist() == [5, 6, 14]
    assert model.run({"x": floats(1, 1, 2), "w": floats(8, 8, 8)})["y"].tolist() == [8, 8, 16]
    assert model(floats(1, 1, 2)).tolist() == [1, 2, 6]
    assert len(builds) == 2
    with pytest.raises(rabbet.InputError, match="'w'"):
        model(floats(1, 1, 2), w=floats(1, 2))


def test_an_input_of_unknown_rank():
    model = compile_text("(float[] x) => (float[] y) { y = Neg(x) }")
    for x in (X, X[0], X[0, 0, 1]):
        assert np.array_equal(model(x), -x)


def test_variants_are_bounded_and_the_disk_cache_backs_them(builds, monkeypatch, tmp_path):
    monkeypatch.setattr(specialise, "MAX_VARIANTS", 2)
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    for cache, compiles in [(False, 4), (True, 3)]:
        builds.clear()
        model = compile_text(SUM_OVER_GIVEN_AXES, cache=cache)
        for axis in (0, 1, 0, 2, 0, 1):
            assert np.array_equal(model(X, [axis]), X.sum(axis))
        assert len(builds) == compiles


def test_it_pickles_and_serves_many_threads():
    model = pickle.loads(pickle.dumps(compile_text(SUM_OVER_GIVEN_AXES)))
    axes = [0, 1, 2] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda axis: model(X, [axis]), axes))
    assert all(np.array_equal(y, X.sum(axis)) for y, axis in zip(results, axes, strict=True))


def test_one_name_on_axes_that_differ(target, builds):
    model = compile_text(
        """(float[b, length, 4] q, float[b, length, 4] k) => (float[b, length, length] y) {
            t = Transpose <perm = [0, 2, 1]> (k)
            y = MatMul(q, t) }""",
        **target,
    )
    for queries, keys in [(3, 3), (1, 3), (3, 2), (2, 0), (2, 2)]:
        q, k = X[:, :queries], X[:, :keys]
        np.testing.assert_array_equal(model(q, k), q @ k.transpose(0, 2, 1), strict=True)
    assert len(builds) == 2


def test_one_name_twice_in_an_input_that_a_variant_reads(tmp_path, monkeypatch, builds):
    monkeypatch.setenv("RABBET_CACHE_DIR", str(tmp_path))
    text = "(float[n, n, x_dim0] x, int64[n] axes) => (float[] y) { y = ReduceSum(x, axes) }"
    for _ in ("miss", "hit"):
        model = compile_text(text, cache=True)
        for x in (X, X[:1]):
            assert np.array_equal(model(x, [0, 2]), x.sum((0, 2), keepdims=True))
    assert len(builds) == 1


def test_one_name_on_axes_that_broadcast_or_must_agree():
    model = compile_text("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    assert model(floats(1, 2), floats(10)).tolist() == [11, 12]
    with pytest.raises(rabbet.InputError, match=r"'b'.*axis 0 is 3, but must be 2"):
        model(floats(1, 2), floats(10, 20, 30))


def jitted(function):
    return rabbet.jit(function, target="cpu")


@pytest.mark.parametrize(
    ("make", "arguments", "cause"),
    [
        (
            lambda: compile_text(SUM_OVER_GIVEN_AXES),
            lambda i: (X, [i - 3]),
            "ReduceSum .* needs the values of the input 'axes'",
        ),
        (
            lambda: compile_text("(float[] x) => (float[] y) { y = Neg(x) }"),
            lambda i: (X.ravel()[:i],),
            r"the shape \(4,\) of 'x'",
        ),
        (
            lambda: jitted(lambda x, y: x.T),
            lambda i: (X[0], X.ravel()[:i]),
            r"signature; argument 1 is float32\[4\], and was float32\[3\]$",
        ),
        (lambda: jitted(lambda x, k: x * k), lambda i: (X, i), "argument 1 is 4, and was 3"),
    ],
    ids=["values", "shape", "jit shape", "jit value"],
)
def test_specialising_often_warns_once_with_the_cause(make, arguments, cause):
    model = make()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for i in [*range(specialise.QUIET_VARIANTS)] * 2:
            model(*arguments(i))
    with pytest.warns(UserWarning, match=cause) as caught:
        model(*arguments(4))
        model(*arguments(5))
    assert [warning.filename for warning in caught] == [__file__]
