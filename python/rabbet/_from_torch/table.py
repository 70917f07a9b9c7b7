"""The table of converters, and what each is told of the node that it converts."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from rabbet import ops
from rabbet._from_torch.symbols import needs_sizes
from rabbet._frontend.sizes import Sizes
from rabbet._graph.dtypes import DType, as_dtype, is_half
from rabbet._graph.shapes import Shape
from rabbet._graph.tensor import Tensor
from rabbet_runtime.extent import Expr

#: Takes a `Call`, then every argument of the operator's schema, in order. Of an operator with
#: several results it may return only the first few. They are converted to the traced dtypes.
Converter: TypeAlias = Callable[..., Any]
_C = TypeVar("_C", bound=Converter)

BUILT_IN: dict[str, Converter] = {}
#: Users' converters lie on top.
CONVERTERS = ChainMap({}, BUILT_IN)
#: For the nodes that take or give a complex tensor.
COMPLEX_CONVERTERS: dict[str, Converter] = {}


@dataclass(frozen=True)
class Call:
    """A node, with the shape and dtype that PyTorch found for its first result."""

    node: torch.fx.Node
    find_shape: Callable[[], Shape]
    dtype: DType
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        """It is not known if the node itself finds a size from its data."""
        return self.find_shape()

    def uses(self, result: int) -> bool:
        """Whether the graph reads one of the node's several results."""
        picks = (user for user in self.node.users if user.target is operator.getitem)
        return any(pick.args[1] == result for pick in picks)

    def operand(self, value: Any) -> Tensor:
        """`value` in the dtype in which PyTorch computes the result: for halves, float32."""
        if not is_half(self.dtype):
            return cast(value, self.dtype)
        return cast(cast(value, self.dtype) if isinstance(value, Tensor) else value, "float32")


@dataclass(frozen=True)
class NodeOrigin:
    """The `origin` of an error that arose in converting the node called `name`."""

    name: str
    label: str

    def __str__(self) -> str:
        return f"  at {self.label}"


def converts(names: str, table: dict[str, Converter] = BUILT_IN) -> Callable[[_C], _C]:
    """Register a converter for the overloads `names`, such as "add.Tensor add.Scalar"."""

    def register(converter: _C) -> _C:
        table.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def name_of(target: object) -> str:
    """An operator's name in the table. A placeholder's target is text, and names none."""
    if isinstance(target, str):
        return ""
    return str(target).removeprefix("aten.").removesuffix(".default")


def dtype_of(dtype: torch.dtype) -> DType:
    """NumPy's dtype for PyTorch's, or for that of its parts if it is complex."""
    return as_dtype(str(dtype.to_real()).removeprefix("torch."))


def common_dtype(lhs: Any, rhs: Any) -> DType:
    """The dtype in which PyTorch compares two of a node's arguments."""
    return dtype_of(torch.result_type(_example(lhs), _example(rhs)))


def _example(argument: Any) -> Any:
    """Something that promotes as `argument` does."""
    traced = argument.meta["val"] if isinstance(argument, torch.fx.Node) else argument
    if isinstance(traced, torch.Tensor):
        return torch.empty([0] * traced.ndim, dtype=traced.dtype, device="meta")
    return traced.node.pytype(1) if hasattr(traced, "node") else traced


def cast(value: Any, dtype: DType | str) -> Tensor:
    """A tensor, an extent or a number as a tensor of `dtype`. A number too large for it wraps."""
    if isinstance(value, Tensor | Expr):
        return ops.asarray(value, dtype=dtype)
    with np.errstate(all="ignore"):
        return ops.asarray(np.array(value).astype(as_dtype(dtype)))


def as_vector(x: Tensor) -> Tensor:
    """`x`, with an axis if it has none: to PyTorch, a scalar has an axis 0."""
    return x if x.ndim else ops.reshape(x, [1])


def fixed(extent: int | Expr) -> int:
    """An extent that must be known at compile time."""
    if not isinstance(extent, int):
        raise needs_sizes(extent)
    return extent
