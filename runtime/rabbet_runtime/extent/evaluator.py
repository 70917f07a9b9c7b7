"""Evaluates many extents at once, through a Python function that is generated for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from rabbet_runtime.extent.algebra import Atom, Expr, Extent, Quotient, Symbol, evaluate


@dataclass(frozen=True)
class Largest:
    """The largest of `extents`, and at least zero."""

    extents: tuple[Extent, ...]


Formula: TypeAlias = "Extent | Largest | list[Any] | tuple[Any, ...]"


class Evaluator:
    """Gives a formula with a number in place of each extent. Lists and tuples nest as they did.

    Generating the function costs as much as several calls without it, so the first goes without.
    """

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._function: Callable[[Mapping[str, int]], Any] | None = None
        self._is_used = False

    def __call__(self, values: Mapping[str, int]) -> Any:
        if self._function is None:
            if not self._is_used:
                self._is_used = True
                return _interpret(self._formula, values)
            self._function = _Generator().function(self._formula)
        return self._function(values)


def _interpret(formula: Formula, values: Mapping[str, int]) -> Any:
    if isinstance(formula, list | tuple):
        return type(formula)([_interpret(part, values) for part in formula])
    if isinstance(formula, Largest):
        return max([0, *[evaluate(extent, values) for extent in formula.extents]])
    return evaluate(formula, values)


class _Generator:
    """Writes an assignment for each distinct expression."""

    def __init__(self) -> None:
        self._variables: dict[str, str] = {}  # by the expression that each is assigned
        self._known: dict[Expr, str] = {}

    def function(self, formula: Formula) -> Callable[[Mapping[str, int]], Any]:
        result = self._formula(formula)
        lines = [f"{variable} = {text}" for text, variable in self._variables.items()]
        scope: dict[str, Any] = {}
        exec("\n ".join(["def evaluate(values):", *lines, f"return {result}"]), scope)
        function: Callable[[Mapping[str, int]], Any] = scope.pop("evaluate")
        return function

    def _assign(self, text: str) -> str:
        return self._variables.setdefault(text, f"v{len(self._variables)}")

    def _formula(self, formula: Formula) -> str:
        if isinstance(formula, list | tuple):
            parts = "".join(f"{self._formula(part)}, " for part in formula)
            return f"[{parts}]" if isinstance(formula, list) else self._assign(f"({parts})")
        if isinstance(formula, Largest):
            largest = str(max([0, *[e for e in formula.extents if isinstance(e, int)]]))
            for other in [self._extent(e) for e in formula.extents if isinstance(e, Expr)]:
                largest = self._assign(f"{other} if {other} > {largest} else {largest}")
            return largest
        return self._extent(formula)

    def _extent(self, extent: Extent) -> str:
        if not isinstance(extent, Expr):
            return f"{extent:d}"
        if extent not in self._known:
            terms = []
            for monomial, coefficient in extent.terms.items():
                factors = list(map(self._atom, monomial))
                if coefficient != 1 or not factors:
                    factors.append(f"{coefficient:d}")
                terms.append(" * ".join(factors))
            self._known[extent] = self._assign(" + ".join(terms))
        return self._known[extent]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._assign(f"values[{atom.name!a}]")
        a, b = map(self._extent, atom.operands)
        if isinstance(atom, Quotient):
            return self._assign(f"{a} // {b} if {b} else 0")
        return self._assign(f"{a} if {a} < {b} else {b}")
