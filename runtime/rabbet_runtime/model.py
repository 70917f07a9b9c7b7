"""`Model`: a program that is ready to be called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Any, Literal, TypeAlias

from rabbet_runtime import artifact
from rabbet_runtime.arrays import Operand, by_name
from rabbet_runtime.device_array import DeviceArray
from rabbet_runtime.errors import DeviceError, InputError
from rabbet_runtime.executor import Executor, LaunchTime
from rabbet_runtime.memory import Array
from rabbet_runtime.program import CpuCode, Program, TensorSpec
from rabbet_runtime.seeds import Seeds
from rabbet_runtime.session import Session, Whole
from rabbet_runtime.state import run_whole
from rabbet_runtime.state_layout import StateLayout

Device: TypeAlias = int | Literal["sim"] | None

_MAX_THREADS = 1024


class Model:
    """A compiled program, loaded on a device. Any number of threads may call it at once.

    `device` is for CUDA programs: a GPU's index (default 0), or "sim" for the simulator. `threads`
    is for CPU programs, and defaults to the number of cores that the process may use. `seed`
    makes the program's random numbers repeatable.
    """

    def __init__(
        self,
        program: Program,
        *,
        device: Device = None,
        threads: int | None = None,
        seed: int | Seeds | None = None,
    ) -> None:
        self._seeds = seed if isinstance(seed, Seeds) else Seeds(seed)
        self._program, self._options = program, (device, threads)
        self._executor = _create_executor(program, device, threads)
        program = self._executor.program
        self._output_names = [spec.name for spec in program.own_outputs]
        self._layout = StateLayout(self._executor) if program.state else None
        self._signature = self._layout.whole if self._layout else self._executor.signature
        self._is_in_place = any(state.buffer is not None for state in program.state)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input, in order."""
        return self._signature.given

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output, in order."""
        return self._program.own_outputs

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        """Run on inputs given by position or name. Returns one array, or a tuple of several."""
        outputs = self._run(self._signature.arrays(inputs, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Mapping[str, object]) -> dict[str, Array]:
        """Run on a dict of inputs. Returns new arrays by output name, in the graph's order."""
        outputs = self._run(self._arrays(inputs))
        return dict(zip(self._output_names, outputs, strict=True))

    def run_on_device(self, inputs: Mapping[str, object]) -> dict[str, DeviceArray]:
        """As `run`, but the results stay on the model's device, for DLPack or another call."""
        executor, arrays = self._executor, self._arrays(inputs)
        if self._is_in_place:
            outputs = list(map(executor.to_device, self._run(arrays)))
        else:
            outputs = executor.guarded(executor.run_on_device, arrays, self._seeds)
        return dict(zip(self._output_names, outputs, strict=True))

    def session(self, initial: Mapping[str, object] | None = None) -> Session:
        """Start carrying the model's state, from `initial`, by input name, or else from zeros."""
        return new_session(self, initial)

    def reseed(self, seed: int | None) -> None:
        """Draw random numbers from here on as a model that was just loaded with `seed` does."""
        self._seeds.reset(seed)

    def save(self, path: artifact.Path) -> None:
        """Write the program to a `.rabbet` file, atomically."""
        artifact.write(self._program, path)

    def _run(self, arrays: list[Operand], times: list[LaunchTime] | None = None) -> list[Array]:
        layout, executor = self._layout, self._executor
        run = partial(run_whole, layout) if layout and self._is_in_place else executor.run
        return executor.guarded(
            run if times is None else partial(run, times=times), arrays, self._seeds
        )

    def _arrays(self, inputs: Mapping[str, object]) -> list[Operand]:
        return self._signature.arrays((), by_name(inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (artifact.to_bytes(self._program), *self._options, self._seeds.seed)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return f"<rabbet model for {self._executor.program.code.arch}: ({inputs}) -> ({outputs})>"


def load(
    path: artifact.Path,
    *,
    device: Device = None,
    threads: int | None = None,
    seed: int | None = None,
) -> Model:
    """Load a `.rabbet` file. It holds native code, so trust it as you would a shared library."""
    program = artifact.read(path)
    with artifact.naming_errors(path, "load"):
        return Model(program, device=device, threads=threads, seed=seed)


def executor_of(model: Model) -> Executor:
    """What runs `model`, for the tools that measure or inspect it."""
    return model._executor


def new_session(
    model: Model, initial: Mapping[str, object] | None, specialised: Whole | None = None
) -> Session:
    """`specialised` serves the calls that break one of the program's requirements."""
    if model._layout is None:
        raise InputError("the model has no state: compile it with state='auto', or with its pairs")
    return Session(model._layout, Seeds(model._seeds.seed), initial, specialised)


def symbols_of(model: Model, inputs: Mapping[str, object]) -> dict[str, int]:
    """The sizes of the model's free dimensions, in a call on `inputs`."""
    return model._signature.solve([array.shape for array in model._arrays(inputs)])


def profile(model: Model, inputs: Mapping[str, object]) -> list[LaunchTime]:
    """Run once, and return the time of each launch that ran, in the order of the plan."""
    times: list[LaunchTime] = []
    model._run(model._arrays(inputs), times)
    return times


def _unpickle(
    contents: bytes, device: Device, threads: int | None, seed: int | None = None
) -> Model:
    return Model(artifact.from_bytes(contents), device=device, threads=threads, seed=seed)


def _create_executor(program: Program, device: Device, threads: int | None) -> Executor:
    """Each executor is imported only here, so that neither needs the other's dependencies."""
    if threads is not None and not (_is_integer(threads) and 1 <= threads <= _MAX_THREADS):
        raise DeviceError(f"threads must be from 1 to {_MAX_THREADS}, given {threads!r}")
    if isinstance(program.code, CpuCode):
        if device is not None:
            raise DeviceError(
                f"device={device!r} is for CUDA programs, and this one is for the CPU; "
                'leave device out, or compile with target="cuda"'
            )
        from rabbet_runtime.cpu.executor import CpuExecutor
        from rabbet_runtime.cpu.linker import lacks_of_host

        return CpuExecutor(_best(program, lacks_of_host), threads and int(threads))

    from rabbet_runtime.cuda.device import lacks_of
    from rabbet_runtime.cuda.executor import CudaExecutor

    if device == "sim":
        from rabbet_runtime.sim import SimulatedDriver

        best = _best(program, lambda _: None)
        return CudaExecutor(best, SimulatedDriver(best.code.arch), isolate=True)
    if device is not None and not (_is_integer(device) and device >= 0):
        raise DeviceError(f'device must be the index of a GPU or "sim", given {device!r}')
    from rabbet_runtime.cuda.nvidia import NvidiaDriver

    driver = NvidiaDriver(gpu := int(device or 0))
    return CudaExecutor(_best(program, partial(lacks_of, driver)), driver, gpu=gpu)


def _best(program: Program, lacks: Callable[[Any], str | None]) -> Program:
    """The first choice that the processor can run. Failing that, the last says what it lacks."""
    *better, last = program.choices
    return next((choice for choice in better if not lacks(choice.code)), last)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
