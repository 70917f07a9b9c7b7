"""ONNX models. `rabbet.compile` takes them as they are; `Backend` is ONNX's standard interface."""

from rabbet.onnx._backend import Backend

__all__ = ["Backend"]
