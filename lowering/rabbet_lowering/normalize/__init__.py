"""Brings any linalg on tensors to the form that fusion reads.

That is the form that `convert-rabbet-to-linalg` writes, and it is left as it is. Extents are
named; every computation is a `linalg.generic` with one result; a reduction is associative and
starts from its identity; a body has only the ops that both targets compute, and reads only within
its tensors.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from mlir import ir

from rabbet_dialect.module import entry_function
from rabbet_lowering.normalize import accepted, scalars, structured, tensor_ops
from rabbet_lowering.normalize.bounds import guard_reads
from rabbet_lowering.normalize.extents import name_extents
from rabbet_lowering.normalize.host import keep_scalars_in_tensors
from rabbet_lowering.passes import Pass, register
from rabbet_lowering.patterns import apply_in_one_walk, remove_dead_ops, run_upstream

__all__ = ["NormalizeLinalg"]

_DECLARATIONS = ("rabbet.target", "rabbet.allow_tf32", "rabbet.state")


@register
@dataclass(frozen=True)
class NormalizeLinalg(Pass):
    """Rewrite another front end's linalg on tensors, or edited text, in the form that fusion reads.

    Calls must have been inlined. What cannot be rewritten is refused by name.
    """

    name: ClassVar[str] = "rabbet-normalize-linalg"

    def run(self, module: ir.Module) -> None:
        run_upstream(module, "symbol-dce")
        entry = entry_function(module).operation
        others = [op.operation for op in module.body if op.operation != entry]
        kernels = [op for op in others if op.name not in _DECLARATIONS]
        accepted.check_ops(entry, kernels)
        keep_scalars_in_tensors(entry)
        name_extents(entry, kernels)
        apply_in_one_walk(module, tensor_ops.PATTERNS)
        # A read that nothing uses needs no check. The next patterns add such reads to ask for one.
        remove_dead_ops(module)
        apply_in_one_walk(module, structured.PATTERNS)
        guard_reads(entry, kernels)
        apply_in_one_walk(module, scalars.PATTERNS)
        remove_dead_ops(module)
