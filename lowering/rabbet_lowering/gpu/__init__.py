"""The NVIDIA back end: a schedule for each kernel, then NVVM and PTX."""

from rabbet_lowering.gpu.codegen import ConvertToNvvm, ptx
from rabbet_lowering.gpu.machine import describe
from rabbet_lowering.gpu.schedule import ScheduleGpu

__all__ = ["ConvertToNvvm", "ScheduleGpu", "describe", "ptx"]
