"""`Session`: a model, and the state that it carries from one call to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, TypeAlias, TypeVar

from rabbet_runtime.arrays import Operand, by_name
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import InputError, RequirementError
from rabbet_runtime.executor import Call, Executor
from rabbet_runtime.forking import ProcessLock
from rabbet_runtime.memory import Array
from rabbet_runtime.program import TensorSpec
from rabbet_runtime.seeds import Seeds
from rabbet_runtime.state import StateStore
from rabbet_runtime.state_layout import StateLayout

_Output = TypeVar("_Output")

Whole: TypeAlias = Callable[[Mapping[str, object]], dict[str, Array]]
"""Runs a model on all of its inputs, and returns all of its outputs."""


class Session:
    """What `Model.session` returns. Its state stays on the model's device.

    A call that fails leaves it as it was. Calls from several threads take turns.
    """

    def __init__(
        self,
        layout: StateLayout,
        seeds: Seeds,
        initial: Mapping[str, object] | None = None,
        specialised: Whole | None = None,
    ) -> None:
        self._layout, self._seeds, self._specialised = layout, seeds, specialised
        self._initial = layout.checked({} if initial is None else initial)
        self._store = StateStore(layout, self._initial)
        self._lock = ProcessLock()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The model's inputs that are not state."""
        return self._layout.given.given

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The model's outputs that are not state."""
        return tuple(self._layout.returned.values())

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """As `Model.run`, but the state is neither passed nor returned."""
        return self._run(inputs, self._executor.execute, lambda array: array)

    def run_on_device(self, inputs: Mapping[str, object]) -> dict[str, DeviceArray]:
        """As `run`, but the results stay on the model's device."""
        return self._run(inputs, self._executor.execute_on_device, self._executor.to_device)

    def state(self) -> dict[str, Array]:
        """A copy of the state, by input name. A size that no call has settled yet is 1."""
        with self._lock():
            return self._store.read()

    def copy(self) -> Session:
        """A session that goes on from here independently."""
        other = object.__new__(Session)
        with self._lock():
            own = {"_store": self._store.copy(), "_seeds": self._seeds.copy()}
        vars(other).update(vars(self), **own, _lock=ProcessLock())
        return other

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of each state that grows. Others do not change."""
        if not isinstance(length, Integral) or isinstance(length, bool):
            raise InputError(f"truncate() takes a number of positions, given {length!r}")
        with self._lock():
            self._store.truncate(int(length))

    def reset(self) -> None:
        """Go back to the state that the session began with."""
        with self._lock():
            self._store = StateStore(self._layout, self._initial)
            self._seeds.reset(self._seeds.seed)

    def reseed(self, seed: int | None) -> None:
        """Draw random numbers from here on as a new session of a model with that `seed` does."""
        self._seeds.reset(seed)

    @property
    def _executor(self) -> Executor:
        return self._layout.executor

    def _run(
        self,
        inputs: Mapping[str, object],
        execute: Callable[[Call], dict[int, _Output]],
        place: Callable[[Array], _Output],
    ) -> dict[str, _Output]:
        layout = self._layout
        arrays = layout.given.arrays((), by_name(inputs))

        def attempt(keyed: list[Operand]) -> tuple[dict[int, _Output], Callable[[], None]]:
            call, commit = self._store.prepare(keyed)
            return execute(call), commit

        with self._lock():
            try:
                outputs, commit = self._executor.guarded(attempt, arrays, self._seeds)
            except RequirementError:
                if self._specialised is None:
                    raise
                whole = self._specialised({**inputs, **self._store.read(arrays)})
                results = {spec.name: place(whole[spec.name]) for spec in self.outputs}
                state = {name: whole[output] for name, output in layout.outputs_of.items()}
                self._store = StateStore(layout, state)
                return results
            results = {spec.name: outputs[index] for index, spec in layout.returned.items()}
            commit()
        return results

    def __copy__(self) -> Session:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Session:
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("a session cannot be pickled: save its state(), and give that as `initial`")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<rabbet.Session: ({inputs}) -> ({outputs})>"
