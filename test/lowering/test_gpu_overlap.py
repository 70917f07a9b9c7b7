"""Kernels that start while earlier ones run, and the simulator's checks of them."""

import re

import pytest
from gpu_harness import Compiled, assert_close, sample, softmax, wide

from rabbet import ops
from rabbet_runtime import artifact
from rabbet_runtime.errors import DeviceError

WAIT = "griddepcontrol.wait;"
X, WEIGHT = sample(70, 64, dtype="float16"), sample(64, 72, dtype="float16") / 8


def layer(arch):
    def function(x, weight):
        return ops.softmax(ops.softmax(x, axis=-1) @ weight, axis=-1)

    return Compiled(function, ("rows", 64), WEIGHT, dtype="float16", arch=arch)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a"])
def test_from_hopper_on_each_kernel_waits_by_itself_and_a_product_prefetches(arch):
    kernel, overlaps = layer(arch), arch != "sm_80"
    x, weight = wide(X, WEIGHT)
    assert_close(kernel(X), softmax(softmax(x) @ weight), "float16")
    saved = artifact.from_bytes(artifact.to_bytes(kernel.program))
    products = sum(launch.flops != 0 for launch in saved.launches)  # one for each size class
    assert [launch.dependent for launch in saved.launches] == [overlaps] * (2 + products)
    assert kernel.ptx.count("cp.async.bulk.prefetch") == overlaps * products
    kernel.assemble()


def without_wait(ptx, number):
    before, *after = ptx.split(WAIT)
    return before + "".join(("" if i == number else WAIT) + part for i, part in enumerate(after))


def test_the_simulator_reports_each_missing_wait():
    kernel = layer("sm_90a")
    assert kernel.ptx.count(WAIT) == 4  # the product's producer and its consumers have one each
    for number in range(4):
        with pytest.raises(DeviceError, match=r"(load of a kernel's result|store) comes before"):
            kernel.with_ptx(without_wait(kernel.ptx, number))(X)


def test_the_simulator_reports_a_load_that_could_be_moved_above_the_wait():
    kernel = layer("sm_90a")
    with pytest.raises(DeviceError, match="non-coherent load of a kernel's result"):
        kernel.with_ptx(re.sub(r"ld\.global(?!\.nc)", "ld.global.nc", kernel.ptx))(X)
