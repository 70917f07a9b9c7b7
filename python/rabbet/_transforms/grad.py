"""`grad`, `value_and_grad` and `stop_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from rabbet._graph import composites
from rabbet._graph.builder import call_user, operation
from rabbet._graph.dtypes import is_float
from rabbet._graph.operands import as_tensor, converted
from rabbet._graph.pytree import flatten
from rabbet._graph.refusal import dtype_error, shape_error, usage_error
from rabbet._graph.shapes import as_integer, as_sequence
from rabbet._graph.tensor import Tensor, type_text
from rabbet._transforms.backward import Tape, or_zeros
from rabbet._transforms.calling import Tree, as_op, is_tensor
from rabbet._transforms.tracing import traced

T = TypeVar("T")


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, whose result is a float of rank 0.

    It is taken with respect to the positional argument `argnums`, or to each of several, and is
    nested as that argument is. With `has_aux`, `f` returns `(result, aux)`, and the function
    returns `(gradient, aux)`.
    """

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        value, gradient = _value_and_gradient(f, argnums, has_aux, args, kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return as_op("grad", f, call)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the function returns `(what f returns, gradient)`."""

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _value_and_gradient(f, argnums, has_aux, args, kwargs)

    return as_op("value_and_grad", f, call)


@operation
def stop_gradient(x: T) -> T:
    """`x`, which `grad` takes for a constant. It may be tensors in tuples, lists and dicts."""
    tree = Tree(x, is_tensor)
    return cast(T, tree.holding(map(composites.stop_gradient, tree.tensors)))


def _value_and_gradient(
    f: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Any]:
    positions = _positions(argnums, len(args))
    given = Tree(tuple(args[position] for position in positions))
    inputs = given.tensors
    for x in inputs:
        if not is_float(x.dtype):
            problem = f"there is no gradient with respect to {type_text(x)}"
            fix = "convert it with ops.astype, or pass it in an argument that argnums leaves out"
            raise dtype_error("grad.argument", problem, fix)
    aux: list[Tree] = []

    def body(parameters: list[Tensor]) -> list[Tensor]:
        own = dict(zip(positions, given.holding(parameters), strict=True))
        returned = call_user(f, *(own.get(i, x) for i, x in enumerate(args)), **kwargs)
        if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
            problem = f"the function gives {flatten(returned)[1]}, which is not a pair"
            raise shape_error("grad.aux", problem, "with has_aux, return `result, aux`")
        aux.append(Tree(returned[1] if has_aux else None, is_tensor))
        return [_scalar(returned[0] if has_aux else returned), *aux[0].tensors]

    with traced(body, inputs) as (block, captured, _):
        wanted = [True] * len(inputs) + [False] * len(captured)
        tape = Tape(block, inputs + captured, wanted)
        value, *others = tape.outputs
        cotangents = tape.pull_back([or_zeros(None, value) + 1, *[None] * len(others)])
    pairs = zip(cotangents, inputs, strict=False)
    gradients = given.holding(converted(or_zeros(g, x), x.dtype) for g, x in pairs)
    result = (value, aux[0].holding(others)) if has_aux else value
    return result, gradients if isinstance(argnums, Sequence) else gradients[0]


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = [as_integer(number, "each of argnums") for number in as_sequence(argnums)]
    if not all(-count <= number < count for number in numbers):
        problem = f"argnums is {argnums}, but {count} arguments are given by position"
        raise usage_error("grad.argnums", problem, "pass those that it names by position")
    positions = [number % count for number in numbers]
    if len(set(positions)) < len(positions):
        raise usage_error("grad.argnums", f"{argnums} repeats an argument", "name each once")
    return positions


def _scalar(result: Any) -> Tensor:
    if result is None or isinstance(result, tuple | list | dict):
        problem = f"the function gives {'None' if result is None else flatten(result)[1]}"
        raise shape_error("grad.scalar", problem, "return one tensor, or pass has_aux=True")
    y = as_tensor(result)
    problem = f"the function gives {type_text(y)}, and a gradient is that of a float of rank 0"
    if y.ndim:
        raise shape_error("grad.scalar", problem, "sum it, or use rabbet.vmap(rabbet.grad(f))")
    if not is_float(y.dtype):
        raise dtype_error("grad.result", problem, "compute it in floats")
    return y
