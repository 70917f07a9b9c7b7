"""Valid models of the kinds that other compilers got wrong. See onnx_cases/README.md."""

from pathlib import Path

import numpy as np
import pytest

import rabbet

CASES = sorted(Path(__file__).with_name("onnx_cases").glob("*.onnxtxt"))
TOLERANCES = {"float32": (1e-3, 1e-5), "float16": (1e-2, 1e-3)}


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, target):
    inputs, expected = (np.load(path.with_suffix(f".{x}.npz")) for x in ("inputs", "expected"))
    outputs = rabbet.compile(path, **target).run(dict(inputs))
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        assert (outputs[name].shape, outputs[name].dtype) == (want.shape, want.dtype), name
        if want.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], want, *TOLERANCES[want.dtype.name])
        else:
            np.testing.assert_array_equal(outputs[name], want)
