"""Runs passes, and turns a failure inside one into a `CompilerError` with a reproducer."""

from __future__ import annotations

import re
import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from mlir import ir

from rabbet_lowering import pipeline_syntax
from rabbet_lowering.passes import Pass
from rabbet_runtime.errors import CompilerError, Error

# Wraps each pass as it runs: to time it, to print the IR around it, or to show progress.
Observer = Callable[[Pass], AbstractContextManager[object]]

# A reproducer's header holds its pipeline, in a form that also makes the file a lit test.
_RUN_LINE = "// RUN: rabbet-opt %s --pass-pipeline="
_REPRODUCER = re.compile(rf"// Rabbet reproducer\n{re.escape(_RUN_LINE)}(.*)")


@dataclass(frozen=True)
class Pipeline(Pass):
    """A pass that stands for several. Observers and reproducers see those, one at a time."""

    @abstractmethod
    def passes(self, module: ir.Module) -> list[Pass]:
        """What to run on `module`."""

    def run(self, module: ir.Module) -> None:
        run_in_place(module, self.passes(module))


class PassFailure(Exception):
    """The last of `passes` failed, after the others had run. `__cause__` is how."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        super().__init__(passes)
        self.passes = passes


def run(module: ir.Module, passes: Sequence[Pass], observer: Observer | None = None) -> ir.Module:
    """The result of `passes` on a copy of `module`.

    The original is all that a reproducer needs, so a run that succeeds pays nothing for one.
    """
    result = clone(module)
    try:
        run_in_place(result, passes, observer)
    except PassFailure as failure:
        reproducer = _reproducer(module, failure.passes)
        raise _bug(failure.passes[-1], failure.__cause__, reproducer) from failure.__cause__
    return result


def run_in_place(
    module: ir.Module, passes: Sequence[Pass], observer: Observer | None = None
) -> None:
    """Run `passes`, verifying the IR after each. Raises `PassFailure`."""
    started: list[Pass] = []
    pending = list(reversed(passes))
    with module.context, ir.Location.unknown():
        while pending:
            step = pending.pop()
            if isinstance(step, Pipeline):
                pending.extend(reversed(step.passes(module)))
                continue
            started.append(step)
            with observer(step) if observer else nullcontext():
                try:
                    step.run(module)
                    module.operation.verify()
                except Exception as error:
                    if not _is_bug(error):
                        raise
                    raise PassFailure(started) from error


@contextmanager
def reading(module: ir.Module, step: Pass, observer: Observer | None = None) -> Iterator[None]:
    """Treat work that only reads `module` as a run of `step`, which can replay it."""
    with module.context, ir.Location.unknown(), observer(step) if observer else nullcontext():
        try:
            yield
        except Exception as error:
            if not _is_bug(error):
                raise
            raise _bug(step, error, _write(module, [step])) from error


def clone(module: ir.Module) -> ir.Module:
    """A copy in the same context. Weights are resources of the context, so both share them."""
    with module.context:
        copy = ir.Module.create(module.operation.location)
        for name in module.operation.attributes:
            copy.operation.attributes[name] = module.operation.attributes[name]
        for op in module.body.operations:
            op.operation.clone(ir.InsertionPoint(copy.body))
    return copy


def reproducer_pipeline(text: str) -> str | None:
    """The pipeline that `text` replays, if it is a reproducer."""
    match = _REPRODUCER.match(text)
    return shlex.split(match[1])[0] if match else None


def _is_bug(error: Exception) -> bool:
    """Whether `error` is Rabbet's fault, rather than the model's or the machine's."""
    return isinstance(error, CompilerError) or not isinstance(error, Error | MemoryError)


def _bug(step: Pass, cause: BaseException | None, reproducer: str) -> CompilerError:
    name = pipeline_syntax.label(step)
    return CompilerError(f"the pass '{name}' failed: {type(cause).__name__}: {cause}\n{reproducer}")


def _reproducer(module: ir.Module, passes: Sequence[Pass]) -> str:
    """Save the IR as the last of `passes` found it, which takes running the others again."""
    before = clone(module)
    try:
        run_in_place(before, passes[:-1])
    except (PassFailure, Error):
        return _write(module, passes)
    return _write(before, passes[-1:])


def _write(module: ir.Module, passes: Sequence[Pass]) -> str:
    """Save a reproducer, and say how to use it."""
    pipeline = shlex.quote(pipeline_syntax.to_text(passes))
    try:
        with tempfile.NamedTemporaryFile(
            prefix="rabbet-reproducer-", suffix=".mlir", delete=False
        ) as file:
            file.write(f"// Rabbet reproducer\n{_RUN_LINE}{pipeline}\n".encode())
            module.operation.print(file=file, binary=True, enable_debug_info=True)
    except OSError as error:
        return f"No reproducer could be written: {error}"
    return f"To replay the failure: rabbet-opt --run-reproducer {file.name}"
