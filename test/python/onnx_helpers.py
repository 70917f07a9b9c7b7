"""What the ONNX tests share: the reference interpreter as a back end, and an oracle."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from rabbet._from_onnx.model import open_model
from rabbet._frontend.specialise import NeedsSpecialising, Variant
from rabbet.onnx._backend import Prepared
from rabbet_runtime.errors import RequirementError
from rabbet_runtime.extent import symbol_name


def parse(graph, opset=18, functions=""):
    """A model from the text of its graph."""
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>\n{graph}\n{functions}'
    )


def op_names(graph):
    """The names of the ops at the top level of a graph, without `rabbet.`."""
    block = graph.module.body.operations[0].regions[0].blocks[0]
    return [op.operation.name.removeprefix("rabbet.") for op in block.operations][:-1]


class Interpreted:
    """A model that is imported for each call, as symbolic as it can be, and then interpreted."""

    def __init__(self, source):
        self.model = open_model(source)

    def run(self, inputs):
        inputs = {name: np.asarray(value) for name, value in inputs.items()}
        sizes = {
            symbol_name(extent): size
            for spec in self.model.inputs
            for extent, size in zip(spec.shape, inputs[spec.name].shape, strict=False)
            if symbol_name(extent)
        }
        optional = {spec.name for spec in self.model.optional_inputs} | self.model.unranked
        overridden = {name: value.shape for name, value in inputs.items() if name in optional}
        shapes, values, variant = {}, {}, Variant()
        while True:
            try:
                graph = self.model.to_graph(shapes, values, overridden, variant.wrong_guesses)
                return graph.evaluate(inputs)
            except RequirementError as refusal:
                if corrected := variant.corrected(refusal):
                    variant = corrected
                elif shapes == sizes:
                    raise
                else:
                    shapes = dict(sizes)
            except NeedsSpecialising as error:
                need = error.obstacle
                assert {*need.symbols} - shapes.keys() or {*need.inputs} - values.keys(), need
                shapes |= {name: sizes[name] for name in need.symbols}
                values |= {name: inputs[name] for name in need.inputs}


class InterpretedBackend(Prepared):
    """`rabbet.onnx.Backend`'s handling of inputs and outputs, with nothing compiled."""

    def __init__(self, model):
        super().__init__(model, {})

    def _compile(self, model):
        return Interpreted(model)


def onnx_runtime(model, inputs):
    """The outputs by name, from ONNX Runtime with its optimiser off."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(inputs)), strict=True))


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Two dicts of arrays agree in names, shapes, dtypes and values."""
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], want, rtol=rtol, atol=atol, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], want, err_msg=name)


def exported(name):
    path = Path(os.environ.get("RABBET_MODELS", "build/models"), f"{name}.onnx")
    if not path.exists():
        pytest.skip(f"{path} is not there: run `make models`, or set RABBET_MODELS")
    return path
