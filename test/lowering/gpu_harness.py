"""Compiles a function for a GPU, with the cost model overruled if asked, and simulates it."""

import copy
import re
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np

import rabbet
from rabbet._cli import ptxas
from rabbet_lowering import compiler, pipeline
from rabbet_lowering.scheduling import ChooseSchedules
from rabbet_lowering.settings import Settings
from rabbet_runtime.cuda.executor import CudaExecutor
from rabbet_runtime.sim import SimulatedDriver

RNG = np.random.default_rng(0)

# Of the largest expected value.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 2e-2}

OLDER_PTXAS = ("12.8", "13.0")


def older_ptxas(release):
    found = list(Path(sys.prefix, "ptxas", release).glob("nvidia/*/bin/ptxas"))
    assert found, f"ptxas {release} is not in {sys.prefix}: `make test` installs it"
    return str(found[0])


def assemble(ptx, arch, release=None):
    """ptxas's report, which must show no spills, no local memory and no notes."""
    report = ptxas.assemble(ptx, arch, release and older_ptxas(release))
    assert report.notes == ()
    assert {name: k for name, k in report.kernels.items() if k.spill_bytes or k.stack_bytes} == {}
    return report


def check_registers(kernel):
    """No spills. And consumers that ask for more registers than the block has would hang."""
    (usage,) = kernel.assemble().kernels.values()
    if asked := dict(re.findall(r"setmaxnreg\.(inc|dec)\S+\s+(\d+)", kernel.ptx)):
        groups = kernel.program.kernels[0].block[0] // 128
        assert (groups - 1) * int(asked["inc"]) + int(asked["dec"]) <= groups * usage.registers


def sample(*shape, dtype="float32"):
    """Values of `dtype`, where "tf32" is float32."""
    if "int" in dtype:
        return RNG.integers(-99, 100, shape).astype(dtype)
    return RNG.standard_normal(shape).astype("float32" if dtype == "tf32" else dtype)


def wide(*arrays):
    return [array.astype(np.float64) for array in arrays]


def assert_close(got, expected, dtype="float32"):
    assert got.shape == expected.shape
    if dtype not in TOLERANCES:
        np.testing.assert_array_equal(got, expected)
        return
    got, expected = wide(got, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=TOLERANCES[dtype] * scale)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


class Compiled:
    """`operands` are the shapes of inputs, (shape, dtype) pairs in a list, or constant arrays."""

    def __init__(self, function, *operands, dtype="float32", arch="sm_80", **overrides):
        precision, dtype = ("tf32", "float32") if dtype == "tf32" else ("float32", dtype)
        self.graph = graph = rabbet.Graph("kernel")

        def tensor(number, operand):
            if isinstance(operand, np.ndarray):
                return graph.constant(operand)
            return graph.input(
                f"x{number}", *(operand if isinstance(operand, list) else (operand, dtype))
            )

        results = function(*(tensor(*item) for item in enumerate(operands)))
        for number, result in enumerate(results if isinstance(results, tuple) else [results]):
            graph.output(f"y{number}", result)

        settings = Settings("cuda", arch, precision)
        kernels = compiler.lower(graph.module, settings, "kernels")
        scheduled = pipeline.run(kernels, [ChooseSchedules("cuda", arch, **overrides)])
        self.schedules = re.findall(r"schedule = (#rabbet\.\w+(?:<.*?>)?)", str(scheduled))
        self.program = compiler.build(scheduled, settings)
        self.ptx, self.arch = self.program.code.ptx, arch
        self._sm_count = overrides.get("cores") or 132

    @cached_property
    def _simulation(self):
        """On the GPU with the least shared memory of those that must run the program."""
        arch = self.arch if self.arch in ("sm_75", "sm_90a") else "sm_121"
        driver = SimulatedDriver(arch, sm_count=self._sm_count)
        return driver, CudaExecutor(self.program, driver, isolate=True)

    def __call__(self, *inputs):
        """Afterwards, `launches` has the simulator's counts."""
        driver, executor = self._simulation
        driver.launches.clear()
        outputs = executor.run(executor.signature.arrays(inputs, {}))
        self.launches = list(driver.launches)
        return outputs[0] if len(outputs) == 1 else outputs

    def with_ptx(self, ptx):
        """The same program, with edited kernels."""
        edited = copy.copy(self)
        vars(edited).pop("_simulation", None)
        code = replace(self.program.code, ptx=ptx)
        edited.ptx, edited.program = ptx, replace(self.program, code=code)
        return edited

    def assemble(self):
        """The newest ptxas's report. Only wgmma, which the others treat differently, needs all."""
        for release in OLDER_PTXAS if "wgmma" in self.ptx else ():
            assemble(self.ptx, self.arch, release)
        return assemble(self.ptx, self.arch)
