"""Runs programs that Rabbet has compiled. It needs neither the compiler nor MLIR nor ONNX."""

from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import (
    ArtifactError,
    DeviceError,
    Error,
    InputError,
    RequirementError,
    UnsupportedError,
)
from rabbet_runtime.model import Model, load
from rabbet_runtime.program import TensorSpec
from rabbet_runtime.session import Session

__all__ = [
    "ArtifactError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "RequirementError",
    "Session",
    "TensorSpec",
    "UnsupportedError",
    "load",
]
