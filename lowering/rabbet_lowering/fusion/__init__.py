"""From linalg to kernels: choose the groups, then make each one a `rabbet.kernel`."""

from rabbet_lowering.fusion.outlining import FuseKernels
from rabbet_lowering.fusion.upgrade import UpgradeKernels

__all__ = ["FuseKernels", "UpgradeKernels"]
