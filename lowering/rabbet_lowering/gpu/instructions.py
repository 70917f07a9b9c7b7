"""The instructions of sm_75 and sm_80 that upstream's `gpu` and `vector` dialects do not reach."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import llvm, nvvm

from rabbet_lowering.emit.scalar import Val, constant, create, ir_type, select
from rabbet_lowering.gpu.block import SHARED_SPACE, Block
from rabbet_lowering.kernel.memory import Buffer, element_bytes
from rabbet_runtime.extent import Extent, terms_of

_GLOBAL_SPACE = 1
_DYNAMIC_STEP = -(2**31)  # how getelementptr says that an index is an operand


def address(block: Block, buffer: Buffer, offset: Extent | Val) -> ir.Value:
    """A pointer to an element, as the `nvvm` dialect takes it.

    No op gives a memref's pointer without cutting it to the width of an index. So this casts to
    the descriptor that the memref will become, and the conversion cancels the cast.
    """
    is_shared = ir.MemRefType(buffer.memref.type).memory_space is not None
    pointer = llvm.PointerType.get(SHARED_SPACE if is_shared else 0)
    word = f"i{block.gpu.index_bits}"
    sizes = ir.Type.parse(f"!llvm.array<1 x {word}>")
    type_ = llvm.StructType.get_literal([pointer, pointer, ir_type(word), sizes, sizes])
    cast = ir.Operation.create("builtin.unrealized_conversion_cast", [type_], [buffer.memref])
    start = llvm.extractvalue(pointer, cast.result, [1])
    if not is_shared:
        pointer = llvm.PointerType.get(_GLOBAL_SPACE)
        start = llvm.addrspacecast(pointer, start)
    # A step of its own for the constant term lets it become the instruction's immediate.
    fixed = 0 if isinstance(offset, Val) else terms_of(offset).get((), 0)
    position = offset if isinstance(offset, Val) else block.indices.emit(offset - fixed)
    element = ir_type("i8" if element_bytes(buffer.element) == 1 else buffer.element)
    steps = [position.convert("index_cast", word).ir]
    moved = llvm.getelementptr(pointer, start, steps, [_DYNAMIC_STEP], element, None)
    return llvm.getelementptr(pointer, moved, [], [fixed], element, None) if fixed else moved


def copy_async(to: ir.Value, source: ir.Value, size: int, is_inside: Val | bool) -> None:
    """Start copying 4, 8 or 16 bytes to shared memory. Unless `is_inside`, they are zeros."""
    count = None
    if is_inside is not True:
        assert isinstance(is_inside, Val)
        count = select(is_inside, constant(size, "i32"), 0).ir
    # Only whole vectors may bypass the L1 cache, where a tile would be of no further use.
    nvvm.cp_async_shared_global(to, source, size, "cg" if size == 16 else "ca", cp_size=count)


def commit_copies() -> None:
    """Close a group of this thread's copies."""
    nvvm.cp_async_commit_group()


def wait_for_copies(pending: int) -> None:
    """Wait for all of this thread's groups but the latest `pending`."""
    nvvm.cp_async_wait_group(pending)


def load_matrices(row: ir.Value, *, transposed: bool) -> list[Val]:
    """Four 8×8 matrices of 16-bit elements, one register each. Thread 8m + r gives m's row r."""
    shape = ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>")
    layout = "col" if transposed else "row"
    return unpacked(nvvm.ldmatrix(struct_of("i32", 4), row, 4, layout, shape, "b16"), "i32", 4)


def multiply_add(
    kinds: tuple[str, str], a: Sequence[Val], b: Sequence[Val], c: Sequence[Val]
) -> list[Val]:
    """`a * b + c` on a warp's fragments: 16 rows, 8 columns, and 16 bytes deep for each of b."""
    kind, total = kinds[0], c[0].element
    depth = len(b) * {"tf32": 4, "f16": 8, "bf16": 8, "u8": 16, "s8": 16}[kind]
    shape = ir.Attribute.parse(f"#nvvm.shape<m = 16, n = 8, k = {depth}>")
    pair = ir_type("f16", 2)
    left, right = ([llvm.bitcast(pair, x.ir) if kind == "f16" else x.ir for x in f] for f in (a, b))
    types = {"multiplicand_a_ptx_type": kind, "multiplicand_b_ptx_type": kinds[1]}
    types |= {"int_overflow_behavior": "wrapped"} if total == "i32" else {}
    totals = [x.ir for x in c]
    result = nvvm.mma_sync(struct_of(total, 4), shape, "row", "col", left, right, totals, **types)
    return unpacked(result, total, 4)


def round_to_tf32(x: Val) -> Val:
    """To nearest, as a register for `multiply_add`, which would otherwise truncate."""
    single = x.convert("bitcast", "f32")
    return Val(nvvm.convert_float_to_tf32(ir_type("i32"), single.ir, rnd="rna"), "i32")


def as_register(pair: Val) -> Val:
    """Two halves as one register for `multiply_add`."""
    return create("llvm.bitcast", [pair.ir], "i32")


def struct_of(element: str, count: int) -> ir.Type:
    return llvm.StructType.get_literal([ir_type(element)] * count)


def unpacked(struct: ir.Value, element: str, count: int) -> list[Val]:
    positions = (ir.DenseI64ArrayAttr.get([i]) for i in range(count))
    return [create("llvm.extractvalue", [struct], element, position=at) for at in positions]
