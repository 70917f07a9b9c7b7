"""Runs passes, and turns a failure inside one into a `CompilerError` with a reproducer."""

from __future__ import annotations

import shlex
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from typing import IO

from mlir import ir

from rabbet_dialect import fingerprint
from rabbet_lowering import pipeline_syntax
from rabbet_lowering.errors import is_interrupt, restoring_interrupts
from rabbet_lowering.passes import Pass
from rabbet_runtime.errors import CompilerError, Error

# Wraps each pass as it runs: to time it, to print the IR around it, or to show progress.
Observer = Callable[[Pass], AbstractContextManager[object]]

# A reproducer's header holds its pipeline, in a form that also makes the file a lit test.
_HEADER = "// Rabbet reproducer\n// RUN: rabbet-opt %s --pass-pipeline="
_PLUGIN_FLAG = "--load-pass-plugin="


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
        reproducer = Reproducer.of_failure(module, failure.passes).save()
        raise _bug(failure.passes[-1], failure.__cause__, reproducer) from failure.__cause__
    return result


@restoring_interrupts()
def run_in_place(
    module: ir.Module, passes: Sequence[Pass], observer: Observer | None = None
) -> None:
    """Run `passes`, verifying the IR after each that changes it. Raises `PassFailure`."""
    started: list[Pass] = []
    pending, verified = list(reversed(passes)), None
    with module.context, ir.Location.unknown():
        while pending:
            step = pending.pop()
            if isinstance(step, Pipeline):
                pending.extend(reversed(step.passes(module)))
                continue
            started.append(step)
            with observer(step) if observer else nullcontext():
                try:
                    copy_context().run(step.run, module)  # Ctrl-C may cut a pass's resets short.
                    if (current := fingerprint(module.operation)) != verified:
                        module.operation.verify()
                        verified = current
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
            raise _bug(step, error, Reproducer(module, [step]).save()) from error


def clone(module: ir.Module) -> ir.Module:
    """A copy in the same context. Weights are resources of the context, so both share them."""
    with module.context:
        copy = ir.Module.create(module.operation.location)
        for name in module.operation.attributes:
            copy.operation.attributes[name] = module.operation.attributes[name]
        for op in module.body.operations:
            op.operation.clone(ir.InsertionPoint(copy.body))
    return copy


def reproducer_flags(text: str) -> tuple[str, list[str]] | None:
    """The pipeline that `text` replays and the plugins that it needs, if it is a reproducer."""
    if not text.startswith(_HEADER):
        return None
    passes, *flags = shlex.split(text.removeprefix(_HEADER).partition("\n")[0]) or [""]
    return passes, [f.removeprefix(_PLUGIN_FLAG) for f in flags if f.startswith(_PLUGIN_FLAG)]


def _is_bug(error: Exception) -> bool:
    """Whether `error` is Rabbet's fault, rather than the model's or the machine's."""
    if is_interrupt(error):
        return False
    return isinstance(error, CompilerError) or not isinstance(error, Error | MemoryError)


def _bug(step: Pass, cause: BaseException | None, reproducer: str) -> CompilerError:
    name = pipeline_syntax.label(step)
    return CompilerError(f"the pass '{name}' failed: {type(cause).__name__}: {cause}\n{reproducer}")


@dataclass(frozen=True)
class Reproducer:
    """A module, and passes that fail on it."""

    module: ir.Module
    passes: Sequence[Pass]

    @classmethod
    def of_failure(cls, module: ir.Module, passes: Sequence[Pass]) -> Reproducer:
        """The IR as the last of `passes` found it, which takes running the others again."""
        before = clone(module)
        try:
            run_in_place(before, passes[:-1])
        except (PassFailure, Error):
            return cls(module, passes)
        return cls(before, passes[-1:])

    def save(self, path: str | None = None, plugins: Sequence[str] = ()) -> str:
        """Write it, by default in the temporary folder, and say how to use it."""
        flags = [pipeline_syntax.to_text(self.passes), *(_PLUGIN_FLAG + each for each in plugins)]
        try:
            with open(path, "wb") if path else _temporary_file() as file:
                file.write(f"{_HEADER}{shlex.join(flags)}\n".encode())
                self.module.operation.print(file=file, binary=True, enable_debug_info=True)
        except OSError as error:
            return f"No reproducer could be written: {error}"
        return f"To replay the failure: rabbet-opt --run-reproducer {shlex.quote(file.name)}"


def _temporary_file() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="rabbet-reproducer-", suffix=".mlir", delete=False)
