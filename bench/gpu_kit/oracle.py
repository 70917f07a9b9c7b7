"""Kernels from Triton and nvcc, against NumPy.

They test the driver's wrapper, and show whether the simulator, which passes the same kernels,
agrees with the hardware.
"""

import json
import struct

import formats
import numpy as np
from kit import runs_on

import rabbet_runtime
from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.cuda.resources import Resources

SCALARS = {"u32": "<I", "u64": "<Q", "f32": "<f"}


def names(kit):
    """The kernels that this device runs. Those with a deliberate fault are for the simulator."""
    paths = sorted((kit.folder / "ptx_oracle").glob("*.json"))
    specs = {path.stem: json.loads(path.read_text()) for path in paths}
    return [
        name
        for name, spec in specs.items()
        if "expect" in spec and runs_on(spec["target"], kit.generation)
    ]


def check(kit, name):
    path = kit.folder / "ptx_oracle" / f"{name}.ptx"
    spec, generator = json.loads(path.with_suffix(".json").read_text()), np.random.default_rng(0)
    if not all(formats.can_hold(x["dtype"]) for x in spec["buffers"].values()):
        return {"skipped": "8-bit floats need ml_dtypes"}
    arrays = {
        key: formats.narrow(
            generator.normal(0, 30 if "int" in x["dtype"] else 1, x["shape"]), x["dtype"]
        )
        for key, x in spec["buffers"].items()
    }
    try:
        launch(kit.driver(), path.read_text(), spec, arrays)
    except rabbet_runtime.DeviceError as error:
        if "UNSUPPORTED_PTX_VERSION" not in str(error):
            raise
        return {"skipped": "this kernel's PTX needs a newer driver"}
    values = {key: formats.widen(array).astype(np.float64) for key, array in arrays.items()}
    ((key, formula),) = spec["expect"].items()
    expected = eval(formula, {"np": np, **values})
    row = {"error": formats.relative_error(values[key], expected.astype(float))}
    is_right = np.allclose(values[key], expected, spec["rtol"], spec["atol"])
    return row if is_right else row | {"failure": "wrong values"}


def launch(driver, ptx, spec, arrays):
    """Run the kernel that `spec` describes. `arrays` get their buffers' final contents."""
    resources = Resources(driver)
    with driver.current():
        stream = resources.hold(driver.create_stream(), driver.destroy_stream)
        module = resources.hold(driver.load_module(ptx), driver.unload_module)
        function = driver.get_function(module, spec["entry"])
        addresses = {}
        for key, array in arrays.items():
            addresses[key] = resources.hold(driver.allocate(array.nbytes), driver.free)
            driver.copy_to_device(addresses[key], array.ctypes.data, array.nbytes, stream)
        parameters = [encode(driver, spec, parameter, addresses) for parameter in spec["params"]]
        shared = spec["dynamic_shared_bytes"]
        driver.allow_shared_memory(function, shared)
        grid, block = tuple(spec["grid"]), tuple(spec["block"])
        driver.launch(function, grid, block, shared, parameters, stream)
        for key, array in arrays.items():
            driver.copy_to_host(array.ctypes.data, addresses[key], array.nbytes, stream)
        driver.synchronize(stream)
    resources.close()


def encode(driver, spec, parameter, addresses):
    if "buffer" in parameter:
        return struct.pack("<Q", addresses[parameter["buffer"]])
    if "value" in parameter:
        return struct.pack(SCALARS[parameter["type"]], parameter["value"])
    tensor = parameter["tensor_map"]
    key, swizzle = tensor["buffer"], int(tensor["swizzle"].removesuffix("B").replace("NONE", "0"))
    sizes = (tuple(tensor[field]) for field in ("global_dim", "global_strides_bytes", "box_dim"))
    dtype = spec["buffers"][key]["dtype"]
    return driver.encode_tensor_map(TensorMap(addresses[key], dtype, *sizes, swizzle))
