"""Random ONNX models give what ONNX Runtime gives with its optimiser off, on both targets.

A floor or a comparison can make much of a last bit. So a model that differs is taken apart, and is
wrong unless both of these hold, up to rounding: the compiled model matches the reference
interpreter, and on the interpreter's operands each node matches ONNX Runtime.

The environment variables are those of `test_random_graphs.py`.
"""

import os
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx_drafts import OnnxDraft, Refused, run_peer
from onnx_steps import draft_of
from rounding import fault, is_float
from test_random_graphs import SEED

import rabbet
from rabbet._from_onnx.converters import reductions
from rabbet._from_onnx.model import open_model

CASES = int(os.environ.get("RABBET_FUZZ_CASES", "10"))
TOLERANCES = {"float16": (4e-3, 1e-3), "float32": (1e-4, 1e-5), "float64": (1e-6, 1e-7)}

# ONNX does not say what these do with a NaN, and ONNX Runtime's answer depends on where it is.
_UNORDERED = {"ArgMax", "ArgMin", "TopK", "MaxPool", "ReduceMax", "ReduceMin", "Sign"}
# ONNX Runtime's formulas for these overflow or cancel on large values.
_FRAGILE = {"Softplus", "Gelu", "ReduceLogSumExp", "InstanceNormalization", "BatchNormalization"}


def is_close(actual, expected):
    """For each element, or once for a difference in type."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.False_
    if not is_float(expected):
        return actual == expected
    return np.isclose(actual, expected, *TOLERANCES[expected.dtype.name], equal_nan=True)


def is_nearly_constant(x):
    """Whether some channel's mean dwarfs its spread."""
    channels = x.astype(float).reshape(*x.shape[:2], -1)
    return (abs(channels.mean(2)) > 100 * np.sqrt(channels.var(2) + 1e-5)).any()


def may_differ(node, x, *others):
    """Whether ONNX Runtime is no judge of this node on these operands."""
    match node.op_type:
        case "Cast" if is_float(x):
            dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attribute[0].i)
            limits = np.iinfo(dtype) if dtype.kind in "iu" else None
            return limits and not ((x >= limits.min) & (x.astype(float) < limits.max)).all()
        case "LogSoftmax":
            return not (x < np.inf).all()
        case "MaxPool" if np.isneginf(x).any():  # Its maximum starts from the lowest finite float.
            return True
        case "ReduceMean":
            return x.size == 0
        case "Clip":  # It takes a missing bound to be finite, and ONNX's own function does not.
            return len(others) < 2 and np.isinf(x).any()
        case "InstanceNormalization" if x.size and is_nearly_constant(x):  # Its formula cancels.
            return True
        case name if name in _FRAGILE:
            return not all((abs(operand) < 80).all() for operand in (x, *others))
    return node.op_type in _UNORDERED and np.isnan(x).any()


def imported(model):
    return open_model(model).to_graph({}, {}, {})


def node_fault(draft, node, arrays):
    if may_differ(node, *(arrays[name] for name in node.input if name)):
        return None
    model, inputs = draft.alone(node, arrays)
    graph, theirs = imported(model), run_peer(model, inputs)
    expected = graph.evaluate(inputs)
    if found := fault(graph, inputs, expected, arrays):
        return f"{node.op_type} is imported differently among the others: {found}"
    for name, ours in expected.items():
        if (ours.shape, ours.dtype) == (theirs[name].shape, theirs[name].dtype):
            theirs[name] = np.where(is_close(ours, theirs[name]), ours, theirs[name])
    found = fault(graph, inputs, expected, theirs)
    return found and f"by ONNX Runtime's {node.op_type}, {found}"


def check(draft, outputs, target):
    """Raises if the compiled model is wrong. Returns whether it had to be taken apart."""
    model, inputs = draft.whole(outputs), draft.inputs
    actual = rabbet.compile(model, cache=False, **target).run(inputs)
    with suppress(Refused):  # ONNX's shape inference can disagree with ONNX Runtime's own Resize.
        if all(is_close(actual[name], x).all() for name, x in run_peer(model, inputs).items()):
            return False
    graph = imported(draft.whole(outputs, is_static=True))
    assert not (found := fault(graph, inputs, graph.evaluate(inputs), actual)), found
    everything = imported(draft.whole([x.name for x in draft.pool], is_static=True))
    arrays = {**draft.constants, **inputs, **everything.evaluate(inputs)}
    for node in draft.nodes:
        assert not (found := node_fault(draft, node, arrays)), found
    return True


def test_random_models_match_onnx_runtime(target):
    counts, failures = Counter(), []
    for seed in range(SEED << 32, (SEED << 32) + CASES):
        try:
            with np.errstate(all="ignore"):
                counts.update(models=1, taken_apart=check(*draft_of(seed), target))
        except Exception as error:
            failures.append(f"check(*draft_of({seed}), {target}): {error!r}")
    print(f"\nseed {SEED} on {target}: {dict(counts)}")
    assert not failures, "\n".join(failures)


def test_random_models_hold_awkward_tensors():
    drafts = [draft_of(seed)[0] for seed in range(40)]
    arrays = [array for draft in drafts for array in draft.inputs.values()]
    floats = np.concatenate([x.astype(float).ravel() for x in arrays if is_float(x)])
    assert [np.isnan(floats).any(), np.isinf(floats).any(), 1e9 in floats] == [True] * 3
    assert {(x.size == 0, x.ndim == 0) for x in arrays} >= {(True, False), (False, True)}
    assert {x.dtype.name for x in arrays} >= {"float16", "float32", "float64", "bool"}


def test_a_wrong_converter_is_not_excused(monkeypatch):
    """The compiled model then agrees with the reference interpreter, so only the peer can tell."""
    draft = OnnxDraft(0)
    draft.node("Softmax", draft.node("Abs", draft.constant([-1, 2, 0], "float32")))
    monkeypatch.setitem(reductions._ROW_FUNCTIONS, "Softmax", lambda x, axis: x)
    with pytest.raises(AssertionError, match="ONNX Runtime's Softmax"):
        check(draft, [draft.pool[-1].name], {})
