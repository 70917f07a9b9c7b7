"""Mutated models either import, or are refused with a `rabbet.Error` that is no `CompilerError`."""

import copy
import functools
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from test_onnx_suite import arrays, node_cases

import rabbet
from rabbet._from_onnx.model import open_model
from rabbet._from_onnx.table import CONVERTERS

INTEGERS = [-(2**63), -(2**31), -9, -2, -1, 0, 0, 1, 2, 3, 5, 33, 2**31, 2**62, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]


def resize_input(model, rng):
    dimensions = rng.choice(model.graph.input).type.tensor_type.shape.dim
    match rng.randrange(4):
        case 0:
            dimensions.add(dim_value=rng.randrange(3))
        case 1:
            dimensions.pop(rng.randrange(len(dimensions)))
        case 2:
            rng.choice(dimensions).dim_value = rng.choice(INTEGERS)
        case 3:
            rng.choice(dimensions).dim_param = rng.choice(["n", "m", "n + 1", '"'])


def retype_input(model, rng):
    rng.choice(model.graph.input).type.tensor_type.elem_type = rng.randrange(31)


def change_initializer(model, rng):
    tensor = rng.choice(model.graph.initializer)
    values = numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.4:
        values = np.resize(values, rng.choice([(), (0,), (1,), (values.size + 1,), (2, 2)]))
    else:
        pool = np.array(INTEGERS if values.dtype.kind in "iu" else FLOATS)
        with np.errstate(all="ignore"):
            values.flat[rng.randrange(values.size)] = rng.choice(pool.astype(values.dtype))
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def change_attribute(model, rng):
    node = rng.choice(model.graph.node)
    formals = onnx.defs.get_schema(node.op_type, node.domain).attributes
    formal = formals[rng.choice(sorted(formals))]
    values = {
        "INT": rng.choice(INTEGERS),
        "INTS": [rng.choice(INTEGERS) for _ in range(rng.randrange(1, 5))],
        "FLOAT": rng.choice(FLOATS),
        "STRING": rng.choice(["", "SAME_LOWER", "linear", "ij,j", b"\xff"]),
    }
    kept = [attribute for attribute in node.attribute if attribute.name != formal.name]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(formal.name, values[formal.type.name])])


def drop_attribute(model, rng):
    attributes = rng.choice(model.graph.node).attribute
    attributes.pop(rng.randrange(len(attributes)))


def resize_every_input(model, rng):
    """Inputs that still fit each other get past the checks of their shapes."""
    dimensions = [d for value in model.graph.input for d in value.type.tensor_type.shape.dim]
    old, new = rng.choice(dimensions).dim_value, rng.choice([0, 0, 1, "n"])
    for dimension in (d for d in dimensions if d.dim_value == old):
        setattr(dimension, "dim_param" if new == "n" else "dim_value", new)


def rewire(model, rng):
    node = rng.choice(model.graph.node)
    names = ["", *(name for n in model.graph.node for name in (*n.input, *n.output))]
    ends = rng.choice([node.input, node.input, node.output])
    match rng.randrange(3):
        case 0:
            ends[rng.randrange(len(ends))] = rng.choice(names)
        case 1:
            ends.append(rng.choice(names))
        case 2:
            ends.pop()


def change_operator(model, rng):
    node = rng.choice(model.graph.node)
    node.op_type = rng.choice(sorted(CONVERTERS))
    del node.attribute[:]


def change_opset(model, rng):
    model.opset_import[0].version = rng.randrange(31)


def change_subgraph(model, rng):
    holder = rng.choice([a for node in model.graph.node for a in node.attribute if a.g.node])
    inner = helper.make_model(holder.g)
    rng.choice([rewire, change_operator, change_attribute])(inner, rng)
    holder.g.CopyFrom(inner.graph)


MUTATIONS = [resize_input, change_initializer, change_attribute] * 2
MUTATIONS += [retype_input, rewire, change_operator, change_opset, change_subgraph]
MUTATIONS += [drop_attribute, resize_every_input]


def with_constant_parameters(case):
    """Small inputs after the first become initializers, so that the import gets past them."""
    model = copy.deepcopy(case.model)
    values = arrays(case.data_sets[0][0])
    for declared, value in list(zip(model.graph.input, values, strict=False))[1:]:
        if isinstance(value, np.ndarray | np.generic) and value.ndim < 2:
            model.graph.initializer.append(numpy_helper.from_array(np.array(value), declared.name))
    return model


@functools.cache
def cases_by_operator():
    groups = {}
    for case in node_cases():
        groups.setdefault(case.model.graph.node[-1].op_type, []).append(case)
    return list(groups.values())


def mutant(seed):
    rng = random.Random(seed)
    case = rng.choice(rng.choice(cases_by_operator()))
    model, left = with_constant_parameters(case), rng.choice([1, 1, 2, 3])
    while left:
        try:
            rng.choice(MUTATIONS)(model, rng)
            left -= 1
        except (LookupError, NotImplementedError, TypeError, ValueError, onnx.defs.SchemaError):
            pass  # the model has nothing for this mutation to change
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.15:
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def imports(source):
    try:
        graph = open_model(source).to_graph()
    except rabbet.Error as error:
        assert not isinstance(error, rabbet.CompilerError)
        return False
    assert graph.module.operation.verify()
    return True


def test_mutated_models():
    assert 40 < sum(imports(mutant(seed)) for seed in range(400)) < 360


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 21000, 2000))
def test_many_mutated_models(first):
    assert sum(imports(mutant(seed)) for seed in range(first, first + 2000)) > 200


def test_every_truncation_is_refused():
    text = Path(__file__).with_name("onnx_cases") / "relu_then_clip.onnxtxt"
    data = onnx.parser.parse_model(text.read_text()).SerializeToString()
    assert not any(imports(data[:length]) for length in range(len(data)))
