"""Sees through a dequantisation, so that a schedule can multiply the integers themselves."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rabbet_lowering.emit.scalar import bits
from rabbet_lowering.kernel.body import made_by, uncast, yielded
from rabbet_lowering.kernel.layout import Index
from rabbet_lowering.kernel.reader import Memory, view_source
from rabbet_lowering.kernel.tensor import Role, Tensor
from rabbet_runtime.extent import Extent, symbols


@dataclass(frozen=True)
class Quantised:
    """`(values - zero) * scale`, for bytes or nibbles. All three have one shape."""

    values: Tensor
    is_unsigned: bool
    scale: Tensor | None = None
    zero: Tensor | None = None

    @staticmethod
    def behind(tensor: Tensor) -> Quantised | None:
        """None unless the tensor's body is exactly that of a converted `rabbet.dequantize`."""
        if not tensor.is_elementwise or tensor.element != "f32" or len(tensor.operands) < 2:
            return None
        (values, scale, *zero), arguments = tensor.operands, list(tensor.body.arguments)
        product = made_by(yielded(tensor.body)[0], "arith.mulf")
        steps = product and made_by(product.operands[0], "arith.sitofp")
        if not product or not steps or values.element not in ("i4", "i8") or len(zero) > 1:
            return None
        difference = made_by(steps.operands[0], "arith.subi") if zero else steps
        if not difference or str(steps.operands[0].type) != "i32":
            return None
        widened = made_by(product.operands[1], "arith.extf")
        if (widened.operands[0] if widened else product.operands[1]) != arguments[1]:
            return None
        names = set(map(_widening, difference.operands, arguments[::2]))
        if names not in ({"arith.extsi"}, {"arith.extui"}):
            return None
        return Quantised(values, "arith.extui" in names, scale, *zero)

    @property
    def bits(self) -> int:
        return bits(self.values.element)

    @property
    def parameters(self) -> list[Tensor]:
        return [tensor for tensor in (self.scale, self.zero) if tensor is not None]

    def ignores(self, memory: Memory, index: Index, loop: Extent) -> bool:
        """Whether the scale and the zero point at `index` stay the same as `loop` runs."""

        def ignored_by(tensor: Tensor, at: Index) -> bool:
            while tensor.role is Role.VIEW and (source := view_source(memory, tensor, at)):
                tensor, at = source
            return tensor.role is Role.SPLAT or all(
                symbols(loop).isdisjoint(symbols(i)) for i in at
            )

        return all(ignored_by(parameter, index) for parameter in self.parameters)


def unspread(parameter: Tensor) -> Tensor:
    """The tensor with one element for each block, if `parameter` repeats those along its axes."""
    is_spread = parameter.is_repetitive and bool(parameter.extracted)
    source = parameter.extracted[0] if is_spread else parameter
    return source if len(source.shape) == len(parameter.shape) else parameter


def _widening(value: ir.Value, argument: ir.Value) -> str | None:
    op = made_by(value, "arith.extsi", "arith.extui")
    return op.name if op is not None and uncast(op.operands[0]) == argument else None
