"""`vmap`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

from rabbet import ops
from rabbet._graph.builder import call_user, known
from rabbet._graph.operands import as_tensor
from rabbet._graph.pytree import Structure, flatten
from rabbet._graph.refusal import shape_error
from rabbet._graph.shapes import ExtentLike, as_axis, as_integer
from rabbet._graph.tensor import Tensor, type_text
from rabbet._transforms.batching import Value
from rabbet._transforms.calling import Tree, as_op
from rabbet._transforms.mapping import map_function
from rabbet_runtime.extent import Extent


def vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    axis_size: ExtentLike | None = None,
) -> Callable[..., Any]:
    """A function that applies `f` to each example along an axis, and stacks the results.

    `in_axes` is that axis, or None for an argument that all examples share. It may be a tuple with
    an entry for each positional argument, and an entry may be nested as its argument is. Keyword
    arguments are mapped along axis 0. `out_axes` says likewise where the axis goes in the results.
    `axis_size` is the number of examples, which is needed only if no argument is mapped.
    """

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = flatten((args, kwargs))
        axes = _axes("in_axes", (in_axes, 0), structure)
        mapped = {
            position: _examples(leaf, axis)
            for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if leaf is not None and axis is not None
        }
        size = _size(list(mapped.values()), axis_size)
        returned: list[Tree] = []

        def body(examples: list[Tensor]) -> list[Tensor]:
            own = dict(zip(mapped, examples, strict=True))
            args, kwargs = structure.fill(own.get(i, x) for i, x in enumerate(leaves))
            returned.append(Tree(call_user(f, *args, **kwargs)))
            return returned[0].tensors

        results = map_function(body, size, [Value(x, True) for x in mapped.values()])
        (tree,) = returned
        kept = compress(_axes("out_axes", out_axes, tree.structure), tree.is_picked)
        return tree.holding(_stacked(y, size, axis) for y, axis in zip(results, kept, strict=True))

    return as_op("vmap", f, call)


def _axes(name: str, axes: Any, structure: Structure) -> list[int | None]:
    """An axis for each leaf of `structure`. `axes` is nested as that is, but may stop short."""
    entries = [axes] * len(structure.children)
    if isinstance(axes, tuple | list | dict):
        keys = flatten(axes)[1].keys
        entries = [axes[key] for key in keys] if isinstance(axes, dict) else list(axes)
        is_alike = (keys, len(entries)) == (structure.keys, len(structure.children))
        if structure.container is None or not is_alike:
            problem = f"{name} has {axes!r} for {structure}"
            raise shape_error("vmap.axes", problem, "give one axis for all, or one for each")
    elif structure.container is None:
        return [None if axes is None else as_integer(axes, f"each of {name}")]
    pairs = zip(entries, structure.children, strict=True)
    return [axis for entry, child in pairs for axis in _axes(name, entry, child)]


def _examples(leaf: Any, axis: int) -> Tensor:
    x = as_tensor(leaf)
    if not -x.ndim <= axis < x.ndim:
        problem = f"{type_text(x)} has no axis {axis} to map along"
        raise shape_error("vmap.axes", problem, "for an argument that is shared, give None")
    return ops.moveaxis(x, axis, 0)


def _size(mapped: list[Tensor], axis_size: ExtentLike | None) -> Extent:
    sizes = [*known([] if axis_size is None else [axis_size]), *(x.shape[0] for x in mapped)]
    if not sizes:
        problem = "nothing gives the number of examples"
        raise shape_error("vmap.size", problem, "map an argument, or pass axis_size")
    if any(size != sizes[0] for size in sizes):
        problem = f"the numbers of examples differ: {', '.join(map(str, sizes))}"
        raise shape_error("vmap.size", problem, "check in_axes, and give None for what is shared")
    return sizes[0]


def _stacked(y: Value, size: Extent, axis: int | None) -> Tensor:
    if axis is not None:
        stack = y.batched(size)
        return ops.moveaxis(stack, 0, as_axis(axis, stack.ndim))
    if y.is_batched:
        problem = "out_axes is None for a result that may differ between examples"
        raise shape_error("vmap.axes", problem, "give it an axis")
    return y.tensor
