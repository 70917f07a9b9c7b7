"""From linalg to kernels: choose the groups, then make each one a function."""

from rabbet_lowering.fusion.outlining import FuseKernels

__all__ = ["FuseKernels"]
