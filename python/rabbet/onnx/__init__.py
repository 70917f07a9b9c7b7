"""ONNX models, which `rabbet.compile` takes as they are.

`converter` adds an operator of one's own, and `Backend` is ONNX's standard interface.
"""

from rabbet.onnx._backend import Backend
from rabbet.onnx._converter import converter

__all__ = ["Backend", "converter"]
