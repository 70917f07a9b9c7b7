"""The checking half: Rabbet's programs, and other compilers' PTX, against NumPy.

The second kind tests the driver's wrapper, and shows whether the simulator, which passes the same
kernels, agrees with the hardware. Each function returns a row of the report.
"""

import json
import struct

import formats
import numpy as np
import on_numpy
from cases import CASES
from kit import runs_on
from weights import Weights

import rabbet_runtime
from rabbet_runtime.cuda.driver import TensorMap
from rabbet_runtime.cuda.resources import Resources

SCALARS = {"u32": "<I", "u64": "<Q", "f32": "<f"}
# The runtime launches directly, then records a CUDA graph, then replays it.
CALLS = 3


def check_case(kit, name):
    case = CASES[name]
    model = rabbet_runtime.Model(kit.program(name), device=kit.device)
    inputs = case.draw_inputs()
    first, *later = (formats.as_tuple(model(*inputs)) for _ in range(CALLS))
    expected = case.build(on_numpy, Weights(case.dtype, formats.widen))(*map(formats.widen, inputs))
    pairs = zip(first, formats.as_tuple(expected), strict=True)
    error = float(np.max([formats.relative_error(*pair) for pair in pairs]))
    row = {"error": error, "tolerance": case.tolerance}
    if not error <= case.tolerance:
        return row | {"failure": "wrong values"}
    if not all(all(map(np.array_equal, first, results)) for results in later):
        return row | {"failure": "the values change from call to call"}
    return row


def oracle_names(kit, device_generation):
    """The kernels that this device runs. Those with a deliberate fault are for the simulator."""
    paths = sorted((kit.folder / "ptx_oracle").glob("*.json"))
    specs = {path.stem: json.loads(path.read_text()) for path in paths}
    return [
        name
        for name, spec in specs.items()
        if "expect" in spec and runs_on(spec["target"], device_generation)
    ]


def check_oracle(kit, name):
    path = kit.folder / "ptx_oracle" / f"{name}.ptx"
    spec, generator = json.loads(path.with_suffix(".json").read_text()), np.random.default_rng(0)
    arrays = {
        key: formats.narrow(generator.standard_normal(buffer["shape"]), buffer["dtype"])
        for key, buffer in spec["buffers"].items()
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
    row = {"error": formats.relative_error(values[key], expected)}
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
