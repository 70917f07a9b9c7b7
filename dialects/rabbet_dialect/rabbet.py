"""The op classes, generated from the ODS: `AddOp`, `MatmulOp`, `WhileLoopOp` and the rest.

Builders take Python values for attributes, and infer result types. An op that does not fit raises
`ir.MLIRError` and leaves nothing behind. `CondOp` and `WhileLoopOp` are built with their result
types and with empty regions, so call `verify()` on them once those are filled.
"""

from __future__ import annotations

from mlir import ir
from mlir.dialects._ods_common import _cext

from rabbet_dialect._rabbet_ops_gen import *  # noqa: F403
from rabbet_dialect.types import extent_attr, shape_attr

ir.AttrBuilder.insert("Rabbet_ExtentAttr", extent_attr)
ir.AttrBuilder.insert("Rabbet_ShapeAttr", shape_attr)

# Parsed ops come back as these classes only if MLIR knows where to look for them. It looks here
# first, for the sake of `linalg.py`.
_cext.globals.dialect_search_modules = ["rabbet_dialect", *_cext.globals.dialect_search_modules]
