"""How a model takes its inputs: names, shapes and dtypes."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from toy_programs import identity

from rabbet_runtime import DeviceError, InputError, Model, RequirementError, UnsupportedError
from rabbet_runtime.program import ITEM_SIZES
from rabbet_runtime.signature import Signature


@pytest.fixture(scope="module")
def pair():
    return Model(identity([("ids", ["batch", 3], "int64"), ("self", ["batch"], "float32")]))


IDS, MASK = np.arange(6).reshape(2, 3), np.ones(2, np.float32)


def test_inputs_by_position_or_name(pair):
    for ids, mask in (pair(IDS, MASK), pair(IDS, self=MASK), pair(self=MASK, ids=IDS)):
        assert (ids.tolist(), mask.tolist()) == (IDS.tolist(), [1, 1])
    assert list(pair.run({"self": MASK, "ids": IDS})) == ["ids_out", "self_out"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(IDS), r"missing input 'self'\. The model takes ids: int64\[batch, 3\], self"),
        (lambda m: m.run({"id": IDS, "self": MASK}), "missing input 'ids'; unknown input 'id'"),
        (lambda m: m(IDS, MASK, extra=1), "unknown input 'extra'"),
        (lambda m: m(IDS, ids=IDS), "repeated input 'ids'"),
        (lambda m: m(IDS, MASK, MASK), "too many inputs: expected 2, given 3"),
        (lambda m: m.run([IDS, MASK]), "takes a dict"),
        (lambda m: m(IDS[0], MASK), r"'ids': expected shape \(batch, 3\), given \(3,\): the rank"),
        (lambda m: m(IDS[:, :2], MASK), r"given \(2, 2\): axis 1 is 2, but must be 3"),
    ],
)
def test_a_wrong_call_is_explained(pair, call, message):
    with pytest.raises(InputError, match=message) as caught:
        call(pair)
    assert not isinstance(caught.value, RequirementError)


def test_a_clash_over_a_symbol_names_both_inputs(pair):
    with pytest.raises(RequirementError) as caught:
        pair(IDS, MASK[:1])
    assert str(caught.value) == (
        "input 'self': expected shape (batch,), given (1,): axis 0 is 1, but must be 2, "
        "as batch = 2 from axis 0 of input 'ids'"
    )


def signature(*shapes):
    return Signature(identity([(f"x{i}", s, "int8") for i, s in enumerate(shapes)], "cuda").inputs)


@pytest.mark.parametrize(
    ("declared", "given", "values"),
    [
        ([["past + seq"], ["seq"]], [(9,), (2,)], {"past": 7, "seq": 2}),
        ([["past + seq"], ["seq"]], [(2,), (2,)], {"past": 0, "seq": 2}),
        ([["a + b + c", "a + b", "a"]], [(6, 3, 1)], {"a": 1, "b": 2, "c": 3}),
        ([["12 * batch + 3"]], [(27,)], {"batch": 2}),
        ([["batch * n", "batch"]], [(12, 4)], {"batch": 4, "n": 3}),
        ([["batch * n", "batch"]], [(0, 0)], {"batch": 0, "n": 0}),
        ([["n * n"]], [(49,)], {"n": 7}),
        ([["512 - n"]], [(500,)], {"n": 12}),
        ([["(h + 1) floordiv 2", "h"]], [(3, 6)], {"h": 6}),
    ],
)
def test_symbols_are_solved_from_shapes(declared, given, values):
    assert signature(*declared).solve(given) == values


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        ([["past + seq"], ["seq"]], [(1,), (2,)], r"past \+ seq cannot be, as seq = 2 .* 'x1'"),
        ([["2 * n"]], [(7,)], r"axis 0 is 7, which 2 \* n cannot be"),
        ([["n * n"]], [(50,)], "cannot be"),
        ([["batch * n", "batch"]], [(3, 0)], "cannot be"),
    ],
)
def test_shapes_with_no_solution_are_refused(declared, given, message):
    with pytest.raises(RequirementError, match=message):
        signature(*declared).solve(given)


@pytest.mark.parametrize("shape", [["past + seq"], ["h floordiv 2"]])
def test_symbols_that_shapes_cannot_determine_are_refused(shape):
    with pytest.raises(UnsupportedError, match="a name of its own"):
        signature(shape)


def passed_through(value, dtype):
    return Model(identity([("x", list(np.shape(value)), dtype)]))(value)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("dtype", ITEM_SIZES)
def test_any_layout_of_any_dtype(dtype):
    x = (np.arange(12).reshape(3, 4) % 5).astype(bfloat16 if dtype == "bfloat16" else dtype)
    layouts = [x, x.T, x[::-1, ::2], np.broadcast_to(x[0], (2, 4)), unaligned(x), x[1, 2], x[:0]]
    if dtype != "bfloat16":
        layouts.append(x.astype(x.dtype.newbyteorder(">")))
    for value in layouts:
        result = passed_through(value, dtype)
        assert (result.dtype, result.tolist()) == (x.dtype, value.tolist())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.array([-5, 7], np.int32), "int64"),
        (np.array([-128, 127]), "int8"),
        (np.array([2**63 - 1], np.uint64), "int64"),
        (np.array([0, 1]), "bool"),
        (np.array([True, False]), "float32"),
        (np.array([2**24, -3]), "float32"),
        (np.array([256, 3]), "bfloat16"),
        (np.array([0.5, np.inf, np.nan]), "float16"),
        (np.array([1.5], bfloat16), "float32"),
        (np.array([2, 0], np.uint8).view(bool), "bool"),
        ([[1, 2], [3, 4]], "uint8"),
        ([[0.1, 2]], "float32"),
        (0.1, "float16"),
        ([], "int64"),
        (memoryview(b"ab"), "uint8"),
    ],
)
def test_what_converts_without_loss_is_accepted(value, dtype):
    result = passed_through(value, dtype)
    expected = np.asarray(value) != 0 if dtype == "bool" else np.asarray(value).astype(result.dtype)
    assert (result.dtype.name, result.tobytes()) == (dtype, expected.tobytes())


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.array([0.1]), "float32", "given float64, in which 0.1 would become 0.100"),
        ([np.array([0.1])], "float32", "given float64"),
        (np.array([1.0], np.float32), "int64", "expected int64, given float32"),
        ([1.5], "int64", "given float64"),
        (np.array([1, 300]), "uint8", "300 would become 44"),
        (np.array([-1]), "uint64", "-1 would become"),
        (np.array([2**63], np.uint64), "int64", "would become"),
        (np.array([2**24 + 1]), "float32", "would become"),
        (np.array([2**53 + 1]), "float64", "would become"),
        (np.array([257]), "bfloat16", "would become"),
        (np.array([2]), "bool", "2 would become True"),
        (np.array([1e30], bfloat16), "float16", "would become inf"),
        ([1e39], "float32", "would become inf"),
        ([2**70], "int64", "given list"),
        (np.array([1j]), "float32", "given complex128"),
        (["a"], "float32", "given list"),
        (None, "float32", "given NoneType"),
        ([[1], [2, 3]], "int64", "a list that is not one"),
        (np.ma.array([1, 2], mask=[0, 1]), "int64", "masked"),
    ],
)
def test_the_rest_is_refused_by_name(value, dtype, message):
    with pytest.raises(InputError, match=f"input 'x': .*{message}"):
        Model(identity([("x", ["n"], dtype)]))(value)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("cpu", {"threads": 0}),
        ("cpu", {"threads": 1.5}),
        ("cpu", {"device": "sim"}),
        ("cuda", {"device": "gpu"}),
        ("cuda", {"device": -1}),
    ],
)
def test_bad_options_are_refused(target, options):
    with pytest.raises(DeviceError, match=next(iter(options))):
        Model(identity([], target), **options)
