"""The NVIDIA back end: its schedules, which register themselves here, and then NVVM and PTX."""

from rabbet_lowering.gpu import along_axis, attention, attention_by_rows, contraction  # noqa: F401
from rabbet_lowering.gpu.backend import GpuBackend
from rabbet_lowering.gpu.codegen import ConvertToNvvm, assembly, machine_code
from rabbet_lowering.gpu.machine import describe

__all__ = ["ConvertToNvvm", "GpuBackend", "assembly", "describe", "machine_code"]
