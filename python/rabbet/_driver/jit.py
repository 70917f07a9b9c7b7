"""`jit`: a Python function of tensors, called like a function of arrays."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np

from rabbet import ops
from rabbet._driver.compile import compile
from rabbet._driver.free_dimensions import Free, FreeDimensions
from rabbet._driver.model import Model
from rabbet._frontend.specialise import MOST_SIGNATURES, Specialiser
from rabbet._graph.graph import Graph
from rabbet._graph.guesses import Comparisons
from rabbet._graph.pytree import Structure, flatten, static_key
from rabbet._graph.tensor import Tensor
from rabbet_runtime.errors import Error, RequirementError, VerifyError


@overload
def jit(function: Callable[..., Any], /, **options: Any) -> Jitted: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """A decorator: trace and compile `function` once for each signature that it is called with.

    A signature is the shape and dtype of each array, and the value of every other argument. Arrays
    may be inside tuples, lists and dicts, and so may the results. `dims={"x": ("batch", None)}`
    leaves the named dimensions of the argument `x` free. Other `options` go to `compile`.
    """
    if function is None:
        return lambda function: Jitted(function, options)
    return Jitted(function, options)


class _Results(NamedTuple):
    """A name for each leaf. The graph has no output for one that is None."""

    structure: Structure
    names: list[str]


class Jitted:
    """A function under `jit`."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._options = dict(options)
        self._dims = FreeDimensions(function, self._options.pop("dims", None) or {})
        self._specialiser = Specialiser(MOST_SIGNATURES)
        self._traced: list[dict[str, str]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        if any(isinstance(leaf, Tensor) for leaf in leaves):
            return self._function(*args, **kwargs)  # another trace calls it, and takes its ops
        leaves = _with_arrays(leaves)
        free = self._dims.of(leaves, structure)
        try:
            return self._run(leaves, structure, free)
        except RequirementError as refusal:
            if not free or refusal.origin is None:  # It is `dims` itself that the call breaks.
                raise
            try:
                return self._run(leaves, structure, {})
            except VerifyError:
                raise refusal from None

    def _run(self, leaves: list[Any], structure: Structure, free: Free) -> Any:
        signature = [(x.shape, x.dtype) if _is_array(x) else static_key(x) for x in leaves]
        for position, (_, shape) in free.items():
            signature[position] = shape, leaves[position].dtype
        build = functools.partial(self._compile, leaves, structure, free)
        if (found := self._specialiser.find((structure, *signature), build, self._cause)) is None:
            return self._run(leaves, structure, {})
        model, results = found
        outputs = model.run(_inputs(leaves, free))
        return results.structure.fill(map(outputs.get, results.names))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph that a call with these arguments would compile."""
        leaves, structure = flatten((args, kwargs))
        leaves = _with_arrays(leaves)
        return self._trace(leaves, structure, self._dims.of(leaves, structure), Comparisons())[0]

    def _compile(
        self, leaves: list[Any], structure: Structure, free: Free
    ) -> tuple[Model, _Results] | None:
        """None if the function raises after a guess, as `assert n == 3` does with `n` free."""
        self._traced = [*self._traced[-1:], _described(*structure.fill(leaves))]
        comparisons = Comparisons()
        try:
            graph, results = self._trace(leaves, structure, free, comparisons)
        except Exception as error:
            if isinstance(error, Error) or not (free and comparisons.has_guessed):
                raise
            return None
        options = dict(self._options)
        if options.get("tune"):
            options["tune_inputs"] = _inputs(leaves, free)
        return compile(graph, **options), results

    def _cause(self) -> str:
        """How the last signature differs from the one before it."""
        before, last = self._traced
        changes = [
            f"argument {name} is {last.get(name, 'absent')}, and was {before.get(name, 'absent')}"
            for name in before | last
            if before.get(name) != last.get(name)
        ]
        function = getattr(self._function, "__name__", "the function")
        return f"{function} is traced for each signature" + "".join(f"; {c}" for c in changes)

    def _trace(
        self, leaves: list[Any], structure: Structure, free: Free, comparisons: Comparisons
    ) -> tuple[Graph, _Results]:
        title = getattr(self._function, "__name__", "main").strip("<>")
        with Graph(title) as graph, comparisons.watched():
            shapes = dict(free.values())
            arrays = _inputs(leaves, free).items()
            inputs = (graph.input(name, shapes.get(name, x.shape), x.dtype) for name, x in arrays)
            args, kwargs = structure.fill(next(inputs) if _is_array(x) else x for x in leaves)
            outputs, results = flatten(self._function(*args, **kwargs))
            names = [f"output{position}" for position in range(len(outputs))]
            for name, output in zip(names, outputs, strict=True):
                if output is not None:
                    graph.output(name, ops.asarray(output))
        return graph, _Results(results, names)


def _described(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, str]:
    """What a trace depends on, in words, by the position or keyword of each argument."""

    def describe(value: object) -> str:
        leaves, _ = flatten(value)
        texts = [f"{x.dtype}{list(x.shape)}" if _is_array(x) else reprlib.repr(x) for x in leaves]
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"

    return {repr(name): describe(value) for name, value in (*enumerate(args), *kwargs.items())}


def _inputs(leaves: list[Any], free: Free) -> dict[str, Any]:
    """An array with free dimensions has its argument's name, for a call that they do not fit."""
    arrays = enumerate([position for position, x in enumerate(leaves) if _is_array(x)])
    return {free[at][0] if at in free else f"input{i}": leaves[at] for i, at in arrays}


def _with_arrays(leaves: list[Any]) -> list[Any]:
    """Another library's array may be hashable, and must not be taken for a value to fix."""
    return [np.asanyarray(x) if hasattr(type(x), "__array__") else x for x in leaves]


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)
