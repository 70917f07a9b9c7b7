"""Running PTX on a driver, for the tests of the simulator and of the real driver's wrapper."""

import contextlib
import json
import re
import struct
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
import numpy as np

from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.sim import SimulatedDriver

ORACLE = Path(__file__).parent / "ptx_oracle"
SCALAR_FORMATS = {"u32": "<I", "u64": "<Q", "f32": "<f"}


class Out:
    """A buffer that starts uninitialised."""

    def __init__(self, shape, dtype):
        self.array = np.empty(shape, dtype)


def three(sizes):
    return (*np.atleast_1d(sizes).tolist(), 1, 1)[:3]


@contextlib.contextmanager
def loaded(ptx, driver=None):
    """Load a module, and give a function that launches its kernels as `run` does."""
    driver = driver or SimulatedDriver(re.search(r"\.target (\w+)", ptx)[1])
    first = re.search(r"\.entry (\w+)", ptx)[1]

    def launch(*buffers, grid=1, block=32, shared=0, name=first, parameters=None):
        arrays = [b.array if isinstance(b, Out) else np.array(b, order="C") for b in buffers]
        function = driver.get_function(module, name)
        addresses = [driver.allocate(array.nbytes) for array in arrays]
        for buffer, array, address in zip(buffers, arrays, addresses, strict=True):
            if not isinstance(buffer, Out):
                driver.copy_to_device(address, array.ctypes.data, array.nbytes, stream)
        values = parameters(driver, *addresses) if parameters else map(pointer, addresses)
        if shared:
            driver.allow_shared_memory(function, shared)
        driver.launch(function, three(grid), three(block), shared, list(values), stream)
        for array, address in zip(arrays, addresses, strict=True):
            driver.copy_to_host(array.ctypes.data, address, array.nbytes, stream)
        driver.synchronize(stream)
        for address in addresses:
            driver.free(address)
        return arrays

    with driver.current():
        stream, module = driver.create_stream(), driver.load_module(ptx)
        yield launch
        driver.unload_module(module)
        driver.destroy_stream(stream)


def run(ptx, *buffers, driver=None, **options):
    """Launch a kernel on arrays and `Out`s, and return the contents of each afterwards.

    The kernel's parameters are their addresses, or else `parameters(driver, *addresses)`.
    """
    with loaded(ptx, driver) as launch:
        return launch(*buffers, **options)


def pointer(address):
    return struct.pack("<Q", address)


def kernel(body, *, buffers=1, arch="sm_80", top=""):
    """A module around `body`, in which %a0, %a1... are buffers, %t the thread and %b the block."""
    parameters = ", ".join(f".param .u64 p{i}" for i in range(buffers))
    loads = "".join(f"ld.param.u64 %a{i}, [p{i}];\n" for i in range(buffers))
    return f""".version 8.8
.target {arch}
.address_size 64
{top}
.visible .entry test({parameters}) {{
.reg .pred %p<16>; .reg .b16 %h<16>; .reg .b32 %r<64>, %t, %b; .reg .b64 %d<16>, %a<8>;
mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
{loads}{body}
ret;
}}
"""


def oracle_ptx(name):
    return (ORACLE / f"{name}.ptx").read_text()


def oracle_spec(name):
    return json.loads((ORACLE / f"{name}.json").read_text())


def check_oracle(name, ptx=None, driver=None):
    """Run one of the other compilers' kernels, or an edited copy, and compare it with NumPy."""
    spec, rng = oracle_spec(name), np.random.default_rng(0)
    buffers = {
        key: Out(buffer["shape"], buffer["dtype"])
        if buffer["role"] == "out"
        else rng.normal(0, 30 if "int" in buffer["dtype"] else 1, buffer["shape"]).astype(
            buffer["dtype"]
        )
        for key, buffer in spec["buffers"].items()
    }

    def parameters(driver, *addresses):
        by_name = dict(zip(buffers, addresses, strict=True))
        return [encode_parameter(driver, spec, parameter, by_name) for parameter in spec["params"]]

    launch = {"grid": spec["grid"], "block": spec["block"], "shared": spec["dynamic_shared_bytes"]}
    arrays = run(
        ptx or oracle_ptx(name), *buffers.values(), driver=driver, parameters=parameters, **launch
    )
    values = {key: array.astype(np.float64) for key, array in zip(buffers, arrays, strict=True)}
    for key, formula in spec["expect"].items():
        expected = eval(formula, {"np": np, **values})
        np.testing.assert_allclose(values[key], expected, rtol=spec["rtol"], atol=spec["atol"])


def encode_parameter(driver, spec, parameter, addresses):
    if "buffer" in parameter:
        return pointer(addresses[parameter["buffer"]])
    if "value" in parameter:
        return struct.pack(SCALAR_FORMATS[parameter["type"]], parameter["value"])
    described = parameter["tensor_map"]
    return driver.encode_tensor_map(
        TensorMap(
            addresses[described["buffer"]],
            spec["buffers"][described["buffer"]]["dtype"],
            tuple(described["global_dim"]),
            tuple(described["global_strides_bytes"]),
            tuple(described["box_dim"]),
            int(described["swizzle"].removesuffix("B").replace("NONE", "0")),
        )
    )
