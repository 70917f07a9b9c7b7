"""A random ONNX model under construction. ONNX Runtime runs each node as it is added."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from graph_drafts import MAX_ELEMENTS, SIZES, Choices, random_array
from onnx import helper, numpy_helper
from onnx_helpers import onnx_runtime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

FLOATS = ("float32", "float32", "float32", "float16", "float16", "float64")
INTEGERS = ("int32", "int64", "uint8", "int8")
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, "bool")
OPSETS = (18, 21, 23)

_REFUSALS = (errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented)


class Refused(Exception):
    """ONNX Runtime does not take the node, or its result is too large."""


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    array: np.ndarray

    @property
    def shape(self):
        return self.array.shape

    @property
    def ndim(self):
        return self.array.ndim

    @property
    def dtype(self):
        return self.array.dtype.name


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def run_peer(model, inputs):
    try:
        return onnx_runtime(model, inputs)
    except (*_REFUSALS, errors.RuntimeException) as error:
        raise Refused from error


class OnnxDraft(Choices):
    def __init__(self, seed):
        self.reseed(seed)
        self.opset = self.choice(OPSETS)
        self.free_sizes = {size for size in SIZES if self.chance(2)} if self.chance(2) else set()
        self.values, self.pool, self.nodes = {}, [], []
        self.inputs, self.constants = {}, {}

    def _named(self, array):
        value = Value(f"v{len(self.values)}", np.asarray(array))
        self.values[value.name] = value
        return value

    def constant(self, array, dtype=None):
        value = self._named(np.asarray(array, dtype))
        self.constants[value.name] = value.array
        return value

    def fresh(self, shape, dtype):
        """A new input or constant."""
        if math.prod(shape) > MAX_ELEMENTS:
            raise Refused
        value = self._named(random_array(self.rng, shape, dtype))
        (self.constants if self.chance(3) else self.inputs)[value.name] = value.array
        return value

    def shape(self, rank):
        shape = [self.choice(SIZES) for _ in range(rank)]
        while math.prod(shape) > MAX_ELEMENTS // 4:
            shape[shape.index(max(shape))] = 2
        return shape

    def axis(self, x):
        return self.below(2 * x.ndim) - x.ndim

    def tensor(self, dtypes=ALL, ranks=(2, 1, 3, 0, 4, 2, 5)):
        """A recent tensor of one of `dtypes` and `ranks`."""
        candidates = [x for x in reversed(self.pool) if x.ndim in ranks]
        if not candidates or self.chance(12):
            return self.fresh(self.shape(self.choice(ranks)), self.choice(dtypes))
        x = self.choice(candidates) if self.chance(3) else candidates[0]
        return x if x.dtype in dtypes else self.cast(x, self.choice(dtypes))

    def like(self, shape, dtype):
        same = [x for x in self.pool if (x.shape, x.dtype) == (tuple(shape), dtype)]
        return self.choice(same) if same and self.chance(2) else self.fresh(shape, dtype)

    def broadcastable(self, shape, dtype):
        kept = shape[self.below(len(shape) + 1) :] if self.chance(2) else shape
        return self.like([1 if self.chance(4) else size for size in kept], dtype)

    def cast(self, x, dtype):
        return self.node("Cast", x, to=element_type(dtype))

    def node(self, op_type, *operands, results=1, **attributes):
        """Add a node and return its first result. An operand that is a list becomes a constant."""
        operands = [self.constant(x, "int64") if isinstance(x, list) else x for x in operands]
        names = [f"v{len(self.values) + i}" for i in range(results)]
        node = helper.make_node(
            op_type, [x.name if x else "" for x in operands], names, **attributes
        )
        arrays = run_peer(*self.alone(node, {x.name: x.array for x in operands if x})).values()
        if any(math.prod(max(size, 1) for size in a.shape) > MAX_ELEMENTS for a in arrays):
            raise Refused
        self.nodes.append(node)
        self.pool += map(self._named, arrays)
        return self.pool[-results]

    def alone(self, node, arrays):
        """A model of one node, and its inputs."""
        inputs = {name: arrays[name] for name in node.input if name and name not in self.constants}
        return self._model([node], inputs, node.output, ()), inputs

    def whole(self, outputs, is_static=False):
        return self._model(self.nodes, self.inputs, outputs, () if is_static else self.free_sizes)

    def _model(self, nodes, inputs, outputs, free_sizes):
        def declared(name, array):
            shape = [f"n{size}" if size in free_sizes else size for size in array.shape]
            return helper.make_tensor_value_info(name, element_type(array.dtype), shape)

        used = sorted({name for node in nodes for name in node.input} & self.constants.keys())
        graph = helper.make_graph(
            nodes,
            "random",
            [declared(*item) for item in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(self.constants[name], name) for name in used],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=11, opset_imports=opsets)
