"""A kernel's signature, such as "(m, k), (k, n) -> (m, n)", and the shapes that it gives a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rabbet._graph.refusal import shape_error, usage_error
from rabbet._graph.shapes import Shape
from rabbet_runtime.extent import Extent, parse_list, substitute, symbol_name, symbols


@dataclass(frozen=True)
class Signature:
    text: str
    arguments: list[Shape]
    results: list[Shape]

    @staticmethod
    def parse(text: str) -> Signature:
        try:
            if not isinstance(text, str):
                raise ValueError("it is not a string")
            arguments, _, results = text.partition("->")
            return Signature(text, list(_shapes(arguments)), list(_shapes(results)))
        except ValueError as error:
            problem = f"{text!r} is not a signature: {error}"
            fix = 'write it as in @kernel.define("(m, k), (k, n) -> (m, n)")'
            raise usage_error("kernel.signature", problem, fix) from None

    @property
    def names(self) -> list[str]:
        """Those of its extents, sorted."""
        shapes = self.arguments + self.results
        return sorted({name for shape in shapes for extent in shape for name in symbols(extent)})

    def result_shapes(
        self, given: Mapping[str, Shape], keywords: Mapping[str, Extent]
    ) -> list[Shape]:
        """A name gets its extent from a keyword, or from the first axis that has it alone."""
        values = dict(keywords)
        pairs = list(zip(given.items(), self.arguments, strict=True))
        for (_, shape), declared in pairs:
            for extent, form in zip(shape, declared, strict=False):
                if (name := symbol_name(form)) is not None and len(shape) == len(declared):
                    values.setdefault(name, extent)
        for (argument, shape), declared in pairs:
            expected = _filled(declared, values)
            is_known = all(symbols(form) <= values.keys() for form in declared)
            if len(shape) != len(declared) or (is_known and shape != expected):
                problem = f"`{argument}` has the shape {shape}, but '{self.text}' needs {expected}"
                raise shape_error("kernel.shapes", problem, "pass arguments that fit the signature")
        if missing := [name for name in self.names if name not in values]:
            problem = f"no argument of '{self.text}' gives the extent {missing[0]}"
            raise shape_error("kernel.shapes", problem, f"pass it by keyword, as {missing[0]}=...")
        return [_filled(shape, values) for shape in self.results]


def _filled(shape: Sequence[Extent], values: Mapping[str, Extent]) -> Shape:
    return tuple(substitute(extent, values) for extent in shape)


def _shapes(text: str) -> Iterator[Shape]:
    depth, start = 0, 0
    for place, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if letter == "(" and depth == 1:
            start = place + 1
        elif letter == ")" and depth == 0:
            yield parse_list(
                text[start:place].strip().removesuffix(",").replace("//", " floordiv ")
            )
        elif depth <= 0 and letter != "," and not letter.isspace():
            raise ValueError(f"{letter!r} is outside the parentheses of a shape")
    if depth:
        raise ValueError("a parenthesis is not closed")
