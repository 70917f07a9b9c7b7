"""A model's state: which inputs a session feeds from outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from mlir import ir

from rabbet_dialect import rabbet
from rabbet_dialect.module import entry_function, input_signature, output_names
from rabbet_dialect.types import dtype_name, shape_of, tensor_in
from rabbet_lowering.errors import OptionError
from rabbet_lowering.module_state import states_of
from rabbet_lowering.passes import Pass, register
from rabbet_runtime.program import TensorSpec

_PAST, _PRESENT = (
    re.compile(f"{word}(?:_key_values?(?![a-z]))?(.*)") for word in ("past", "present")
)
_MOST_LISTED = 8


@register
@dataclass(frozen=True)
class DeclareState(Pass):
    """Add a `rabbet.state` for each of the `pairs`: an input's name, and that of its next value.

    With no pairs, each input `past…` gets the output `present…`, whose name ends alike. A
    `_key_values` after either word does not count.
    """

    name: ClassVar[str] = "rabbet-declare-state"
    pairs: Mapping[str, str] = field(default_factory=dict)

    def run(self, module: ir.Module) -> None:
        if states_of(module):
            raise OptionError("the module declares its state already: leave `state` out")
        entry = entry_function(module)
        inputs = input_signature(entry).given
        outputs = [
            TensorSpec(name, dtype_name(type_.element_type), shape_of(type_))
            for name, type_ in zip(
                output_names(entry), map(tensor_in, entry.type.results), strict=True
            )
        ]
        fed: dict[str, str] = {}
        for past, present in (self.pairs or _paired_by_name(inputs, outputs)).items():
            if fed.setdefault(present, past) != past:
                raise OptionError(f"state: {present!r} feeds both {fed[present]!r} and {past!r}")
            i, o = _position(past, inputs, "input"), _position(present, outputs, "output")
            if not _may_fit(outputs[o], inputs[i]):
                raise OptionError(f"state: the output {outputs[o]} cannot feed {inputs[i]}")
            rabbet.StateOp(i, o, ip=ir.InsertionPoint(entry))


def _paired_by_name(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    presents = {match[1]: s.name for s in outputs if (match := _PRESENT.fullmatch(s.name))}
    pasts = {s.name: match[1] for s in inputs if (match := _PAST.fullmatch(s.name))}
    pairs = {name: presents[ending] for name, ending in pasts.items() if ending in presents}
    if not pairs:
        raise OptionError(
            f"state='auto' finds no input past… with an output present…: the inputs are "
            f"{_listed(inputs)}, and the outputs {_listed(outputs)}. Give the pairs as a dict"
        )
    return pairs


def _position(name: str, specs: Sequence[TensorSpec], role: str) -> int:
    names = [spec.name for spec in specs]
    if name not in names:
        raise OptionError(f"state: the model has no {role} {name!r}, only {_listed(specs)}")
    return names.index(name)


def _may_fit(output: TensorSpec, input_: TensorSpec) -> bool:
    if (output.dtype, len(output.shape)) != (input_.dtype, len(input_.shape)):
        return False
    pairs = zip(output.shape, input_.shape, strict=True)
    return all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _listed(specs: Sequence[TensorSpec]) -> str:
    names = [repr(spec.name) for spec in specs[:_MOST_LISTED]] + ["…"] * (len(specs) > _MOST_LISTED)
    return ", ".join(names) or "none"
