"""Matches a call's arguments to a program's inputs, and solves their shapes for the symbols."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rabbet_runtime.arrays import Operand, as_operand
from rabbet_runtime.errors import InputError, RequirementError, UnsupportedError
from rabbet_runtime.extent import (
    Evaluator,
    Expr,
    Quotient,
    Symbol,
    evaluate,
    ranges,
    symbol_name,
    symbols,
)
from rabbet_runtime.memory import numpy_dtype
from rabbet_runtime.program import TensorSpec
from rabbet_runtime.seeds import KEYS, keys_of

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """An axis of an input whose extent is not a constant."""

    input: int
    axis: int
    extent: Expr
    symbols: frozenset[str]
    is_bare_symbol: bool


class Signature:
    """The inputs of a program. The caller's are those that are `given`: all but the random keys.

    If it `is_partial`, it has only some of them, and leaves out the axes that those do not settle.
    """

    def __init__(self, inputs: Sequence[TensorSpec], is_partial: bool = False) -> None:
        self.inputs = tuple(inputs)
        self.is_random = self.inputs[-1:] == (KEYS,)
        self.given = self.inputs[:-1] if self.is_random else self.inputs
        self._names = tuple(spec.name for spec in self.given)
        self._name_set = set(self._names)
        self._dtypes = tuple(numpy_dtype(spec.dtype) for spec in self.given)
        self.axes = [
            Axis(position, axis, extent, symbols(extent), symbol_name(extent) is not None)
            for position, spec in enumerate(inputs)
            for axis, extent in enumerate(spec.shape)
            if isinstance(extent, Expr)
        ]
        self.solved_from = self._choose_axes(is_partial)
        self.axes = [axis for axis in self.axes if axis.symbols <= self.solved_from.keys()]
        self.ranges = ranges(axis.extent for axis in self.axes)
        self._ranks = [len(spec.shape) for spec in inputs]
        self._shapes = Evaluator([spec.shape for spec in inputs])

    def arrays(
        self, positional: Sequence[object], named: Mapping[str, object], seed: int = 0
    ) -> list[Operand]:
        """One array of the right dtype for each input, in order, as in the first call of `seed`."""
        if named or len(positional) != len(self._names):
            positional = self._arrange(positional, named)
        arrays = list(map(as_operand, self._names, positional, self._dtypes))
        return [*arrays, keys_of(seed, 0)] if self.is_random else arrays

    def solve(self, shapes: Sequence[Shape]) -> dict[str, int]:
        """The value of each symbol for inputs of `shapes`."""
        if list(map(len, shapes)) != self._ranks:
            self._check_constant_extents(shapes)
        values: dict[str, int] = {}
        for name, axis in self.solved_from.items():
            given = shapes[axis.input][axis.axis]
            values[name] = given if axis.is_bare_symbol else _root(axis.extent, name, given, values)
        agrees = self._shapes(values) == list(shapes)
        if not agrees:
            self._check_constant_extents(shapes)
        for name, allowed in self.ranges:
            if not allowed.holds(values[name]):
                axis = self.solved_from[name]
                mismatch = _mismatch(self.inputs[axis.input], shapes[axis.input])
                sizes = f"{name} is {values[name]}, but must be {allowed.words}"
                raise InputError(f"{mismatch}: {sizes}")
        for axis in () if agrees else self.axes:
            if evaluate(axis.extent, values) != shapes[axis.input][axis.axis]:
                raise self._clash(axis, shapes[axis.input], values)
        return values

    def describe(self, names: Iterable[str], values: Mapping[str, object]) -> str:
        """Say what the symbols `names` are in this call, and which inputs have them."""
        parts = []
        for name in sorted(names):
            places = [self.place(axis) for axis in self.axes if name in axis.symbols]
            source = ", ".join(places) or "computed from the inputs' values"
            parts.append(f"{name} = {values[name]} ({source})")
        return "; ".join(parts)

    def _check_constant_extents(self, shapes: Sequence[Shape]) -> None:
        for spec, shape in zip(self.inputs, shapes, strict=True):
            _check_constant_extents(spec, shape)

    def _arrange(self, positional: Sequence[object], named: Mapping[str, object]) -> list[object]:
        rest = self._names[len(positional) :]
        if named.keys() != (set(rest) if positional else self._name_set) or len(positional) > len(
            self._names
        ):
            raise self._wrong_names(len(positional), named)
        return [*positional, *map(named.__getitem__, rest)]

    def _wrong_names(self, count: int, named: Mapping[str, object]) -> InputError:
        faults = {
            "missing": [name for name in self._names[count:] if name not in named],
            "unknown": [name for name in named if name not in self._names],
            "repeated": [name for name in self._names[:count] if name in named],
        }
        parts = [
            f"{fault} input{'s' * (len(names) > 1)} {', '.join(map(repr, names))}"
            for fault, names in faults.items()
            if names
        ]
        if count > len(self._names):
            parts.append(f"too many inputs: expected {len(self._names)}, given {count}")
        takes = ", ".join(map(str, self.given)) or "no inputs"
        return InputError(f"{'; '.join(parts)}. The model takes {takes}")

    def _choose_axes(self, is_partial: bool) -> dict[str, Axis]:
        """Pick for each symbol an axis in which it is the only unknown, in the order of solving."""
        chosen: dict[str, Axis] = {}
        pending = sorted(self.axes, key=lambda axis: not axis.is_bare_symbol)
        while pending:
            solved = len(chosen)
            for axis in pending:
                unknown = [name for name in axis.symbols if name not in chosen]
                if len(unknown) == 1 and unknown[0] not in _rounded_symbols(axis.extent):
                    chosen[unknown[0]] = axis
            pending = [axis for axis in pending if not axis.symbols <= chosen.keys()]
            if len(chosen) == solved and is_partial:
                break
            if len(chosen) == solved:
                raise UnsupportedError(
                    f"{self.place(pending[0])} is {pending[0].extent}, and the shapes of the "
                    "inputs do not determine its symbols; give the axis a name of its own"
                )
        return chosen

    def _clash(self, axis: Axis, shape: Shape, values: Mapping[str, int]) -> RequirementError:
        spec = self.inputs[axis.input]
        message = f"{_mismatch(spec, shape)}: axis {axis.axis} is {shape[axis.axis]}"
        known = [
            f"{name} = {values[name]} from {self.place(self.solved_from[name])}"
            for name in sorted(axis.symbols)
            if self.solved_from[name] is not axis
        ]
        if len(known) == len(axis.symbols):
            message += f", but must be {evaluate(axis.extent, values)}"
        else:
            message += f", which {axis.extent} cannot be"
        return RequirementError(message + (f", as {' and '.join(known)}" if known else ""))

    def place(self, axis: Axis) -> str:
        return f"axis {axis.axis} of input {self._names[axis.input]!r}"


def _rounded_symbols(extent: Expr) -> set[str]:
    """The symbols inside a division or a minimum, which the value of `extent` cannot pin down."""
    atoms = [atom for term in extent.terms for atom in term if not isinstance(atom, Symbol)]
    lossy = [atom for atom in atoms if not (isinstance(atom, Quotient) and atom.whole)]
    return {name for atom in lossy for operand in atom.operands for name in symbols(operand)}


def _check_constant_extents(spec: TensorSpec, shape: Shape) -> None:
    if len(shape) != len(spec.shape):
        ranks = f"the rank is {len(shape)}, but must be {len(spec.shape)}"
        raise InputError(f"{_mismatch(spec, shape)}: {ranks}")
    for axis, (expected, given) in enumerate(zip(spec.shape, shape, strict=True)):
        if isinstance(expected, int) and expected != given:
            sizes = f"axis {axis} is {given}, but must be {expected}"
            raise InputError(f"{_mismatch(spec, shape)}: {sizes}")


def _mismatch(spec: TensorSpec, shape: Shape) -> str:
    return f"input {spec.name!r}: expected shape {spec.shape}, given {tuple(shape)}"


def _root(extent: Expr, name: str, given: int, values: Mapping[str, int]) -> int:
    """The least value of `name` at which `extent`, which is taken to be monotonic, reaches `given`.

    The caller checks the answer. If `extent` does not vary (`batch * n` for no batch), it is 0.
    """

    def at(value: int) -> int:
        return evaluate(extent, {**values, name: value})

    start = at(0)
    slope = at(1) - start
    guess = (given - start) // slope if slope else 0
    if guess >= 0 and at(guess) == given:
        return guess
    candidates = range(1 << 48)
    sign = 1 if at(candidates[-1]) >= start else -1
    return bisect_left(candidates, sign * given, key=lambda value: sign * at(value))
