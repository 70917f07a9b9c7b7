"""Reads from a call what the specialiser needs to know of it, for an ONNX model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from rabbet._driver.programs import Builder
from rabbet._driver.sources import OnnxSource
from rabbet._frontend.specialise import Invocation, Obstacle, Specialiser, Variant, Verdict
from rabbet_runtime.arrays import Operand, as_operand
from rabbet_runtime.errors import ModelError, VerifyError
from rabbet_runtime.extent import Extent, evaluate, substitute, symbol, symbol_name, symbols
from rabbet_runtime.memory import numpy_dtype
from rabbet_runtime.program import Program, Require, TensorSpec
from rabbet_runtime.signature import Signature

T = TypeVar("T")
R = TypeVar("R")


class Variants:
    """The variants of one ONNX model."""

    def __init__(self, builder: Builder) -> None:
        assert isinstance(builder.source, OnnxSource)
        self._source = builder.source
        self._fixed = builder.settings.shapes
        self._specialiser = Specialiser()

    @property
    def own_inputs(self) -> tuple[TensorSpec, ...]:
        return self._with_fixed_shapes(self._source.open().inputs)

    @property
    def own_outputs(self) -> tuple[TensorSpec, ...]:
        return self._with_fixed_shapes(self._source.open().outputs)

    def overrides(self, names: Mapping[str, object]) -> bool:
        """Whether any of `names` is an initializer that the model lists as an input."""
        return not names.keys().isdisjoint(self._source.optional_names())

    def read(self, positional: Sequence[object], named: Mapping[str, object]) -> Invocation:
        """The call that has these inputs, once they are checked against the model's."""
        model, required = self._source.open(), self.own_inputs
        optional = {spec.name: spec for spec in model.optional_inputs if spec.name in named}
        others = {name: value for name, value in named.items() if name not in optional}
        arrays = Signature(required).arrays(positional, others)
        inputs = {spec.name: array for spec, array in zip(required, arrays, strict=True)}
        inputs |= {name: _override(spec, named[name]) for name, spec in optional.items()}
        ranked = [spec for spec in required if spec.name not in model.unranked]
        renamed = _with_own_names(ranked, inputs)
        ranked = [renamed.get(spec.name, spec) for spec in ranked]
        sizes = Signature(ranked).solve([inputs[spec.name].shape for spec in ranked])
        overridden = {name: spec.shape for name, spec in renamed.items()}
        overridden |= {name: inputs[name].shape for name in (*optional, *model.unranked)}
        return Invocation(sizes, inputs, Variant(overridden=overridden))

    def serve(
        self,
        call: Invocation,
        build: Callable[[Variant], T | Obstacle],
        run: Callable[[T], R],
        at_fault: Callable[[T], Iterable[str]] = lambda _: (),
    ) -> tuple[R, Variant]:
        """`Specialiser.serve`, where a variant that cannot be built is the fault of the inputs."""

        def verdict_or_built(variant: Variant) -> T | Verdict:
            try:
                return build(variant)
            except (VerifyError, ModelError) as error:
                self._source.check_unchanged()
                return str(error)

        return self._specialiser.serve(call, verdict_or_built, run, at_fault)

    def _with_fixed_shapes(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(
            dataclasses.replace(spec, shape=tuple(substitute(e, self._fixed) for e in spec.shape))
            for spec in specs
        )


def _with_own_names(
    specs: Sequence[TensorSpec], inputs: Mapping[str, Operand]
) -> dict[str, TensorSpec]:
    """The inputs that have a name which this call gives several sizes, with one for each such axis.

    Exporters put one name, such as "length", on axes that have nothing to do with each other.
    """
    sizes: dict[str, set[int]] = {}
    for spec in specs:
        for extent, size in zip(spec.shape, inputs[spec.name].shape, strict=False):
            if name := symbol_name(extent):
                sizes.setdefault(name, set()).add(size)

    def own(spec: TensorSpec, axis: int, extent: Extent) -> Extent:
        if len(sizes.get(symbol_name(extent) or "", ())) < 2:
            return extent
        fresh = f"{spec.name}_dim{axis}"
        while fresh in sizes:
            fresh += "_"
        return symbol(fresh)

    return {
        spec.name: dataclasses.replace(spec, shape=shape)
        for spec in specs
        if (shape := tuple(own(spec, *each) for each in enumerate(spec.shape))) != spec.shape
    }


def _override(spec: TensorSpec, value: object) -> Operand:
    array = as_operand(spec.name, value, numpy_dtype(spec.dtype))
    Signature([spec]).solve([array.shape])
    return array


def symbols_at_fault(program: Program, sizes: Mapping[str, int]) -> Iterator[str]:
    """The symbols of each requirement that `sizes` break."""
    for step in program.plan:
        if isinstance(step, Require):
            names = symbols(step.lhs) | symbols(step.rhs)
            excess = evaluate(step.lhs - step.rhs, sizes) if names <= sizes.keys() else 0
            if excess > 0 or (excess < 0 and step.predicate == "eq"):
                yield from names
