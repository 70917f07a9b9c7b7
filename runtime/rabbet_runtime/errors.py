"""Every error that Rabbet raises. They live in the runtime, which all other packages may import."""

from __future__ import annotations


class Error(Exception):
    """The base class. `origin` says where the fault came from, and becomes text only when shown."""

    def __init__(self, message: str, origin: object = None) -> None:
        super().__init__(message)
        self.message = message
        self.origin = origin

    def __str__(self) -> str:
        return self.message if self.origin is None else f"{self.message}\n{self.origin}"


class VerifyError(Error):
    """An operation does not fit its operands."""


class ShapeError(VerifyError):
    """An operation does not fit the shapes of its operands."""


class FreeExtentError(ShapeError, TypeError):
    """Python needs a number, and has an extent that only a call will settle."""


class DTypeError(VerifyError):
    """An operation does not fit the dtypes of its operands."""


class ModelError(Error):
    """A file is not a valid model."""


class UnsupportedError(Error):
    """A model is valid, but needs something that Rabbet does not implement."""


class InputError(Error):
    """An input is missing, unknown, misshapen or mistyped, or holds an index out of range."""


class RequirementError(InputError):
    """The inputs' shapes break a condition that the program was compiled under."""


class DeviceError(Error):
    """There is no driver or no memory, a launch failed, or the simulator found a fault."""


class ArtifactError(Error):
    """A saved program is damaged, too new, or needs instructions that this machine lacks."""


class CompilerError(Error):
    """A bug in Rabbet itself."""
