"""The CPU back end: its schedules, which register themselves here, and then LLVM."""

from rabbet_lowering.cpu import (  # noqa: F401
    attention,
    contraction,
    depthwise,
    loops,
    transposing,
    winograd,
)
from rabbet_lowering.cpu.backend import CpuBackend
from rabbet_lowering.cpu.codegen import Compilations, ConvertToLlvm, assembly, machine_code
from rabbet_lowering.cpu.machine import describe

__all__ = ["Compilations", "ConvertToLlvm", "CpuBackend", "assembly", "describe", "machine_code"]
