"""What a pass is: a dataclass whose fields are its options and whose docstring is its help."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from mlir import ir
from mlir.passmanager import PassManager


@dataclass(frozen=True)
class Pass(ABC):
    """A transformation of a module. The IR is the only state that one pass leaves for the next."""

    name: ClassVar[str]
    # Whether it treats each function alike and on its own, and so may be nested in `func.func`.
    is_function_pass: ClassVar[bool] = False

    @abstractmethod
    def run(self, module: ir.Module) -> None:
        """Transform `module` in place. Its context is the current one."""


P = TypeVar("P", bound=type[Pass])

REGISTRY: dict[str, type[Pass]] = {}


def register(cls: P) -> P:
    """Make a pass available by name, in pipelines and as a flag of `rabbet-opt`."""
    REGISTRY[cls.name] = cls
    return cls


@dataclass(frozen=True)
class Interleaved(Pass):
    """Does the work of several passes, a piece of the module at a time. A reproducer runs those."""

    steps: tuple[Pass, ...]


@dataclass(frozen=True)
class Upstream(Pass):
    """MLIR's own passes, in its pipeline syntax, anchored on the module."""

    name: ClassVar[str] = "upstream"
    pipeline: str

    def run(self, module: ir.Module) -> None:
        PassManager.parse(f"builtin.module({self.pipeline})").run(module.operation)
