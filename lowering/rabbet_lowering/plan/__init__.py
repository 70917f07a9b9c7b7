"""The planner: turns a scheduled module into a program that the runtime can execute.

`reader` walks the entry function and notes when each tensor is live. `moves` lets a tensor be
computed where it is wanted, so that few copies remain. `slots` shares the arena among what is left.
"""

from rabbet_lowering.plan.assembly import build_program

__all__ = ["build_program"]
