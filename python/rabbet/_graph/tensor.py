"""`Tensor`: a value in a graph, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np
from mlir import ir
from numpy.typing import DTypeLike

from rabbet._graph.dtypes import DType, Scalar
from rabbet._graph.origin import Origin
from rabbet._graph.other_names import missing
from rabbet._graph.refusal import usage_error
from rabbet._graph.shapes import Axes, Shape, ShapeLike
from rabbet._graph.state import Scope
from rabbet_runtime.errors import VerifyError
from rabbet_runtime.extent import Expr, Extent, product
from rabbet_runtime.memory import Array

if TYPE_CHECKING:
    from rabbet._graph.graph import Graph

Operand: TypeAlias = "Tensor | Scalar | Expr | Array | np.generic"

OPERATIONS: dict[str, Callable[..., Tensor]] = {}
"""The functions behind a tensor's operators, by name. `rabbet.ops`, which lies above, fills it."""

_CONVERTIBLE = (int, float, Expr, np.ndarray, np.generic, list, tuple, range, ir.Value)


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, object], Tensor]:
    def method(self: Tensor, other: object) -> Any:
        if not isinstance(other, (Tensor, *_CONVERTIBLE)):
            return NotImplemented
        function = OPERATIONS[name]
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Tensor, Operand], Tensor], ...]:
    return _operator(name), _operator(name, reflected=True)


def _along_axis(name: str) -> Callable[..., Tensor]:
    """The function `name` as NumPy's method. `np.sum(x)` calls it too, with None for defaults."""

    def method(self: Tensor, axis: Axes = None, dtype: Any = None, **options: Any) -> Tensor:
        if name in ("mean", "var", "std") and dtype is not None:
            self, dtype = self.astype(dtype), None
        options["dtype"] = dtype
        given = {"correction" if k == "ddof" else k: v for k, v in options.items() if v is not None}
        is_flattened = axis is None and name.startswith("cumulative")
        return OPERATIONS[name](self.ravel() if is_flattened else self, axis=axis, **given)

    method.__qualname__ = f"Tensor.{name}"
    method.__doc__ = f"`ops.{name}(self, axis=axis, **options)`."
    return method


class Tensor:
    """The result of an op. It has a shape and a dtype, but no value until the graph is run."""

    __slots__ = ("__weakref__", "_scope", "_value", "dtype", "graph", "shape")
    __array_ufunc__ = None  # so that `array + tensor` comes here

    graph: Graph
    shape: Shape
    dtype: DType

    def __init__(self, graph: Graph, scope: Scope, value: ir.Value[Any]) -> None:
        # Read now: the value is gone if the region that holds it is refused.
        self.shape, self.dtype = graph._shape_and_dtype(value.type)
        self.graph = graph
        self._scope = scope
        self._value = value

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> Extent:
        """The number of elements."""
        return product(self.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return OPERATIONS["permute_dims"](self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return OPERATIONS["matrix_transpose"](self)

    @property
    def at(self) -> Updater:
        """`x.at[key].set(value)` is a copy of `x` after `x[key] = value`."""
        return Updater(self)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        """`ops.astype(self, dtype)`."""
        return OPERATIONS["astype"](self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """`ops.reshape(self, shape)`; the extents may also be given one by one."""
        target: ShapeLike = shape[0] if len(shape) == 1 else shape
        return OPERATIONS["reshape"](self, target)

    def ravel(self) -> Tensor:
        """The elements in row-major order, along one axis."""
        return self.reshape([self.size])

    flatten = ravel

    def transpose(self, *axes: Any) -> Tensor:
        """`ops.permute_dims(self, axes)`; the axes may be given one by one. None reverses them."""
        order = axes[0] if len(axes) == 1 else axes or None
        return self.T if order is None else OPERATIONS["permute_dims"](self, order)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """The tensor with two axes exchanged."""
        if axis1 in (axis2, axis2 + self.ndim, axis2 - self.ndim):
            return OPERATIONS["moveaxis"](self, axis1, axis2)
        return OPERATIONS["moveaxis"](self, (axis1, axis2), (axis2, axis1))

    def squeeze(self, axis: Axes = None) -> Tensor:
        """`ops.squeeze(self, axis)`; by default, of the axes whose extent is always 1."""
        units = [position for position, extent in enumerate(self.shape) if extent == 1]
        return OPERATIONS["squeeze"](self, units if axis is None else axis)

    def clip(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """`ops.clip(self, min, max)`."""
        return OPERATIONS["clip"](self, min, max)

    def dot(self, other: Operand) -> Tensor:
        """`ops.tensordot` of the last axis with the other's only or second last one."""
        axis = -min(np.ndim(cast(Any, other)), 2)
        if not (axis and self.ndim):
            return self * other
        return OPERATIONS["tensordot"](self, other, axes=([-1], [axis]))

    def copy(self) -> Tensor:
        """The tensor itself, since none ever changes."""
        return self

    sum, prod, mean, var, std = map(_along_axis, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_along_axis, ("max", "min", "argmax", "argmin"))
    all, any = map(_along_axis, ("all", "any"))
    cumsum, cumprod = map(_along_axis, ("cumulative_sum", "cumulative_prod"))

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return import_module("rabbet.ops")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise missing("a rabbet.Tensor", name, OPERATIONS)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("pow")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Tensor:
        return OPERATIONS["negative"](self)

    def __pos__(self) -> Tensor:
        return OPERATIONS["positive"](self)

    def __abs__(self) -> Tensor:
        return OPERATIONS["abs"](self)

    def __invert__(self) -> Tensor:
        return OPERATIONS["bitwise_invert"](self)

    def __getitem__(self, key: Any) -> Tensor:
        return OPERATIONS["getitem"](self, key)

    def __setitem__(self, key: object, value: object) -> NoReturn:
        fix = "make a new one, as in `x = x.at[index].set(value)`"
        raise _located(usage_error("tensor.immutable", f"{self!r} cannot be assigned to", fix))

    def __len__(self) -> int:
        if self.ndim and isinstance(self.shape[0], int):
            return self.shape[0]
        return cast(int, OPERATIONS["length"](self))

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[position] for position in range(len(self))])

    def __bool__(self) -> NoReturn:
        raise self._no_value(
            "Python cannot branch on it",
            "use ops.where, ops.cond or ops.while_loop, and &, | and ~ for and, or and not",
        )

    def __int__(self) -> NoReturn:
        raise self._no_value("it is not a Python number", "Graph.bind makes an extent of it")

    def __float__(self) -> NoReturn:
        raise self._no_value("it is not a Python number", "use the functions of rabbet.ops")

    __index__ = __int__

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise self._no_value("NumPy cannot read it", "use rabbet.ops, or make it an output")

    def _no_value(self, consequence: str, fix: str) -> VerifyError:
        problem = f"{self!r} has no value while its graph is built, so {consequence}"
        return _located(usage_error("tensor.no-value", problem, fix))

    def __repr__(self) -> str:
        return f"Tensor({type_text(self)})"


@dataclass(frozen=True, eq=False)
class Updater:
    """`x.at`, which takes any index that `x` takes."""

    tensor: Tensor

    def __getitem__(self, key: Any) -> Update:
        return Update(self.tensor, key)

    __iter__ = None  # or Python would try 0, 1, 2, ... for ever


@dataclass(frozen=True, eq=False)
class Update:
    """`x.at[key]`. Each method gives a new tensor, and applies every repeat of an index in turn."""

    tensor: Tensor
    key: Any

    def set(self, values: Operand) -> Tensor:
        """The tensor with `values` in place of the selected elements."""
        return OPERATIONS["at"](self.tensor, self.key, values, "set")

    def add(self, values: Operand) -> Tensor:
        """The tensor with `values` added to the selected elements."""
        return OPERATIONS["at"](self.tensor, self.key, values, "sum")

    def multiply(self, values: Operand) -> Tensor:
        """The tensor with the selected elements multiplied by `values`."""
        return OPERATIONS["at"](self.tensor, self.key, values, "prod")

    def min(self, values: Operand) -> Tensor:
        """The tensor with the selected elements lowered to at most `values`."""
        return OPERATIONS["at"](self.tensor, self.key, values, "min")

    def max(self, values: Operand) -> Tensor:
        """The tensor with the selected elements raised to at least `values`."""
        return OPERATIONS["at"](self.tensor, self.key, values, "max")


def value_of(tensor: Tensor) -> ir.Value[Any]:
    """The MLIR value that `tensor` stands for."""
    return tensor._value


def type_text(tensor: Tensor) -> str:
    """A tensor's dtype and shape, for a message: `float32[batch, 3]`."""
    return f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"


Expr.locate = Origin


def _located(error: VerifyError) -> VerifyError:
    error.origin = Origin()
    return error
