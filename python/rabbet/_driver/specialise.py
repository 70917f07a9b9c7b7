"""Compiles an ONNX model again for a call that no single program of it can serve.

Such a call gives axes or a target shape as an input's values, decides a broadcast, breaks an
assumption that holds for usual sizes, or overrides an initializer. Each variant knows only as much
of the call as the importer asks for, so that it serves as many later calls as it can.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from rabbet._driver.programs import Builder, Obstacle, Variant
from rabbet._driver.sources import OnnxSource
from rabbet_runtime import Model
from rabbet_runtime.arrays import Operand, as_input, as_operand
from rabbet_runtime.errors import (
    ModelError,
    RequirementError,
    UnsupportedError,
    VerifyError,
)
from rabbet_runtime.extent import evaluate, substitute, symbols
from rabbet_runtime.memory import numpy_dtype
from rabbet_runtime.program import Program, Require, TensorSpec
from rabbet_runtime.signature import Signature

MAX_VARIANTS = 16
"""How many variants of a model stay in memory. The disk cache may have the others."""

# Obstacles and refusals are small, and each saves a run of the importer.
_MAX_VERDICTS = 1024

_Verdict: TypeAlias = Obstacle | str


class Specialiser:
    """The variants of one model. Threads that race for a new one may both compile it."""

    def __init__(self, builder: Builder, place: Callable[[Program], Model]) -> None:
        assert isinstance(builder.source, OnnxSource)
        self._source = builder.source
        self._builder = builder
        self._place = place
        self._models: dict[str, Model] = {}
        self._verdicts: dict[str, _Verdict] = {}
        self.variants: WeakKeyDictionary[Model, Variant] = WeakKeyDictionary()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._with_fixed_shapes(self._source.open().inputs)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._with_fixed_shapes(self._source.open().outputs)

    def overrides(self, names: Mapping[str, object]) -> bool:
        """Whether any of `names` is an initializer that the model lists as an input."""
        return any(name in names for name in self._source.optional_names())

    def select(
        self,
        general: Model | Obstacle | None,
        positional: Sequence[object],
        named: Mapping[str, object],
        *,
        exact: bool,
    ) -> tuple[Model, dict[str, Operand]]:
        """The variant for a call, and its inputs. If `exact`, it has no free dimension at all.

        `general` is what the model gives when nothing is known of the call.
        """
        model, required = self._source.open(), self.inputs
        optional = {spec.name: spec for spec in model.optional_inputs if spec.name in named}
        others = {name: value for name, value in named.items() if name not in optional}
        arrays = Signature(required).arrays(positional, others)
        inputs = {spec.name: array for spec, array in zip(required, arrays, strict=True)}
        inputs |= {name: _override(spec, named[name]) for name, spec in optional.items()}
        ranked = [spec for spec in required if spec.name not in model.unranked]
        sizes = Signature(ranked).solve([inputs[spec.name].shape for spec in ranked])

        overridden = {name: inputs[name].shape for name in (*optional, *model.unranked)}
        variant = Variant(sizes if exact else {}, {}, overridden)
        found = general if general and not (exact or overridden) else self._find(variant)
        while narrower := _narrowed(variant, found, sizes, inputs):
            variant, found = narrower, self._find(narrower)
        if isinstance(found, Obstacle):
            raise UnsupportedError(f"{found}, which the inputs do not settle")
        if isinstance(found, str):
            given = ", ".join(f"{name!r} {array.shape}" for name, array in inputs.items())
            raise RequirementError(f"the model cannot run on the inputs {given}: {found}")
        return found, inputs

    def _find(self, variant: Variant) -> Model | _Verdict:
        # Taken out and put back, so that each dict stays in the order of use.
        key = variant.key()
        found = self._models.pop(key, None) or self._verdicts.pop(key, None) or self._make(variant)
        if isinstance(found, Model):
            self._models[key], self.variants[found] = found, variant
        else:
            self._verdicts[key] = found
        for stale in list(self._models)[:-MAX_VARIANTS]:
            self._models.pop(stale, None)
        for stale in list(self._verdicts)[:-_MAX_VERDICTS]:
            self._verdicts.pop(stale, None)
        return found

    def _make(self, variant: Variant) -> Model | _Verdict:
        try:
            program = self._builder.program(variant)
        except (VerifyError, ModelError) as error:
            self._source.check_unchanged()
            return str(error)
        return program if isinstance(program, Obstacle) else self._place(program)

    def _with_fixed_shapes(self, specs: Sequence[TensorSpec]) -> tuple[TensorSpec, ...]:
        fixed = self._builder.settings.shapes
        return tuple(
            dataclasses.replace(spec, shape=tuple(substitute(e, fixed) for e in spec.shape))
            for spec in specs
        )


def _override(spec: TensorSpec, value: object) -> Operand:
    array = as_operand(spec.name, value, numpy_dtype(spec.dtype))
    Signature([spec]).solve([array.shape])
    return array


def _narrowed(
    variant: Variant,
    found: Model | _Verdict,
    sizes: Mapping[str, int],
    inputs: Mapping[str, Operand],
) -> Variant | None:
    """`variant` with more of the call in it, if what was `found` for it cannot serve the call."""
    if isinstance(found, str):
        return None
    if isinstance(found, Obstacle):
        names, wanted = found.symbols, found.inputs
    else:
        names, wanted = list(_symbols_at_fault(found._program, sizes)), ()
    shapes = {name: sizes[name] for name in names if name in sizes and name not in variant.shapes}
    # Copied, as the program may keep them as constants.
    values = {
        name: np.array(as_input(name, inputs[name], inputs[name].dtype))
        for name in wanted
        if name not in variant.values
    }
    if not shapes and not values:
        return None
    return Variant({**variant.shapes, **shapes}, {**variant.values, **values}, variant.overridden)


def _symbols_at_fault(program: Program, sizes: Mapping[str, int]) -> Iterator[str]:
    """The symbols of each requirement that `sizes` break."""
    for step in program.plan:
        if isinstance(step, Require):
            names = symbols(step.lhs) | symbols(step.rhs)
            excess = evaluate(step.lhs - step.rhs, sizes) if names <= sizes.keys() else 0
            if excess > 0 or (excess < 0 and step.predicate == "eq"):
                yield from names
