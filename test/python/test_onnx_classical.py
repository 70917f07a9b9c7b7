"""The numeric operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_helpers import Interpreted, assert_same, onnx_runtime

import rabbet

RNG = np.random.default_rng(0)
X = RNG.standard_normal((25, 3), np.float32)
X[0] = 0
WHOLE = RNG.integers(-2, 6, (25, 3))
GAPS = np.where(WHOLE < 0, np.nan, WHOLE).astype(np.float32)


def floats(count):
    return RNG.standard_normal(count).tolist()


def one_node(operator, *inputs, **attributes):
    """A model of one node, whose number of samples is free, and its inputs."""
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    outputs = ["label", "scores"] if operator.endswith("Classifier") else ["y"]
    node = helper.make_node(operator, feeds, outputs, "culprit", domain="ai.onnx.ml", **attributes)
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), ["n" if n == 25 else n for n in x.shape]
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], "g", declared, [onnx.ValueInfoProto(name=n) for n in outputs])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 4)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def classifier(rows, labels, x=X, **attributes):
    weights = {"coefficients": floats(3 * rows), "intercepts": floats(rows)}
    return one_node("LinearClassifier", x, classlabels_ints=labels, **weights | attributes)


def machine(operator, rows=1, pairs=1, **attributes):
    weights = {
        "support_vectors": floats(18),
        "coefficients": floats(6 * rows),
        "rho": floats(pairs),
    }
    return one_node(operator, X, kernel_params=[0.3, 0.5, 3.0], **weights | attributes)


def tensor(values, dtype):
    return numpy_helper.from_array(np.array(values, dtype))


CASES = {
    "scaler": one_node("Scaler", X, offset=floats(3), scale=floats(3)),
    "scaler of integers": one_node("Scaler", WHOLE, offset=[0.5], scale=[2.0]),
    "scaler of doubles": one_node("Scaler", X.astype("f8") + 2**30, offset=[2.0**30], scale=[2.0]),
    **{f"norm {norm}": one_node("Normalizer", X, norm=norm) for norm in ("MAX", "L1", "L2")},
    "norm of a vector": one_node("Normalizer", WHOLE[:, 0], norm="L2"),
    "binarizer": one_node("Binarizer", X, threshold=0.25),
    "imputer": one_node(
        "Imputer", GAPS, imputed_value_floats=floats(3), replaced_value_float=np.nan
    ),
    "imputer of integers": one_node(
        "Imputer", WHOLE, imputed_value_int64s=[9], replaced_value_int64=-1
    ),
    "extractor": one_node("ArrayFeatureExtractor", X, np.array([[2], [0]])),
    "extractor of labels": one_node("ArrayFeatureExtractor", np.arange(8) * 3, WHOLE[:, 0] + 2),
    "vectorizer": one_node("FeatureVectorizer", X, X + 1, X * 2, inputdimensions=[3, 2, 4]),
    "one-hot": one_node("OneHotEncoder", WHOLE, cats_int64s=[4, -1, 2]),
    "one-hot of floats": one_node("OneHotEncoder", X[:, 0] * 2, cats_int64s=[0, 1]),
    "labels": one_node("LabelEncoder", WHOLE, keys_int64s=[3, 1, -2], values_floats=floats(3)),
    "labels of floats": one_node(
        "LabelEncoder", GAPS, keys_floats=[np.nan, 1.0], values_int64s=[7, 8], default_int64=5
    ),
    "labels in tensors": one_node(
        "LabelEncoder",
        WHOLE,
        keys_tensor=tensor([0, 5], "i8"),
        values_tensor=tensor([2, 3], "f8"),
        default_tensor=tensor([4], "f8"),
    ),
    "regressor": one_node(
        "LinearRegressor", X, coefficients=floats(6), intercepts=floats(2), targets=2
    ),
    "regressor of a vector": one_node("LinearRegressor", X[1], coefficients=floats(3)),
    "probit": one_node(
        "LinearRegressor", RNG.random((25, 1), "f4"), coefficients=[1.0], post_transform="PROBIT"
    ),
    **{
        f"classifier {name}": classifier(3, [5, 7, 2], post_transform=name)
        for name in ("NONE", "LOGISTIC", "SOFTMAX")
    },
    "classifier with a zero": classifier(
        3,
        [0, 1, 2],
        X[1:],
        post_transform="SOFTMAX_ZERO",
        intercepts=[0.0, 1, 2],
        coefficients=[0.0] * 3 + floats(6),
    ),
    "classifier of two": classifier(2, [4, 9], WHOLE),
    "classifier of two with one row": classifier(1, [4, 9]),
    **{
        f"svr {kernel}": machine("SVMRegressor", n_supports=6, kernel_type=kernel)
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    },
    "one-class svm": machine("SVMRegressor", n_supports=6, one_class=1),
    "linear svr": one_node(
        "SVMRegressor", X, coefficients=floats(3), rho=[0.5], kernel_params=[0.0] * 3
    ),
    "svc": machine("SVMClassifier", 2, 3, classlabels_ints=[3, 1, 8], vectors_per_class=[1, 3, 2]),
    "svc of two": machine("SVMClassifier", classlabels_ints=[3, 8], vectors_per_class=[4, 2]),
}
COMPILED = ["labels of floats", "svc"]


@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_onnx_runtime(name):
    model, feeds = CASES[name]
    assert_same(Interpreted(model).run(feeds), onnx_runtime(model, feeds), atol=1e-4)


@pytest.mark.parametrize(
    "name", [n if n in COMPILED else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_an_operator_compiles(name, target):
    model, feeds = CASES[name]
    assert_same(rabbet.compile(model, **target).run(feeds), onnx_runtime(model, feeds), atol=1e-4)


def test_one_row_of_coefficients_gives_both_probabilities():
    weights = {"coefficients": [1.0, 0, 0], "intercepts": [0.0], "post_transform": "LOGISTIC"}
    model, feeds = classifier(1, [4, 9], **weights)
    chance = 1 / (1 + np.exp(-X[:, :1]))
    expected = {"label": np.where(X[:, 0] > 0, 9, 4), "scores": np.hstack([1 - chance, chance])}
    assert_same(Interpreted(model).run(feeds), expected)


def test_an_unknown_category_is_an_error_if_the_model_says_so(target):
    model, feeds = one_node("OneHotEncoder", WHOLE, cats_int64s=[4, -1], zeros=0)
    compiled = rabbet.compile(model, **target)
    assert compiled([[-1, 4, 4]]).tolist() == [[[0, 1], [1, 0], [1, 0]]]
    with pytest.raises(rabbet.InputError, match="culprit"):
        compiled.run(feeds)


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        (classifier(2, None, classlabels_strings=["a", "b"]), rabbet.UnsupportedError),
        (
            one_node("LabelEncoder", WHOLE, keys_int64s=[1], values_strings=["a"]),
            rabbet.UnsupportedError,
        ),
        (one_node("LinearRegressor", X, coefficients=floats(7), targets=2), rabbet.ModelError),
        (one_node("LinearRegressor", X, coefficients=floats(4)), rabbet.ShapeError),
        (one_node("Scaler", X, offset=floats(2)), rabbet.ShapeError),
    ],
)
def test_a_refusal_names_the_node(case, kind):
    with pytest.raises(kind, match="node 'culprit'"):
        rabbet.compile(case[0])
