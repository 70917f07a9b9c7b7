"""`Model`: what `compile` and `load` return."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import rabbet_runtime
from rabbet._driver.options import Placement
from rabbet._driver.programs import Builder
from rabbet._driver.variants import Variants, symbols_at_fault
from rabbet._frontend.specialise import Obstacle, Variant
from rabbet_runtime import artifact
from rabbet_runtime.arrays import by_name
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import (
    ArtifactError,
    DeviceError,
    RequirementError,
    UnsupportedError,
)
from rabbet_runtime.memory import Array
from rabbet_runtime.model import executor_of, new_session
from rabbet_runtime.program import Program, TensorSpec
from rabbet_runtime.seeds import KEYS, Seeds
from rabbet_runtime.session import Session

_Result = TypeVar("_Result")
_Action: TypeAlias = Callable[
    [rabbet_runtime.Model, Sequence[object], Mapping[str, object]], _Result
]

_GENERAL = Variant()


class Model:
    """A compiled model. Any number of threads may call it at once, and it can be pickled.

    Nearly always, one program serves every call. When an ONNX model cannot be compiled without
    knowing more of its inputs, it is compiled at each call that is new in that respect.
    """

    def __init__(
        self,
        general: Program | Obstacle,
        placement: Placement,
        builder: Builder | None = None,
        seeds: Seeds | None = None,
    ) -> None:
        self._seeds = seeds or Seeds()
        self._general = general
        self._placement = placement
        self._builder = builder
        self._variants = Variants(builder) if builder else None
        self._placed: rabbet_runtime.Model | None = None
        if isinstance(general, Program):
            try:
                self._placed = self._place(general)
            except (ArtifactError, DeviceError):
                # It can still be saved. Running it tries again, and so raises this error.
                if not placement.may_be_foreign:
                    raise

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input that must be given, in order."""
        return tuple(spec for spec in self._described.own_inputs if spec != KEYS)

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output, in order."""
        return self._described.own_outputs

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Run on a dict of inputs. Returns new arrays by output name, in the graph's order."""
        return self._dispatch(_run, (), by_name(inputs))[0]

    def run_on_device(self, inputs: Mapping[str, object]) -> dict[str, DeviceArray]:
        """As `run`, but the results stay on the model's device, for DLPack or another call."""
        return self._dispatch(_run_on_device, (), by_name(inputs))[0]

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """Run on inputs given by position or name. Returns one array, or a tuple of several."""
        return self._dispatch(_call, inputs, named)[0]

    def session(self, initial: Mapping[str, object] | None = None) -> Session:
        """Start carrying the model's `state`, from `initial`, by input name, or else from zeros."""
        if isinstance(self._general, Obstacle):
            raise self._general.error("to keep a session's state")
        self._placed = self._placed or self._place(self._general)
        return new_session(self._placed, initial, self.run if self._variants else None)

    def reseed(self, seed: int | None) -> None:
        """Draw random numbers from here on as a model that was just compiled with `seed` does."""
        self._seeds.reset(seed)

    def save(self, path: artifact.Path) -> None:
        """Write the program to a `.rabbet` file, atomically, for `load` to open."""
        if isinstance(self._general, Obstacle):
            raise self._general.error("to save")
        artifact.write(self._general, path)

    @property
    def _described(self) -> Program | Variants:
        described = self._general if isinstance(self._general, Program) else self._variants
        assert described is not None
        return described

    def _dispatch(
        self, action: _Action[_Result], positional: Sequence[object], named: Mapping[str, object]
    ) -> tuple[_Result, Variant]:
        """Apply `action` to the most general program that can serve the call."""
        general, variants = self._general, self._variants
        if isinstance(general, Obstacle) or (variants and variants.overrides(named)):
            return self._specialised(action, positional, named)
        try:
            self._placed = self._placed or self._place(general)
            return action(self._placed, positional, named), _GENERAL
        except RequirementError as refusal:
            if variants is None:
                raise
            try:
                return self._specialised(action, positional, named)
            except RequirementError:
                raise refusal from None
            except UnsupportedError as error:
                raise refusal from error

    def _specialised(
        self, action: _Action[_Result], positional: Sequence[object], named: Mapping[str, object]
    ) -> tuple[_Result, Variant]:
        assert self._variants is not None
        call = self._variants.read(positional, named)
        return self._variants.serve(
            call,
            lambda variant: self._load(variant, call.inputs),
            lambda placed: action(placed, (), call.inputs),
            lambda placed: symbols_at_fault(executor_of(placed).program, call.sizes),
        )

    def _load(
        self, variant: Variant, inputs: Mapping[str, object]
    ) -> rabbet_runtime.Model | Obstacle:
        assert self._builder is not None
        if variant.is_general and self._placed:
            return self._placed
        program = self._general if variant.is_general else self._builder.program(variant, [inputs])
        return program if isinstance(program, Obstacle) else self._place(program)

    def _place(self, program: Program) -> rabbet_runtime.Model:
        device, threads = self._placement.device, self._placement.threads
        return rabbet_runtime.Model(program, device=device, threads=threads, seed=self._seeds)

    def __reduce__(self) -> tuple[Any, ...]:
        general = self._general
        saved = artifact.to_bytes(general) if isinstance(general, Program) else general
        return _unpickle, (saved, self._placement, self._builder, self._seeds)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        general = self._general
        kind = f"for {general.archs}" if isinstance(general, Program) else "compiled on use"
        return f"<rabbet.Model {kind}: ({inputs}) -> ({outputs})>"


def serving(model: Model, inputs: Mapping[str, object]) -> tuple[rabbet_runtime.Model, Variant]:
    """Run once. Returns the loaded program that served the call, and what it knows of the call."""
    return model._dispatch(_run_and_identify, (), inputs)


def general_program(model: Model) -> Program | None:
    """The program that knows nothing of a call, if the model has one."""
    return model._general if isinstance(model._general, Program) else None


def _run(
    model: rabbet_runtime.Model, positional: Sequence[object], named: Mapping[str, object]
) -> dict[str, Array]:
    return model.run(named)


def _run_on_device(
    model: rabbet_runtime.Model, positional: Sequence[object], named: Mapping[str, object]
) -> dict[str, DeviceArray]:
    return model.run_on_device(named)


def _run_and_identify(
    model: rabbet_runtime.Model, positional: Sequence[object], named: Mapping[str, object]
) -> rabbet_runtime.Model:
    model.run(named)
    return model


def _call(
    model: rabbet_runtime.Model, positional: Sequence[object], named: Mapping[str, object]
) -> Any:
    return model(*positional, **named)


def _unpickle(
    saved: bytes | Obstacle,
    placement: Placement,
    builder: Builder | None,
    seeds: Seeds | None = None,
) -> Model:
    general = artifact.from_bytes(saved) if isinstance(saved, bytes) else saved
    return Model(general, placement, builder, seeds)
