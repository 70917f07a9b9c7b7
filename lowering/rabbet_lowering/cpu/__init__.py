"""The CPU back end: a schedule for each kernel, then LLVM."""

from rabbet_lowering.cpu.codegen import ConvertToLlvm, assembly, object_files
from rabbet_lowering.cpu.machine import describe
from rabbet_lowering.cpu.schedule import ScheduleCpu

__all__ = ["ConvertToLlvm", "ScheduleCpu", "assembly", "describe", "object_files"]
