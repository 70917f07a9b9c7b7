"""The table of converters: for each ONNX operator, the function that builds it from primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rabbet._from_onnx.values import Value

Build = TypeVar("Build", bound=Callable[..., Value | Sequence[Value]])


@dataclass(frozen=True)
class Converter:
    """`build(node, *inputs)` gives a node's output, or its outputs. An omitted input is None."""

    build: Callable[..., Value | Sequence[Value]]
    limit: str
    since: int


CONVERTERS: dict[str, Converter] = {}
"""By operator, with its domain in front unless that is the default one."""


def converter(*operators: str, limit: str = "", since: int = 1) -> Callable[[Build], Build]:
    """Register a converter for the versions of `operators` from `since` on.

    `limit` goes on the support page.
    """

    def register(build: Build) -> Build:
        for operator in operators:
            assert operator not in CONVERTERS, operator
            CONVERTERS[operator] = Converter(build, limit, since)
        return build

    return register
