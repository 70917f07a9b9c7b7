"""The operators that draw random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.node import Node, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import check_shape
from rabbet._graph import randomness
from rabbet._graph.dtypes import DType, is_float
from rabbet._graph.operands import converted, widened
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import DTypeError, ModelError
from rabbet_runtime.extent import Extent


def _stream(node: Node) -> Tensor:
    return node.stream(node.get("seed"))


def _working(dtype: DType) -> str:
    return "float64" if dtype == np.float64 else "float32"


def _dtype(node: Node) -> DType:
    element = node["dtype"] if "dtype" in node.attributes else node.element(0)
    if element in element_types.NARROW:
        raise DTypeError(f"it cannot draw numbers of {element_types.element_name(element)}")
    return element_types.carrier_dtype(element)


def _float_result(node: Node, like: Tensor | None) -> tuple[Sequence[Extent], DType]:
    shape, dtype = node["shape"] if like is None else like.shape, _dtype(node)
    check_shape(shape)
    if not is_float(dtype):
        raise DTypeError(f"it draws floats, not {dtype}; set the attribute 'dtype'")
    return shape, dtype


@converter("RandomNormal", "RandomNormalLike")
def _normal(node: Node, like: Tensor | None = None) -> Tensor:
    shape, dtype = _float_result(node, like)
    standard = randomness.normal(_stream(node), shape, _working(dtype))
    return converted(standard * node["scale"] + node["mean"], dtype)


@converter("RandomUniform", "RandomUniformLike")
def _uniform(node: Node, like: Tensor | None = None) -> Tensor:
    (shape, dtype), low, high = _float_result(node, like), node["low"], node["high"]
    unit = randomness.uniform(_stream(node), shape, _working(dtype))
    # In halves, since the width of the interval may overflow.
    y = converted((unit * (high / 2 - low / 2) + low / 2) * 2, dtype)
    with np.errstate(over="ignore"):
        last = np.nextafter(*np.array([high, low]).astype(dtype))
    return ops.minimum(y, node.table(last, dtype)) if low < high else y


@converter("Bernoulli")
def _bernoulli(node: Node, chance: Tensor) -> Tensor:
    unit = randomness.uniform(_stream(node), chance.shape, _working(chance.dtype))
    return converted(unit < widened(chance), _dtype(node))


@converter("Multinomial")
def _multinomial(node: Node, logits: Tensor) -> Tensor:
    """A sample is the number of classes whose cumulative weight a uniform number has passed."""
    check_rank(logits, "the input", 2)
    dtype = node.choice("dtype", {TensorProto.INT32: "int32", TensorProto.INT64: "int64"})
    shape = [logits.shape[0], node.positive("sample_size"), 1]
    node.sizes.require(1, "<=", logits.shape[1], "there is a class to draw")
    wide = ops.expand_dims(widened(logits), 1)
    top = ops.max(wide, axis=2, keepdims=True)
    node.check(ops.all(top > -np.inf), "each row needs a logit above -inf, and no NaN")
    # Classes at +inf share all the weight.
    weights = converted(ops.exp(ops.where(wide == top, 0, wide - top)), "float64")
    cumulative = ops.cumulative_sum(weights, axis=2)
    total = ops.max(cumulative, axis=2, keepdims=True)
    passed = cumulative <= randomness.uniform(_stream(node), shape, "float64") * total
    return converted(ops.count_nonzero(passed, axis=2), dtype)


@converter("Dropout")
def _dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> list[Tensor]:
    ratio = node.table(0.5, "float32") if ratio is None else scalar(ratio)
    known = node.peek(ratio)
    if training is None or node.peek(scalar(training)) == 0 or known == 0:
        return [x, ops.ones(x.shape, dtype="bool" if node.version >= 10 else x.dtype)]
    if known is not None and not 0 <= known < 1:
        raise ModelError(f"the ratio is {known}, but must be at least 0, and less than 1")
    if node.element(0) in element_types.NARROW:
        raise DTypeError("in training mode, the data must have 16 bits or more")
    working = _working(x.dtype)
    ratio = ops.where(scalar(training), converted(ratio, working), 0)
    kept = randomness.uniform(_stream(node), x.shape, working) >= ratio
    return [converted(widened(x) * ops.where(kept, 1 / (1 - ratio), 0), x.dtype), kept]
