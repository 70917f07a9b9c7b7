"""Patterns and a pass of your own, in one pipeline with Rabbet's passes and upstream MLIR's.

python examples/custom_pass.py
rabbet-opt model.mlir --load-pass-plugin=examples/custom_pass.py --log-of-exp --count-ops
"""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

import rabbet
from rabbet import ops, passes
from rabbet.passes import dialect


@passes.pattern(dialect.LogOp)
def log_of_exp(op):
    """Rewrite log(exp(x)) as x. Rabbet does not, since the two differ where exp overflows."""
    inner = op.input.owner
    return inner.input if isinstance(inner, dialect.ExpOp) else None


@passes.pattern(dialect.TanhOp)
def hard_tanh(op):
    """Approximate tanh by three straight lines."""
    return ops.clip(passes.tensor(op.input) * 0.8, -1, 1)


@passes.register
@dataclass(frozen=True)
class CountOps(passes.Pass):
    """Print the commonest ops at the top level of the functions."""

    name: ClassVar[str] = "count-ops"
    top: int = 5  # A field is an option: count-ops{top=3}.

    def run(self, module):
        counts = Counter(op.name for function in module.body for op in function.entry_block)
        print(dict(counts.most_common(self.top)), file=sys.stderr)


def main():
    graph = rabbet.Graph()
    x = graph.input("x", ("n",))
    graph.output("y", ops.log(ops.exp(x)) * ops.tanh(x))

    module = passes.run(graph, log_of_exp, "func.func(hard-tanh, canonicalize), count-ops{top=3}")
    print(module)
    print(rabbet.compile(module)(np.array([3, 100], np.float32)))


if __name__ == "__main__":
    main()
