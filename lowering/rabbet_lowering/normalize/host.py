"""A plan holds only tensors, so a scalar that crosses a function or steers it travels in one."""

from __future__ import annotations

from mlir import ir

from rabbet_lowering.kernel.body import made_by

_READS_A_FLAG = ("scf.if", "scf.condition")


def keep_scalars_in_tensors(entry: ir.Operation) -> None:
    block = entry.regions[0].blocks[0]
    for argument in block.arguments:
        if not isinstance(argument.type, ir.ShapedType):
            with ir.InsertionPoint.at_block_begin(block), entry.location:
                read = ir.Operation.create("tensor.extract", [argument.type], [argument])
            argument.replace_all_uses_except(read.result, read)
            argument.set_type(ir.RankedTensorType.get([], argument.type))
    _wrap_operands(block)


def _wrap_operands(block: ir.Block) -> None:
    for op in [view.operation for view in block]:
        with ir.InsertionPoint(op), op.location:
            if op.name == "func.return":
                for position, value in enumerate(op.operands):
                    op.operands[position] = _as_tensor(value)
            elif op.name in _READS_A_FLAG and not _is_stored_flag(flag := op.operands[0]):
                read = ir.Operation.create("tensor.extract", [flag.type], [_as_tensor(flag)])
                op.operands[0] = read.result
            for region in op.regions if op.name in ("scf.if", "scf.while") else ():
                if not region.blocks:
                    ir.Operation.create("scf.yield", ip=ir.InsertionPoint(region.blocks.append()))
                _wrap_operands(region.blocks[0])


def _is_stored_flag(flag: ir.Value) -> bool:
    read = made_by(flag, "tensor.extract")
    return read is not None and len(read.operands) == 1


def _as_tensor(value: ir.Value) -> ir.Value:
    if isinstance(value.type, ir.ShapedType):
        return value
    type_ = ir.RankedTensorType.get([], value.type)
    return ir.Operation.create("tensor.from_elements", [type_], [value]).result
