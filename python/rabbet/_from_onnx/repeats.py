"""Tells which nodes must give the same outputs, so that only the first is converted.

A third or more of a traced model's nodes repeat an earlier one. MLIR would merge most of their ops,
but not two sizes that come from the same data: each would be a symbol, with kernels of its own.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from onnx import AttributeProto

from rabbet._from_onnx.structure import Attribute, Operation
from rabbet._from_onnx.values import Value
from rabbet._graph.tensor import Tensor

_MOST_COMPARED = 64  # elements of a tensor. A larger one is taken to equal only itself.


def key_of(
    operation: Operation, version: int, inputs: Sequence[Value], attributes: Mapping[str, Attribute]
) -> Hashable:
    """Equal for nodes that repeat each other, while their inputs live. None for control flow."""
    if any(a.proto.type == AttributeProto.GRAPH for a in attributes.values()):
        return None
    is_shape = operation.full_operator == "Shape"
    operands = tuple(x.shape if is_shape and isinstance(x, Tensor) else id(x) for x in inputs)
    options = tuple((name, _contents(attribute)) for name, attribute in attributes.items())
    return operation.full_operator, version, operands, options, tuple(map(bool, operation.outputs))


def _contents(attribute: Attribute) -> Hashable:
    match attribute.proto.type, attribute.value:
        case AttributeProto.TENSOR, data if data.array.size <= _MOST_COMPARED:
            return data.element, data.array.shape, data.array.tobytes()
        case AttributeProto.TENSOR | AttributeProto.TENSORS | AttributeProto.SPARSE_TENSOR, data:
            return (data,)
    return bytes(attribute.proto.SerializeToString())  # As numbers, -0.0 would equal 0.0.
