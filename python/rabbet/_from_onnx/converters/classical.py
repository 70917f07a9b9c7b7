"""The numeric operators of `ai.onnx.ml`: feature transforms, linear models and SVMs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx.converters.shapes import joined
from rabbet._from_onnx.node import Node, check_length, check_min_rank, check_rank
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import Data
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import converted, gathered, reshaped, sliced
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ModelError, UnsupportedError
from rabbet_runtime.extent import product
from rabbet_runtime.memory import Array

_NO_STRINGS = "tensors of string are not supported"


def _wide(x: Tensor) -> Tensor:
    """Doubles keep their digits until the result, which is float32."""
    return x if x.dtype == np.float64 else converted(x, "float32")


def _samples(x: Tensor) -> Tensor:
    """`x` as [samples, features]. A vector is one sample."""
    check_min_rank(x, "the input", 1)
    return reshaped(x, [1, x.size] if x.ndim == 1 else [x.shape[0], product(x.shape[1:])])


def _listed(node: Node, attribute: str, dtype: Any, count: int | None = None) -> Array:
    """An attribute's numbers, in `count` rows if that is given."""
    values = np.array(node.get(attribute, ()), dtype)
    if not values.size:
        raise ModelError(f"the attribute {attribute!r} is missing")
    if count is not None and (count < 1 or values.size % count):
        raise ModelError(f"the {values.size} entries of {attribute!r} do not make {count} rows")
    return values if count is None else values.reshape(count, -1)


def _per_feature(node: Node, attribute: str, x: Tensor) -> Tensor:
    values = _listed(node, attribute, x.dtype)
    table = node.table(values if values.size > 1 else values[0], x.dtype)
    return node.sizes.stretch(table, x.shape)


@converter("ai.onnx.ml.Scaler")
def _scaler(node: Node, x: Tensor) -> Tensor:
    y = _wide(x)
    y = y - _per_feature(node, "offset", y) if node.get("offset") else y
    return converted(y * _per_feature(node, "scale", y) if node.get("scale") else y, "float32")


@converter("ai.onnx.ml.Normalizer")
def _normalizer(node: Node, x: Tensor) -> Tensor:
    check_rank(x, "the input", 1, 2)
    norms: dict[str, Callable[[Tensor], Tensor]] = {
        "MAX": lambda x: ops.max(x, axis=-1, keepdims=True),
        "L1": lambda x: ops.sum(abs(x), axis=-1, keepdims=True),
        "L2": lambda x: ops.sqrt(ops.sum(x * x, axis=-1, keepdims=True)),
    }
    norm = node.choice("norm", norms)(_wide(x))
    return converted(_wide(x) / ops.where(norm == 0, 1, norm), "float32")


@converter("ai.onnx.ml.Binarizer")
def _binarizer(node: Node, x: Tensor) -> Tensor:
    exact = x if is_float(x.dtype) else converted(x, "float64")
    return converted(exact > node["threshold"], x.dtype)


@converter("ai.onnx.ml.Imputer")
def _imputer(node: Node, x: Tensor) -> Tensor:
    kind, wide = ("float", x) if is_float(x.dtype) else ("int64", converted(x, "int64"))
    missing = node[f"replaced_value_{kind}"]
    is_missing = ops.isnan(wide) if math.isnan(missing) else wide == missing
    imputed = converted(_per_feature(node, f"imputed_value_{kind}s", wide), x.dtype)
    return ops.where(is_missing, imputed, x)


@converter("ai.onnx.ml.ArrayFeatureExtractor")
def _feature_extractor(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    check_min_rank(x, "the input", 1)
    return gathered(x if x.ndim > 1 else _samples(x), reshaped(indices, [indices.size]), -1)


@converter("ai.onnx.ml.FeatureVectorizer")
def _feature_vectorizer(node: Node, *inputs: Tensor) -> Tensor:
    """Each input is cut, or filled with zeros, to its stated width."""
    widths = check_length(node.get("inputdimensions", ()), "inputdimensions", len(inputs))
    parts = [
        sliced(ops.pad(converted(_samples(x), "float32"), [(0, 0), (0, width)]), 1, 0, width)
        for x, width in zip(inputs, widths, strict=True)
    ]
    return joined(node, parts, 1)


def _looked_up(node: Node, x: Tensor, keys: Array, values: Array, default: Array) -> Tensor:
    """For each element, the value of the last key that equals it. NaN equals NaN."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    table = node.table(distinct, x.dtype)
    place = ops.minimum(ops.searchsorted(table, x), distinct.size - 1)
    key = prim.gather(table, [place])
    value = prim.gather(node.table(values[::-1][from_end], values.dtype), [place])
    is_found = (key == x) | (ops.isnan(key) & ops.isnan(x)) if is_float(x.dtype) else key == x
    return ops.where(is_found, value, node.table(default, values.dtype))


@converter("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(node: Node, x: Tensor) -> Tensor:
    if node.get("cats_strings"):
        raise UnsupportedError(_NO_STRINGS)
    categories = _listed(node, "cats_int64s", "int64")
    numbers, count = np.arange(categories.size), categories.size
    index = _looked_up(node, converted(x, "int64"), categories, numbers, np.array(count))
    if not node["zeros"]:  # The look-up reports an unknown category, as an index out of range.
        index = prim.gather(node.table(numbers), [index])
    return converted(ops.expand_dims(index, -1) == node.table(numbers), "float32")


@converter("ai.onnx.ml.LabelEncoder", since=2)
def _label_encoder(node: Node, x: Tensor) -> Tensor:
    def column(role: str) -> Array:
        data: Data | None = node.get(f"{role}_tensor")
        if node.get(f"{role}_strings") or (data and data.element == TensorProto.STRING):
            raise UnsupportedError(_NO_STRINGS)
        if data is not None:
            return data.array.reshape(-1)
        if node.get(f"{role}_floats"):
            return _listed(node, f"{role}_floats", "float32")
        return _listed(node, f"{role}_int64s", "int64")

    keys, values = column("keys"), column("values")
    if keys.size != values.size or not keys.size:
        raise ModelError(f"it has {keys.size} keys and {values.size} values")
    if keys.dtype != x.dtype:
        raise DTypeError(f"the keys are of {keys.dtype}, but the input is of {x.dtype}")
    if "default_tensor" in node.attributes:
        (default,) = check_length(node["default_tensor"].array.ravel(), "default_tensor", 1)
    else:
        default = node["default_float" if is_float(values.dtype) else "default_int64"]
    return _looked_up(node, x, keys, values, default)


def _softmax_of_nonzero(x: Tensor) -> Tensor:
    is_zero = abs(x) <= 1e-7
    return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero, -math.inf, x)))


def _probit(x: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse of erf, as every other implementation has it."""
    centred, a = 2 * x - 1, 0.147
    log = ops.log1p(-centred * centred)
    middle = 2 / (math.pi * a) + log / 2
    # The root of a quadratic, in the form that does not cancel near the median.
    root = ops.sqrt(middle * middle - log / a)
    square = ops.where(middle > 0, -log / a / (root + middle), root - middle)
    return ops.sign(centred) * ops.sqrt(2 * square)


_TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": ops.positive,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX": ops.softmax,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def _transformed(node: Node, scores: Tensor) -> Tensor:
    return converted(node.choice("post_transform", _TRANSFORMS)(scores), "float32")


def _fitted(node: Node, x: Tensor, rows: Array) -> Tensor:
    """The samples, each with as many features as one of `rows`."""
    check_rank(x, "the input", 1, 2)
    x = _samples(_wide(x))
    return node.sizes.conform(x, [x.shape[0], rows.shape[1]], "it has the model's features")


def _affine(node: Node, x: Tensor, rows: Array, offsets: str) -> Tensor:
    x = _fitted(node, x, rows)
    y = prim.matmul(x, node.table(rows.T, x.dtype))
    return y + _per_feature(node, offsets, y) if node.get(offsets) else y


def _labels(node: Node, index: Tensor) -> Tensor:
    return prim.gather(node.table(node["classlabels_ints"]), [converted(index, "int64")])


def _count_classes(node: Node) -> int:
    if node.get("classlabels_strings"):
        raise UnsupportedError(f"{_NO_STRINGS}: number the classes")
    return _listed(node, "classlabels_ints", "int64").size


@converter("ai.onnx.ml.LinearRegressor")
def _linear_regressor(node: Node, x: Tensor) -> Tensor:
    rows = _listed(node, "coefficients", "float32", node["targets"])
    return _transformed(node, _affine(node, x, rows, "intercepts"))


@converter("ai.onnx.ml.LinearClassifier")
def _linear_classifier(node: Node, x: Tensor) -> list[Tensor]:
    """Two classes may share one row of coefficients, which scores the second."""
    classes = _count_classes(node)
    is_shared = classes == 2 and (
        len(node.get("intercepts", ())) == 1 or x.shape[-1:] == (len(node["coefficients"]),)
    )
    rows = _listed(node, "coefficients", "float32", 1 if is_shared else classes)
    scores = _affine(node, x, rows, "intercepts")
    if not is_shared:
        return [_labels(node, ops.argmax(scores, axis=1)), _transformed(node, scores)]
    first = 1 - scores if node["post_transform"] in ("NONE", "PROBIT") else -scores
    return [
        _labels(node, scores[:, 0] > 0),
        _transformed(node, ops.concat([first, scores], axis=1)),
    ]


def _similarities(node: Node, x: Tensor, count: int) -> Tensor:
    """The kernel function of each sample and each of `count` support vectors."""
    rows = _listed(node, "support_vectors", "float32", count)
    gamma, offset, degree = check_length(node.get("kernel_params") or [0] * 3, "kernel_params", 3)
    x = _fitted(node, x, rows)
    vectors = node.table(rows, x.dtype)
    if node["kernel_type"] == "RBF":  # Expanding the square would cancel.
        return ops.exp(-gamma * ops.sum(ops.square(ops.expand_dims(x, 1) - vectors), axis=2))
    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "LINEAR": ops.positive,
        "POLY": lambda dot: (gamma * dot + offset) ** degree,
        "SIGMOID": lambda dot: ops.tanh(gamma * dot + offset),
    }
    return node.choice("kernel_type", kernels)(prim.matmul(x, vectors.mT))


@converter("ai.onnx.ml.SVMRegressor")
def _svm_regressor(node: Node, x: Tensor) -> Tensor:
    features = _similarities(node, x, node["n_supports"]) if node["n_supports"] else x
    y = _affine(node, features, _listed(node, "coefficients", "float32", 1), "rho")
    return _transformed(node, 2 * converted(y > 0, y.dtype) - 1 if node["one_class"] else y)


@converter("ai.onnx.ml.SVMClassifier", limit="needs support vectors; no prob_a and prob_b")
def _svm_classifier(node: Node, x: Tensor) -> list[Tensor]:
    """Each pair of classes has a score, which is a vote for the first if it is positive."""
    classes, counts = _count_classes(node), node.get("vectors_per_class", ())
    if node.get("prob_a") or node.get("prob_b") or not any(counts) or classes < 2:
        raise UnsupportedError("it needs support vectors and classes, and no prob_a or prob_b")
    similarities = _similarities(node, x, sum(counts))
    owner = np.repeat(
        range(classes), np.maximum(check_length(counts, "vectors_per_class", classes), 0)
    )
    duals = _listed(node, "coefficients", "float32", classes - 1)
    check_length(duals[0], "each row of coefficients", owner.size)
    first, second = np.array(list(itertools.combinations(range(classes), 2))).T
    rows = np.where(
        owner == first[:, None], duals[second - 1], duals[first] * (owner == second[:, None])
    )
    scores = _affine(node, similarities, rows, "rho")
    winners = ops.where(scores > 0, node.table(first), node.table(second))
    votes = ops.count_nonzero(ops.expand_dims(winners, 2) == node.table(range(classes)), axis=1)
    scores = ops.concat([-scores, scores], axis=1) if classes == 2 else scores
    return [_labels(node, ops.argmax(votes, axis=1)), _transformed(node, scores)]
