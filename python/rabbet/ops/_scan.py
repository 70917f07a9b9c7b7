"""`scan`: a loop over the first axis of some tensors, which stacks what each step gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rabbet._graph import primitives as prim
from rabbet._graph.builder import known, operation
from rabbet._graph.graph import Graph
from rabbet._graph.loops import repeat
from rabbet._graph.operands import as_tensor
from rabbet._graph.pytree import flatten
from rabbet._graph.refusal import shape_error
from rabbet._graph.regions import check_alike
from rabbet._graph.shapes import ExtentLike
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Extent


@operation
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: ExtentLike | None = None,
    reverse: bool = False,
    *,
    graph: Graph | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`, from `init`.

    It gives the last carry, and the `y`s stacked along a new first axis. Each of these may be
    tensors in tuples, lists and dicts, or None. Without `xs`, `length` gives the number of steps.
    With `reverse` they run from the last `x` to the first, and each `y` keeps the place of its `x`.
    """
    start, sources = _Tree(init), _Tree(xs)
    tables = list(map(as_tensor, sources.present))
    given: list[_Tree] = []

    def step(position: Tensor, carried: list[Tensor]) -> tuple[list[Any], list[Any]]:
        x = sources.holding(prim.gather(table, [position]) for table in tables)
        carry, y = _pair(f(start.holding(carried), x))
        check_alike("scan.carry", "the first carry", start.structure, "a step", carry.structure)
        if carry.gaps != start.gaps:
            problem = "the first carry and the one that a step gives have None in different places"
            raise shape_error("scan.carry", problem, "return the same structure")
        given.append(y)
        return carry.present, y.present

    count = _count(tables, length)
    final, stacks = repeat(count, list(map(as_tensor, start.present)), step, bool(reverse))
    return start.holding(final), given[0].holding(stacks)


class _Tree:
    """A nested value, in which None is a gap and not a tensor."""

    def __init__(self, value: object) -> None:
        leaves, self.structure = flatten(value)
        self.gaps = [leaf is None for leaf in leaves]
        self.present = [leaf for leaf in leaves if leaf is not None]

    def holding(self, tensors: Iterable[Tensor]) -> Any:
        """The same value with `tensors` in place of those that are present."""
        rest = iter(tensors)
        return self.structure.fill(None if is_gap else next(rest) for is_gap in self.gaps)


def _pair(returned: object) -> tuple[_Tree, _Tree]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        problem = f"a step gives {flatten(returned)[1]}, which is not a pair"
        raise shape_error("scan.pair", problem, "return `carry, y`, or `carry, None`")
    return _Tree(returned[0]), _Tree(returned[1])


def _count(tables: Sequence[Tensor], length: ExtentLike | None) -> Extent:
    if any(table.ndim == 0 for table in tables):
        fix = "make a list into one tensor with ops.asarray, and let `f` use a scalar directly"
        raise shape_error("scan.length", "one of `xs` has no axis to scan along", fix)
    counts = [*known([] if length is None else [length]), *(table.shape[0] for table in tables)]
    if not counts:
        raise shape_error("scan.length", "nothing gives the number of steps", "pass xs or length")
    if any(count != counts[0] for count in counts):
        problem = f"the numbers of steps differ: {', '.join(map(str, counts))}"
        raise shape_error("scan.length", problem, "give all of `xs`, and `length`, the same one")
    if isinstance(counts[0], int) and counts[0] < 0:
        raise shape_error("scan.length", f"the length is {counts[0]}", "give one of at least 0")
    return counts[0]
