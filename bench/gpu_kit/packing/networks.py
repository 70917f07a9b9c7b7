"""Packs a real ONNX file: its graph as it is, with weights from a seed or with its own.

With seeded weights the references are ONNX Runtime's, in float32 and with no optimisations. With
its own they are those that PyTorch computed when the file was exported.
"""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from weights import Seeded

from packing.programs import compile_program

# Trained biases would drown what random weights pass on, and with it any error.
BIAS_DEVIATION = 0.05
# Keeps the activations of 50 layers, with their ReLUs and shortcuts, of one size.
CONV_GAIN = 1.2


def pack(kits, case, folder):
    model = onnx.load(folder / f"{case.file}.onnx")
    free_the_batch(model.graph)
    if case.shows_features:
        show_features(model.graph)
    uses = enumerate(weights_in_order(model.graph))
    weights = [seed(*use, number, case.weights == "int4") for number, use in uses]
    source = model.SerializeToString()
    kits[0].write_record(case.name, {"weights": weights, "expected": references(source, case)})
    deviations = {weight.deviation for weight in weights if isinstance(weight, Seeded)}
    for kit in kits:
        kit.write_program(case.name, compile_case(source, case, kit.arch), deviations)


def pack_trained(kits, case, folder):
    path = folder / f"{case.file}.onnx"
    graph = onnx.load(path).graph
    inputs, outputs = (np.load(path.with_suffix(f".{x}.npz")) for x in ("inputs", "outputs"))
    record = {
        "weights": [numpy_helper.to_array(tensor) for tensor, _ in weights_in_order(graph)],
        "inputs": [[inputs[value.name] for value in graph.input]],
        "expected": [list(outputs.values())],
    }
    kits[0].write_record(case.name, record)
    for kit in kits:
        kit.write_program(case.name, compile_case(path, case, kit.arch))


def compile_case(source, case, arch):
    options = {"shapes": dict(case.shapes), "state": case.state, "weights": case.weights}
    return compile_program(source, arch, precision=case.precision, **options)


def free_the_batch(graph):
    """Some files are exported for one image, though nothing in their graphs depends on that."""
    for value in (*graph.input, *graph.output):
        first = value.type.tensor_type.shape.dim[0]
        first.dim_param = first.dim_param or "batch"


def show_features(graph):
    (pool,) = (node for node in graph.node if node.op_type == "GlobalAveragePool")
    graph.node.append(
        onnx.helper.make_node("Transpose", pool.input, ["features"], perm=[0, 2, 3, 1])
    )
    graph.output.append(
        onnx.helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, [None] * 4)
    )


def weights_in_order(graph):
    """The float initialisers in the order of their first use, each with that operator's name."""
    unused = {t.name: t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    return [
        (unused.pop(name), node.op_type)
        for node in graph.node
        for name in node.input
        if name in unused
    ]


def seed(tensor, operator, number, is_stepped):
    """Overwrite `tensor`, and return its seed; or its values, if it is a scale or a frequency."""
    shape = tuple(tensor.dims)
    if len(shape) > 1:
        fan_in = shape[0] if operator == "MatMul" else math.prod(shape[1:])
        deviation = (CONV_GAIN if operator == "Conv" else 1) / math.sqrt(fan_in)
    elif shape and operator in ("Add", "Conv", "Gemm"):
        deviation = BIAS_DEVIATION
    else:
        return numpy_helper.to_array(tensor)
    seeded = Seeded(shape, deviation, number, is_stepped and operator == "MatMul")
    tensor.CopyFrom(numpy_helper.from_array(seeded.astype(np.float32), tensor.name))
    return seeded


def references(source, case):
    """The outputs of each checked call, rounded to the case's precision to save room."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(source, options)
    names = [value.name for value in session.get_inputs()]
    calls = (dict(zip(names, case.inputs(sizes), strict=True)) for sizes in case.checked)
    return [[output.astype(case.dtype) for output in session.run(None, call)] for call in calls]
