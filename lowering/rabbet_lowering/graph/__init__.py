"""Passes from the rabbet dialect to itself, and the order in which they run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

from rabbet_lowering.graph.attention import RecognizeAttention
from rabbet_lowering.graph.in_place import UpdateStateInPlace
from rabbet_lowering.graph.inline import InlineCalls
from rabbet_lowering.graph.layouts import AssignLayouts
from rabbet_lowering.graph.precision import Precision, SetPrecision
from rabbet_lowering.graph.projections import MergeProjections
from rabbet_lowering.graph.quantizing import QuantizeWeights, RoundActivations, Weights
from rabbet_lowering.graph.simplify import RemoveDeadCode, Simplify
from rabbet_lowering.graph.specialize import SpecializeShapes
from rabbet_lowering.graph.state import DeclareState
from rabbet_lowering.passes import Pass

__all__ = [
    "AssignLayouts",
    "DeclareState",
    "InlineCalls",
    "MergeProjections",
    "QuantizeWeights",
    "RecognizeAttention",
    "RemoveDeadCode",
    "RoundActivations",
    "SetPrecision",
    "Simplify",
    "SpecializeShapes",
    "UpdateStateInPlace",
    "pipeline",
]


def pipeline(
    shapes: Mapping[str, int] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    rounds_activations: bool = False,
    state: Mapping[str, str] | None = None,
) -> list[Pass]:
    """The passes of the `rabbet` phase.

    The first `Simplify` brings the graph to the forms that the matchers look for, and each pass
    that builds ops tidies up after itself, only if it changed something. Layouts and halves can
    bring more ops to those forms, and the phase's own text must compile to the same bits, so the
    matchers also come last.
    """
    return [
        InlineCalls(),
        SpecializeShapes(dict(shapes or {})),
        *([] if state is None else [DeclareState(state)]),
        Simplify(),
        RecognizeAttention(),
        MergeProjections(),
        AssignLayouts(),
        SetPrecision(cast(Precision, precision)),
        RecognizeAttention(),
        MergeProjections(),
        *([QuantizeWeights(cast(Weights, weights))] if weights else []),
        *[RoundActivations()] * rounds_activations,
        UpdateStateInPlace(half_cache=weights is not None),
    ]
