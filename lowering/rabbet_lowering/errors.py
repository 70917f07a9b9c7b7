"""The error for a bad request to the compiler. Those about models and inputs are the runtime's."""

from collections.abc import Collection

from rabbet_runtime.errors import Error


class OptionError(Error, ValueError):
    """An option, a phase or a pipeline is unknown or malformed, or two options contradict."""


def check_choice(what: str, value: object, choices: Collection[str]) -> None:
    """Refuse a `value` that is none of `choices`, and list them."""
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"unknown {what} {value!r}: choose from {', '.join(choices)}")
