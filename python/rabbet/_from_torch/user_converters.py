"""`converter`: makes a user's plain function of tensors an entry of the table of converters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from rabbet._from_torch.table import BUILT_IN, CONVERTERS, Call, dtype_of, fixed, name_of
from rabbet._frontend.user_code import UserFunction
from rabbet._graph.tensor import Tensor
from rabbet_lowering.errors import OptionError
from rabbet_runtime.errors import DTypeError, Error, UnsupportedError
from rabbet_runtime.extent import Expr

F = TypeVar("F", bound=Callable[..., Any])


def converter(operator: object, *, static_shapes: bool = False) -> Callable[[F], F]:
    """A decorator: compile the calls of a PyTorch operator by calling a function that builds them.

    The function gets the operator's arguments, with Rabbet's tensors for PyTorch's. It returns the
    operator's results, or `NotImplemented` to leave the call to Rabbet's own converter.

    Args:
        operator: what `torch.library.custom_op` returned, an operator of `torch.ops`, or a name
            such as "acme::scale" or "acme::scale.overload".
        static_shapes: whether extents and integer arguments must be numbers. The graph is then
            compiled for each set of sizes.
    """
    overload = _overload(operator)
    _check_convertible(overload)

    def register(function: F) -> F:
        CONVERTERS[name_of(overload)] = UserConverter(UserFunction(function), static_shapes)
        return function

    return register


def _overload(operator: Any) -> Any:
    if isinstance(operator, str):
        path = operator.replace("::", ".").split(".")
        try:
            operator = functools.reduce(getattr, path, torch.ops)
        except (AttributeError, RuntimeError):
            raise OptionError(f"PyTorch has no operator {operator!r}: define it first") from None
    if isinstance(operator, torch.library.CustomOpDef):
        return operator._opoverload
    if isinstance(operator, torch._ops.OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
        # Those that the dispatcher lacks are TorchScript's, on numbers.
        real = [each for each in overloads if torch._C._dispatch_has_kernel(each.name())]
        pure = [each for each in real if not each._schema.is_mutable] or overloads[:1]
        if len(pure) > 1:
            raise OptionError(f"{operator} has overloads: give one of {', '.join(map(str, pure))}")
        return pure[0]
    if not isinstance(operator, torch._ops.OpOverload):
        raise OptionError(
            f"{operator!r} is not an operator: give one of torch.ops, a name such as "
            "'acme::scale', or a function that torch.library.custom_op has made one"
        )
    return operator


def _check_convertible(overload: Any) -> None:
    """Refuse an operator whose converter would never be called."""
    schema = overload._schema
    if any(argument.alias_info for argument in schema.arguments):
        problem = "writes to an argument, or returns a view of one: have it return new tensors"
    elif not schema.returns or any("Tensor" not in str(each.type) for each in schema.returns):
        problem = "does not return only tensors"
    elif torch._C._dispatch_has_kernel_for_dispatch_key(
        overload.name(), "CompositeImplicitAutograd"
    ):
        problem = "is taken apart by PyTorch before Rabbet sees it (CompositeImplicitAutograd)"
    else:
        return
    raise UnsupportedError(f"{overload} cannot have a converter, as it {problem}")


@dataclass(frozen=True, eq=False)
class UserConverter:
    """Calls a user's function as the importer calls a built-in converter."""

    function: UserFunction
    static_shapes: bool

    def __str__(self) -> str:
        return str(self.function)

    def __call__(self, call: Call, *arguments: Any) -> Any:
        results = self._results(call, arguments)
        if results is NotImplemented:
            return BUILT_IN[name_of(call.node.target)](call, *arguments)
        return results

    def _results(self, call: Call, arguments: tuple[Any, ...]) -> Any:
        operator = call.node.target
        formals = zip(operator._schema.arguments, arguments, strict=True)
        pairs = [(formal, self._plain(formal, value)) for formal, value in formals]
        args = [value for formal, value in pairs if not formal.kwarg_only]
        kwargs = {formal.name: value for formal, value in pairs if formal.kwarg_only}
        results = self.function(call.sizes.graph, args, kwargs)
        if results is NotImplemented:
            if name_of(operator) not in BUILT_IN:
                problem = f"declines this call, and Rabbet has no converter for {operator}"
                raise UnsupportedError(f"{self} {problem}")
            return results
        traced = call.node.meta["val"]
        return self._checked(results, traced if isinstance(traced, list | tuple) else [traced])

    def _plain(self, formal: torch.Argument, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._plain(formal, item) for item in value]
        if isinstance(value, int) and "ScalarType" in str(formal.real_type):
            value = torch.ops.aten.empty([0], dtype=value).dtype  # A schema's default is a number.
        if isinstance(value, torch.dtype):
            return dtype_of(value)
        if self.static_shapes and isinstance(value, Tensor | Expr):
            for extent in value.shape if isinstance(value, Tensor) else [value]:
                fixed(extent)
        return value

    def _checked(self, results: list[Any], traced: list[Any] | tuple[Any, ...]) -> list[Any]:
        """`results`, if they are of the dtypes that PyTorch traced. The importer checks shapes."""
        if len(results) != len(traced):
            raise Error(f"{self} gives {len(results)} results, and PyTorch {len(traced)}")
        for position, (result, expected) in enumerate(zip(results, traced, strict=True)):
            if expected is None:
                continue
            gives = f"{self} gives {result} as result {position}"
            if not isinstance(result, Tensor):
                raise Error(f"{gives}, which must be a tensor")
            if result.dtype != dtype_of(expected.dtype):
                raise DTypeError(f"{gives}, and PyTorch {expected.dtype}: convert it with astype")
        return results
