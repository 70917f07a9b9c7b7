"""The classes of upstream's linalg ops, which MLIR imports when Python first meets one.

Upstream's own package also builds every named op in its DSL, which is slow and of no use here.
"""

from mlir.dialects import _linalg_ops_gen  # noqa: F401
