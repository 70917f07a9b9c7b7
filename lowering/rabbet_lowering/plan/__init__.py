"""The planner, which turns the entry function's tensors into buffers, and what reads its result.

`reader` walks the function and notes when each tensor is live. `moves` lets a tensor be computed
where it is wanted, so that few copies remain. `slots` shares the arena among what is left, and
`writer` builds the function over buffers. `assembly` makes the runtime's program of that function,
once `dataflow` has checked it.
"""

from rabbet_lowering.plan.assembly import build_program, source_labels
from rabbet_lowering.plan.weights import WeightPool
from rabbet_lowering.plan.writer import PlanBuffers

__all__ = ["PlanBuffers", "WeightPool", "build_program", "source_labels"]
