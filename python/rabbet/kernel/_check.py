"""`kernel.check`: a kernel against a reference, at the sizes where tiles end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from rabbet._driver.compile import compile
from rabbet._graph.dtypes import DType, as_dtype, is_bool, is_float, is_half
from rabbet._graph.graph import Graph
from rabbet._graph.refusal import usage_error
from rabbet._graph.tensor import Tensor, value_of
from rabbet.kernel._define import Kernel
from rabbet.kernel._trace import at_users_line
from rabbet_dialect import tiles
from rabbet_dialect.diagnostics import origin_of
from rabbet_runtime.errors import Error
from rabbet_runtime.extent import evaluate, substitute
from rabbet_runtime.memory import Array

_TARGETS: dict[str, dict[str, Any]] = {
    "cpu": {"target": "cpu"},
    "sim": {"target": "cuda", "device": "sim"},
}
# Around the usual sizes of tiles. The simulator is slow, so only one extent at a time is long.
_SHORT, _LONG = (1, 2, 5, 16, 17, 33), (64, 127, 261)
_BYTES_TOLERANCES = {2: 2e-2, 4: 1e-4, 8: 1e-9}


class CheckError(Error, AssertionError):
    """A kernel's result is not its reference's."""


def check(
    kernel: Kernel,
    reference: Callable[..., Any],
    /,
    *,
    shapes: Mapping[str, int] | None = None,
    dtypes: DTypeLike | Sequence[DTypeLike] = "float32",
    inputs: Callable[..., Sequence[Array]] | None = None,
    keywords: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    on: Sequence[str] = ("cpu", "sim"),
) -> None:
    """Raise a `CheckError`, with the line of the store, unless `kernel` agrees with `reference`.

    Both are given random arrays of `dtypes`, and `keywords`. `inputs` may turn those arrays into
    ones that suit the kernel. `shapes` fixes some extents of the signature, and the others go
    through the sizes at which tiles end. The interpreter runs first, then each target `on`. An
    element may be off by `tolerance`, as a share of the result's largest.
    """
    signature, keywords = kernel._signature, dict(keywords or {})
    fixed = {name: keywords[name] for name in signature.names if name in keywords}
    fixed |= shapes or {}
    count = len(signature.arguments)
    each: Sequence[Any] = dtypes if isinstance(dtypes, list | tuple) else [dtypes] * count
    types = list(map(as_dtype, each))
    if len(types) != count or not set(on) <= set(_TARGETS) or not set(fixed) <= {*signature.names}:
        problem = f"dtypes={dtypes!r}, shapes={shapes!r} or on={on!r} does not fit {kernel!r}"
        fix = "give a dtype for each argument, extents of the signature, and 'cpu' or 'sim'"
        raise at_users_line(usage_error("kernel.check", problem, fix))

    graph = Graph(kernel._name)
    declared = [[substitute(extent, fixed) for extent in shape] for shape in signature.arguments]
    arguments = list(map(graph.input, kernel._arguments, declared, types))
    results: tuple[Tensor, ...] = _as_tuple(kernel(*arguments, **keywords))
    for number, result in enumerate(results):
        graph.output(f"result{number}", result)
    runs: dict[str, Callable[..., dict[str, Any]]] = {"the interpreter": graph.evaluate}
    runs |= {name: compile(graph, **_TARGETS[name]).run for name in on}

    random = np.random.default_rng(0)
    loops = tiles.Tiled(value_of(results[0]).owner.operation).loops.values()
    beyond = {2 * loop.step + 1 for loop in loops if loop.step and 2 * loop.step >= _LONG[-1]}
    free = [name for name in signature.names if name not in fixed]
    for sizes in _edge_sizes(free, [*_LONG, *sorted(beyond)]):
        extents = [[evaluate(extent, sizes) for extent in shape] for shape in declared]
        if any(evaluate(n, sizes) < 0 for x in (*arguments, *results) for n in x.shape):
            continue
        arrays: Sequence[Array] = list(map(_random, [random] * count, extents, types))
        arrays = arrays if inputs is None else _as_tuple(inputs(*arrays))
        given = (x.astype("float32") if is_half(x.dtype) else x.copy() for x in arrays)
        expected = _as_tuple(reference(*given, **keywords))
        if len(expected) != len(results):
            raise CheckError(f"the reference gives {len(expected)} results, not {len(results)}")
        for where, run in runs.items():
            actual = run(dict(zip(kernel._arguments, arrays, strict=True))).values()
            for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
                if fault := _difference(np.asarray(got), np.asarray(wanted), tolerance):
                    at = ", ".join(f"{name}={size}" for name, size in (fixed | sizes).items())
                    message = f"{kernel._name} on {where}, at {at}: result {number} {fault}."
                    raise CheckError(message, _stores_of(results[number], number))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _edge_sizes(names: list[str], long_sizes: list[int]) -> Iterator[dict[str, int]]:
    """Smallest first, so that a fault is shown where it is easiest to follow."""
    yield dict.fromkeys(names, 1)
    for first in range(1, len(_SHORT)) if names else ():
        yield {name: _SHORT[(first + n) % len(_SHORT)] for n, name in enumerate(names)}
    for size in long_sizes:
        for long in names:
            yield {name: size if name == long else 3 + 2 * n for n, name in enumerate(names)}


def _random(random: np.random.Generator, shape: list[int], dtype: DType) -> Array:
    if is_float(dtype):
        return np.asarray(random.standard_normal(shape)).astype(dtype)
    return np.asarray(random.integers(0, 2 if is_bool(dtype) else 8, shape)).astype(dtype)


def _difference(actual: Array, expected: Array, tolerance: float | None) -> str | None:
    if actual.shape != expected.shape:
        return f"has the shape {actual.shape}, but the reference gives {expected.shape}"
    if is_float(actual.dtype):
        share = _BYTES_TOLERANCES.get(actual.itemsize, 0.25) if tolerance is None else tolerance
        actual, expected = actual.astype("float64"), expected.astype("float64")
        largest = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        is_wrong = ~np.isclose(actual, expected, rtol=0, atol=share * largest, equal_nan=True)
    else:
        is_wrong = np.asarray(actual != expected)
    if not is_wrong.any():
        return None
    first = tuple(np.argwhere(is_wrong)[0].tolist())
    return (
        f"differs in {is_wrong.sum()} of {is_wrong.size} elements. At {list(first)} it is "
        f"{actual[first]:.7g}, but the reference gives {expected[first]:.7g}"
    )


def _stores_of(result: Tensor, number: int) -> str:
    """The lines that store to a result."""
    tiled = tiles.Tiled(value_of(result).owner.operation)
    writes = [access for access in tiled.accesses_of(tiled.outputs[number]) if access.is_write]
    lines = dict.fromkeys(filter(None, (origin_of(write.op.location) for write in writes)))
    return "\n".join(lines) or "  Nothing is stored to it."
