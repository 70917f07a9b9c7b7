"""Constants, ranges and other tensors made from sizes."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from rabbet import ops
from rabbet._from_onnx import element_types
from rabbet._from_onnx.node import Node, check_length, check_min_rank, check_rank, scalar
from rabbet._from_onnx.table import converter
from rabbet._from_onnx.tensors import Data, check_shape
from rabbet._from_onnx.values import Value, tensors_of, typed
from rabbet._graph import primitives as prim
from rabbet._graph.dtypes import is_integer
from rabbet._graph.operands import converted, positions, reshaped, stretched, widened
from rabbet._graph.shapes import as_axis
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import ModelError, UnsupportedError
from rabbet_runtime.extent import Extent, ceildiv

_ZERO = Data(np.zeros((), np.float32), TensorProto.FLOAT)


@converter("Constant", limit="no strings")
def _constant(node: Node) -> Value:
    name, *others = node.attributes or [""]
    if others or not name.startswith(("value", "sparse_value")):
        raise ModelError("a Constant has exactly one attribute")
    if name.startswith("value_string"):
        raise UnsupportedError("tensors of string are not supported")
    if isinstance(node[name], Data):
        return node.constant(node[name])
    return node.table(node[name], "float32" if name.startswith("value_float") else "int64")


@converter("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Tensor) -> Value:
    data: Data = node.get("value", _ZERO)
    (value,) = tensors_of(node.constant(data))
    extents = node.extents(shape)
    check_shape(extents)
    return typed(stretched(scalar(value), extents), data.element)


@converter("Range")
def _range(node: Node, *operands: Tensor) -> Tensor:
    start, limit, delta = (widened(scalar(operand)) for operand in operands)
    count = _range_length(node, start, limit, delta)
    check_shape([count])
    values = prim.iota(count, start.dtype)
    if not _is_constant(node, delta, 1):
        values *= delta
    if not _is_constant(node, start, 0):
        values += start
    return converted(values, operands[0].dtype)


def _is_constant(node: Node, tensor: Tensor, value: int) -> bool:
    known = node.peek(tensor)
    return known is not None and known.item() == value


def _range_length(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Extent:
    node.check(delta != 0, "a range cannot have a step of 0")
    if not is_integer(start.dtype):
        first, last, step = (converted(x, "float64") for x in (start, limit, delta))
        steps = ops.ceil((last - first) / step)
        (count,) = node.entries(steps)
        if isinstance(count, Tensor) or node.peek(steps) is not None:
            node.check(steps < math.inf, "the length of a range cannot be NaN or infinite")
    else:
        first, last, step = (converted(x, "int64") for x in (start, limit, delta))
        (span,), stride = node.entries(last - first), node.peek(step)
        if isinstance(span, Tensor) or stride is None:
            (count,) = node.entries(-((first - last) // step))
        else:
            count = ceildiv(span * int(np.sign(stride)), abs(int(stride)))
    if isinstance(count, Tensor):
        return node.evaluator.bind(ops.maximum(count, 0), "length")
    return node.sizes.at_least_zero(count, "a range is taken not to run backwards")


@converter("EyeLike")
def _eye_like(node: Node, x: Tensor) -> Tensor:
    check_rank(x, "the input", 2)
    dtype = element_types.carrier_dtype(node.get("dtype", node.element(0)))
    return ops.eye(*x.shape, k=node["k"], dtype=dtype)


@converter("Trilu")
def _trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    check_min_rank(x, "the input", 2)
    rows, columns = x.shape[-2:]
    diagonal = prim.iota(columns, "int64") - reshaped(prim.iota(rows, "int64"), [rows, 1])
    edge = 0 if k is None else scalar(k)
    return ops.where(diagonal >= edge if node["upper"] else diagonal <= edge, x, False)


@converter("OneHot")
def _one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    axis, count = as_axis(node["axis"], indices.ndim + 1), node.extent(depth)
    check_length(values.shape, "the shape of values", 1)
    off, on = ops.unstack(node.sizes.conform(values, [2], "values is [off, on]"))
    indices = ops.expand_dims(converted(indices, "int64"), axis)
    if node.version >= 11:
        indices = ops.where(indices < 0, indices + count, indices)
    return ops.where(indices == positions(count, axis, indices.ndim), on, off)
