"""Constants cross between NumPy and MLIR exactly, and large ones without a copy."""

import gc
import math
import subprocess
import sys
import weakref

import ml_dtypes  # noqa: F401 (names bfloat16 to NumPy)
import numpy as np
import pytest
from mlir import ir

from rabbet_dialect import create_context, rabbet
from rabbet_dialect.constants import is_resource, to_array, to_attribute
from rabbet_dialect.types import DTYPE_NAMES


def random_bits(shape, dtype):
    dtype = np.dtype(dtype)
    high = {"bool": 2, "int4": 16, "uint4": 16}.get(dtype.name, 256)
    data = np.random.default_rng(0).integers(0, high, math.prod(shape) * dtype.itemsize, np.uint8)
    return data.view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_values_survive_attributes_and_text(context, dtype):
    for shape in [(), (0,), (1,), (2,), (0, 3), (8,), (3, 3), (120,), (20, 10)]:
        noise = random_bits(shape, dtype)
        uniform = [np.ones(shape, dtype), np.zeros(shape, dtype)]
        for array in [noise, noise.T, *uniform, np.broadcast_to(np.ones((), dtype), shape)]:
            module = ir.Module.create()
            op = rabbet.ConstantOp(to_attribute(array), ip=ir.InsertionPoint(module.body))
            parsed = ir.Module.parse(str(module))
            for read in (to_array(op.value), to_array(parsed.body.operations[0].value)):
                assert_same_bits(read, array)
                assert not read.flags.writeable


def test_other_byte_orders_are_converted(context):
    assert to_array(to_attribute(np.array([1, 2], ">i4"))).tolist() == [1, 2]


@pytest.mark.parametrize("offset", [0, 3])
def test_a_large_array_is_shared(context, tmp_path, offset):
    (tmp_path / "weights").write_bytes(bytes(offset) + np.arange(1000, dtype=np.float32).tobytes())
    mapped = np.memmap(tmp_path / "weights", np.float32, "r", offset)
    attribute = to_attribute(mapped)
    assert is_resource(attribute)
    assert not is_resource(to_attribute(mapped[:4]))
    assert np.shares_memory(to_array(attribute), mapped)
    assert to_array(attribute).tolist() == list(range(1000))


def test_a_broadcast_stays_one_element(context):
    attribute = to_attribute(np.broadcast_to(np.float32(2), (1 << 20, 1 << 20)))
    assert str(attribute) == "dense<2.000000e+00> : tensor<1048576x1048576xf32>"
    assert to_array(attribute).strides == (0, 0)


def test_weights_last_as_long_as_a_view_and_no_longer():
    weights = np.arange(1000.0)
    alive = weakref.ref(weights)
    with create_context():
        # A pass that folds a reshape gives the context a view of its own memory.
        view = to_array(to_attribute(to_array(to_attribute(weights)).reshape(10, 100)))
    del weights
    gc.collect()
    assert alive() is not None
    assert view[9, 99] == 999
    del view
    gc.collect()
    assert alive() is None


def test_the_package_imports_nothing_slow():
    program = (
        "import sys, rabbet_dialect.module, rabbet_dialect.reference;"
        "assert not {'onnx', 'ml_dtypes', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
