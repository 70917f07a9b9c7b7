"""The table of converters: for each ONNX operator, the function that builds it from primitives.

This imports neither MLIR nor ONNX, since a cache hit reads it too.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from rabbet._from_onnx.values import Value

Build = TypeVar("Build", bound="Callable[..., Value | Sequence[Value]]")


@dataclass(frozen=True)
class Declaration:
    """As much of one of ONNX Runtime's operators as Rabbet implements, since `onnx` has no schema.

    An input is `name` or `name:type`, with a `?` if it is optional and a `*` if it repeats. The
    type is a dtype or a variable: `T` (the default) or `V` for floats, `A`, `B` or `C` for bytes,
    and `X`, `Y` or `Z` for any. An attribute is its default. One without a default is its type,
    and is optional if that is a list or `float | None`.
    """

    inputs: str
    outputs: int
    attributes: Mapping[str, object]


@dataclass(frozen=True)
class Converter:
    """`build(node, *inputs)` gives a node's output, or its outputs. An omitted input is None."""

    build: Callable[..., Value | Sequence[Value]]
    limit: str
    since: int
    declaration: Declaration | None = None


BUILT_IN: dict[str, Converter] = {}
CONVERTERS = ChainMap({}, BUILT_IN)
"""By operator, with its domain in front unless that is the default one. Users' lie on top."""

CONVERTED_OPSETS = {"": 29, "ai.onnx.ml": 5}
"""The newest opsets that the converters are written for. What a later one adds is refused."""


def users_converters() -> dict[str, Converter]:
    """Those that are registered now."""
    return dict(CONVERTERS.maps[0])


def converter(*operators: str, limit: str = "", since: int = 1) -> Callable[[Build], Build]:
    """Register a converter for the versions of `operators` from `since` on.

    `limit` goes on the support page.
    """

    def register(build: Build) -> Build:
        for operator in operators:
            assert operator not in BUILT_IN, operator
            BUILT_IN[operator] = Converter(build, limit, since)
        return build

    return register


def contrib(
    operator: str,
    inputs: str,
    outputs: int = 1,
    domain: str = "com.microsoft",
    /,
    **attributes: Any,
) -> Callable[[Build], Build]:
    """Register a converter with the `Declaration` of its operator. `limit` is as in `converter`."""
    name, limit = f"{domain}.{operator}".removeprefix("."), attributes.pop("limit", "")

    def register(build: Build) -> Build:
        assert name not in BUILT_IN, name
        BUILT_IN[name] = Converter(build, limit, 1, Declaration(inputs, outputs, attributes))
        return build

    return register
