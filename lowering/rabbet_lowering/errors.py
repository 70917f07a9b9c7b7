"""The error for a bad request to the compiler. Those about models and inputs are the runtime's."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from ctypes import ArgumentError

from rabbet_runtime.errors import Error

_NAME = re.compile(r"(^|: |\()KeyboardInterrupt\b", re.MULTILINE)


class OptionError(Error, ValueError):
    """An option, a phase or a pipeline is unknown or malformed, or two options contradict."""


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a `value` that is none of `choices`, and list them."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")


@contextmanager
def restoring_interrupts() -> Iterator[None]:
    """Let Ctrl-C leave as a `KeyboardInterrupt`, whatever a library has made of it."""
    try:
        yield
    except Exception as error:
        if is_interrupt(error):
            raise KeyboardInterrupt from None
        raise


def is_interrupt(error: BaseException | None) -> bool:
    """Whether `error` came of Ctrl-C. MLIR's bindings and ctypes keep only the name of that."""
    while isinstance(error, Exception) and not isinstance(error, Error):
        is_wrapper = isinstance(error, RuntimeError | ValueError | ArgumentError)
        if is_wrapper and _NAME.search(str(error)):
            return True
        error = error.__context__
    return isinstance(error, KeyboardInterrupt)
