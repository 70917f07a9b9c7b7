"""Finds the values of tensors while the graph is still being built.

Every node is converted to ops, shape arithmetic included. When a converter needs a tensor's value,
such as the target of a Reshape, the ops that lead to it are evaluated here: constants by the
reference interpreter, and dimensions as extents. Those ops are then dead, and are swept away.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from mlir import ir

from rabbet._from_onnx import limits
from rabbet._frontend import size_arithmetic
from rabbet._frontend.size_arithmetic import Ratio
from rabbet._frontend.sizes import Sizes
from rabbet._graph.dtypes import DType, is_float
from rabbet._graph.tensor import Tensor, value_of
from rabbet_dialect import reference
from rabbet_dialect.constants import to_array
from rabbet_dialect.types import attribute_values, dtype_of, extent_of, shape_of
from rabbet_runtime.errors import ModelError
from rabbet_runtime.extent import Expr, Extent, is_nonnegative, product, symbol, symbols
from rabbet_runtime.memory import Array

_LONGEST_EXPRESSION = 400

_VARIABLE = "\0"
"""Starts the name of a variable in a term. Unlike a size's symbol, it may be negative."""


@dataclass(frozen=True)
class Unknown:
    """A value that import cannot find, and what it would take to find it."""

    inputs: frozenset[str] = frozenset()
    symbols: frozenset[str] = frozenset()
    is_data: bool = False
    """It is computed from a model's data, and so is likely to change on every call."""
    is_hopeless: bool = False
    """No specialising would help: it differs between trips of a loop, or is too large."""
    term: Extent | None = None
    """One element, over variables: `(past + n) - past` is `n`, and equal sizes share a symbol."""

    def __or__(self, other: Unknown) -> Unknown:
        return Unknown(
            self.inputs | other.inputs,
            self.symbols | other.symbols,
            self.is_data or other.is_data,
            self.is_hopeless or other.is_hopeless,
        )


DATA = Unknown(is_data=True)
HOPELESS = Unknown(is_data=True, is_hopeless=True)
_COUNTER = replace(HOPELESS)

Known: TypeAlias = Array | Unknown
"""A plain array, an object array with some `Expr`, `Ratio` or `Unknown` elements, or nothing."""


class Evaluator:
    """What is known of the values in one graph."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self._known: ChainMap[ir.Value[Any], Known] = ChainMap()
        self._counters: ChainMap[ir.Value[Any], Tensor] = ChainMap()
        self._bound: dict[str, Unknown] = {}
        self._symbols: ChainMap[Extent | None, Extent] = ChainMap()  # by the term that each binds
        self._variables: dict[Hashable, Extent] = {}

    @contextmanager
    def region(self) -> Iterator[None]:
        """What is found inside a branch or a loop is forgotten after it, which may be erased."""
        outer = self._known, self._counters, self._symbols
        self._known, self._counters = self._known.new_child(), self._counters.new_child()
        self._symbols = self._symbols.new_child()
        try:
            yield
        finally:
            self._known, self._counters, self._symbols = outer

    def declare(self, tensor: Tensor, known: Known) -> None:
        """Say what is known of a tensor that no op computes plainly, such as an input."""
        self._known[value_of(tensor)] = known

    def declare_counter(self, tensor: Tensor) -> None:
        """A loop's counter gets a symbol if a shape turns out to need it."""
        self._counters[value_of(tensor)] = tensor

    def counts_trips(self, extent: Extent) -> bool:
        """Whether `extent` depends on the counter of a loop."""
        return any(self._bound.get(name) is _COUNTER for name in symbols(extent))

    def bind(self, size: Tensor, hint: str) -> Extent:
        """A size, an int64 of rank 0, as an extent: a fresh symbol unless its value is known."""
        self.evaluate(size)
        known = self._by_element(value_of(size))
        assert not isinstance(known, Unknown)
        if isinstance(element := known.item(), int | Expr):
            return self.abbreviated(element)
        if element.term not in self._symbols:
            self._symbols[element.term] = self._fresh_symbol(size, hint, element)
        return self._symbols[element.term]

    def abbreviated(self, size: Extent) -> Extent:
        """`size`, or a fresh symbol for it if it depends on data and holds a comparison.

        Detection models clamp one such size by another many times over, and each clamp would
        multiply the expression's length.
        """
        if self._sizes.is_free(size) or not size_arithmetic.has_comparison(size):
            return size
        if size not in self._symbols:
            tensor, obstacle = self._sizes.graph.extent(size), self.obstacle_of([size])
            self._symbols[size] = self._fresh_symbol(tensor, "size", obstacle)
        return self._symbols[size]

    def obstacle(self, known: Known) -> Unknown:
        """What stands between `known` and a plain array."""
        if isinstance(known, Unknown):
            return known
        return self.obstacle_of(known.flat if known.dtype == object else ())

    def knows_any(self, tensor: Tensor) -> bool:
        """Whether any element of `tensor` is known, as a number or as an extent."""
        known = self.evaluate(tensor)
        return not isinstance(known, Unknown) and not all(
            isinstance(e, Unknown) for e in known.flat
        )

    def evaluate(self, tensor: Tensor) -> Known:
        """All that can be found of the value of `tensor`."""
        pending = [value_of(tensor)]
        while pending:
            value = pending[-1]
            if value in self._known:
                pending.pop()
            elif value in self._counters:
                counter = self._fresh_symbol(self._counters[value], "trip", _COUNTER)
                self._known[value] = _objects([counter], ())
            elif isinstance(op := value.owner, ir.Block) or _runs_a_body(op.operation):
                self._known[value] = HOPELESS
            elif missing := [operand for operand in op.operands if operand not in self._known]:
                pending += missing
            else:
                results = self._apply(op.opview, list(map(self._by_element, op.operands)))
                self._known.update(zip(op.results, results, strict=True))
        return self._known[value_of(tensor)]

    def _by_element(self, value: ir.Value[Any]) -> Known:
        """What is known of `value`, with a variable for each element if it is short and unknown."""
        known = self._known[value]
        if isinstance(known, Unknown):
            shape: Any = shape_of(value.type)
            if all(isinstance(e, int) for e in shape) and 0 < math.prod(shape) <= 2 * limits.RANK:
                elements = [self._variable(known, object()) for _ in range(math.prod(shape))]
                known = self._known[value] = _objects(elements, shape)
        return known

    def _variable(self, obstacle: Unknown, key: Hashable) -> Unknown:
        fresh = symbol(f"{_VARIABLE}{len(self._variables)}")
        return replace(obstacle, term=self._variables.setdefault(key, fresh))

    def _fresh_symbol(self, size: Tensor, hint: str, obstacle: Unknown) -> Extent:
        extent = size.graph.bind(size, hint)
        self._bound.update(dict.fromkeys(symbols(extent), obstacle))
        return extent

    def obstacle_of(self, elements: Iterable[object]) -> Unknown:
        """What stands between some extents, or elements of an object array, and plain numbers."""
        total = Unknown()
        for element in elements:
            extent = element.numerator if isinstance(element, Ratio) else element
            if isinstance(extent, Unknown):
                total |= extent
            elif isinstance(extent, Expr):
                for name in symbols(extent):
                    if len(sources := self._sizes.broadcast_from(symbol(name))) > 1:
                        total |= self.obstacle_of(sources)
                    else:
                        total |= self._bound.get(name) or Unknown(symbols=frozenset([name]))
        return total

    def _apply(self, op: ir.OpView, operands: list[Known]) -> Sequence[Known]:
        name = op.operation.name.removeprefix("rabbet.")
        if name == "constant":
            return [to_array(op.attributes["value"])]
        if name == "extent":
            return [_settled(_objects([extent_of(op.attributes["value"])], ()), np.dtype("int64"))]

        shape, options = shape_of(op.results[0].type), attribute_values(op)
        extents = [*shape, *options.get("starts", ()), *options.get("low", ())]
        arrays = [operand for operand in operands if not isinstance(operand, Unknown)]
        is_static = all(isinstance(extent, int) for extent in extents)
        if isinstance(count := product(shape), int) and count > limits.FOLDED_ELEMENTS:
            return [HOPELESS] * len(op.results)
        if is_static and len(arrays) == len(operands):
            if all(array.dtype != object for array in arrays):
                return reference.evaluate(op, arrays)
            if (result := self._apply_symbolically(name, op, arrays)) is not None:
                return [_settled(result, dtype_of(op.results[0].type))]
        is_shape_arithmetic = name in _MOVES or name in _ELEMENTWISE
        total = self.obstacle_of(extents) | (Unknown() if is_shape_arithmetic else DATA)
        return [reduce(Unknown.__or__, map(self.obstacle, operands), total)] * len(op.results)

    def _apply_symbolically(self, name: str, op: ir.OpView, arrays: list[Array]) -> Array | None:
        if name in _MOVES:
            return _MOVES[name](*arrays, **attribute_values(op))
        if name in _ELEMENTWISE:
            return self._map(name, op, arrays)
        if name == "reduce" and arrays[0].ndim == 1 and not _has_unknown(arrays[0]):
            kind = attribute_values(op)["kind"]
            combiner = {"sum": "add", "prod": "mul"}.get(kind, kind)
            total = reduce(lambda a, b: self._element(combiner, op, [a, b]), arrays[0])
            return _objects([total], ())
        return None

    def _map(self, name: str, op: ir.OpView, arrays: list[Array]) -> Array:
        """An elementwise op. Plain elements get the reference's results, to the bit."""
        rows = list(zip(*(array.astype(object).flat for array in arrays), strict=True))
        plain = [
            np.array([0 if _is_symbolic(e) else e for e in array.flat], dtype_of(operand.type))
            for array, operand in zip(arrays, op.operands, strict=True)
        ]
        (results,) = reference.evaluate(op, [array.reshape(arrays[0].shape) for array in plain])
        elements = [
            self._element(name, op, row) if any(map(_is_symbolic, row)) else result
            for row, result in zip(rows, results.astype(object).flat, strict=True)
        ]
        return _objects(elements, results.shape)

    def _element(self, name: str, op: ir.OpView, operands: Sequence[Any]) -> object:
        if name == "select" and not _is_symbolic(operands[0]):
            return operands[1] if operands[0] else operands[2]
        if _has_unknown(operands):
            result = self._term(name, op, operands)
        else:
            result = self._rule(name, op, [int(e) if isinstance(e, bool) else e for e in operands])
        if result is None or len(str(result)) > _LONGEST_EXPRESSION:
            options = attribute_values(op).get("predicate"), dtype_of(op.results[0].type)
            key = name, dtype_of(op.operands[0].type), *options, *operands
            return self._variable(self.obstacle_of(operands), key)
        if isinstance(result, Expr) and any(s.startswith(_VARIABLE) for s in symbols(result)):
            return replace(self.obstacle_of(operands), term=result)
        if isinstance(result, Ratio) and isinstance(result.numerator, int):
            return result.numerator / result.denominator
        return result

    def _term(self, name: str, op: ir.OpView, operands: Sequence[Any]) -> Extent | Ratio | None:
        """Only these rules hold for variables of either sign."""
        source, target = dtype_of(op.operands[0].type), dtype_of(op.results[0].type)
        if source.kind != "i" or target.kind != "i" or not 4 <= source.itemsize <= target.itemsize:
            return None
        terms: list[Any] = [e.term if isinstance(e, Unknown) else e for e in operands]
        if name in ("add", "sub", "mul", "neg"):
            return size_arithmetic.INTEGER_RULES[name](*terms)
        return terms[0] if name == "cast" else None

    def _rule(self, name: str, op: ir.OpView, operands: list[Any]) -> Extent | Ratio | None:
        source = dtype_of(op.operands[len(op.operands) - 1].type)
        if name == "cast":
            return self._cast(operands[0], dtype_of(op.results[0].type))
        if is_float(source):
            return _float_rule(name, operands)
        if name == "compare":
            return size_arithmetic.COMPARISONS[attribute_values(op)["predicate"]](*operands)
        if name == "select":
            return size_arithmetic.choose(*operands)
        if name in ("div", "rem"):
            quotient = self._quotient(*operands)
            if name == "div" or quotient is None:
                return quotient
            return operands[0] - operands[1] * quotient if operands[1] != 0 else 0
        rules = (
            size_arithmetic.BOOLEAN_RULES if source.kind == "b" else size_arithmetic.INTEGER_RULES
        )
        return rules[name](*operands) if name in rules else None

    def _cast(self, value: Extent | Ratio, dtype: DType) -> Extent | Ratio | None:
        """Dimensions fit 32 bits, and are exact in float32, but in nothing narrower."""
        if dtype.kind == "b":
            return None if isinstance(value, Ratio) else 1 - size_arithmetic.equal(value, 0)
        if dtype.itemsize < 4 or dtype.kind == "u":
            return None
        ratio = value if isinstance(value, Ratio) else Ratio(value)
        return ratio if is_float(dtype) else self._quotient(ratio.numerator, ratio.denominator)

    def _quotient(self, a: Extent, b: Extent) -> Extent | None:
        if b == 1 or not is_nonnegative(b):
            return a if b == 1 else None
        if (
            size_arithmetic.is_at_least(a, 0) is None
            and self._sizes.is_free(a)
            and size_arithmetic.grows(a)
        ):
            self._sizes.require(0, "<=", a, "a size to be divided is taken to be positive")
            return a // b
        return size_arithmetic.truncated_division(a, b)


def _runs_a_body(op: ir.Operation) -> bool:
    return len(op.regions) > 0 or op.name == "func.call"


def _float_rule(name: str, operands: list[Any]) -> Ratio | None:
    if name in size_arithmetic.UNARY_FLOAT_RULES:
        return size_arithmetic.UNARY_FLOAT_RULES[name](operands[0])
    if name in size_arithmetic.EXACT_FLOAT_RULES:
        a, b = map(Ratio.of, operands)
        return None if a is None or b is None else size_arithmetic.EXACT_FLOAT_RULES[name](a, b)
    return None


def _has_unknown(elements: Iterable[object]) -> bool:
    return any(isinstance(element, Unknown) for element in elements)


def _is_symbolic(element: object) -> bool:
    return isinstance(element, Expr | Ratio | Unknown)


def _objects(elements: Sequence[object], shape: Sequence[int]) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _settled(array: Array, dtype: DType) -> Array:
    """`array` as a plain array, if no symbolic element is left in it."""
    if any(map(_is_symbolic, array.flat)):
        return array
    try:
        return array.astype(dtype)
    except OverflowError:
        raise ModelError(f"the sizes {array.tolist()} overflow {dtype}") from None


def _slice(x: Array, starts: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> Array:
    bounds = zip(starts, sizes, strides, strict=True)
    return x[tuple(slice(start, start + size * step, step) for start, size, step in bounds)]


def _gather(x: Array, *indices: Array, batch_dims: int) -> Array | None:
    if batch_dims or any(index.dtype == object for index in indices):
        return None
    for index, size in zip(indices, x.shape, strict=False):
        if ((index < -size) | (index >= size)).any():
            raise ModelError(f"it reads the entries {index.tolist()} of a list of {size} sizes")
    return np.asarray(x[indices], object)


# The ops that only move elements, on object arrays.
_MOVES: dict[str, Callable[..., Array | None]] = {
    "reshape": lambda x, shape: x.reshape(shape),
    "broadcast": lambda x, shape: np.broadcast_to(x, shape),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "reverse": lambda x, axes: np.flip(x, axes),
    "slice": _slice,
    "concat": lambda *parts, axis: np.concatenate([part.astype(object) for part in parts], axis),
    "gather": _gather,
}

_ELEMENTWISE = frozenset(
    {"cast", "compare", "select", "div", "rem", "floor", "round", "sqrt", "pow"}
    | {*size_arithmetic.INTEGER_RULES, *size_arithmetic.BOOLEAN_RULES}
)
