"""Rabbet compiles tensor programs to NVIDIA GPUs and to CPUs.

    model = rabbet.compile("minilm.onnx")
    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})

Names are imported on first use: MLIR and ONNX each take longer to import than a cached program
takes to start.
"""

import importlib
from typing import TYPE_CHECKING

from rabbet_lowering.errors import OptionError
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import (
    ArtifactError,
    CompilerError,
    DeviceError,
    DTypeError,
    Error,
    InputError,
    ModelError,
    RequirementError,
    ShapeError,
    UnsupportedError,
    VerifyError,
)
from rabbet_runtime.session import Session

if TYPE_CHECKING:
    from rabbet._driver.compile import compile, load, lower
    from rabbet._driver.jit import jit
    from rabbet._driver.model import Model
    from rabbet._graph.graph import Graph
    from rabbet._graph.tensor import Tensor
    from rabbet._transforms.grad import grad, stop_gradient, value_and_grad
    from rabbet._transforms.user_rules import with_rules
    from rabbet._transforms.vmap import vmap

    from . import kernel, onnx, ops, passes
    from . import torch as torch

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "CompilerError",
    "DTypeError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "OptionError",
    "RequirementError",
    "Session",
    "ShapeError",
    "Tensor",
    "UnsupportedError",
    "VerifyError",
    "compile",
    "grad",
    "jit",
    "kernel",
    "load",
    "lower",
    "onnx",
    "ops",
    "passes",
    "stop_gradient",
    "value_and_grad",
    "vmap",
    "with_rules",
]

# `torch` is not in `__all__`, since only those who ask for it need have PyTorch.
_SUBMODULES = ("kernel", "onnx", "ops", "passes", "torch")
_DEFINED_IN = {
    "Graph": "_graph.graph",
    "Model": "_driver.model",
    "Tensor": "_graph.tensor",
    "compile": "_driver.compile",
    "grad": "_transforms.grad",
    "jit": "_driver.jit",
    "load": "_driver.compile",
    "lower": "_driver.compile",
    "stop_gradient": "_transforms.grad",
    "value_and_grad": "_transforms.grad",
    "vmap": "_transforms.vmap",
    "with_rules": "_transforms.user_rules",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _DEFINED_IN:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if _DEFINED_IN[name].startswith("_graph."):
            importlib.import_module(f"{__name__}.ops")  # which gives tensors their operators
        value = getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*__all__, "__version__"})
