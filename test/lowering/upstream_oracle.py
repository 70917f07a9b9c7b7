"""Evaluates linalg on tensors without Rabbet's lowering: upstream's loops, run by MLIR's JIT.

Upstream has no lowering for attention, or ops that go along a row. Those are cut out of the
function, and computed by the reference interpreter between runs of the rest.
"""

import ctypes
import re

import numpy as np
from mlir import ir
from mlir.dialects import arith, builtin, linalg, memref, scf
from mlir.dialects.arith import CmpFPredicate, CmpIPredicate
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager

from rabbet_dialect import create_context, reference
from rabbet_dialect.module import entry_function, input_signature
from rabbet_dialect.types import extent_of, numpy_dtype, shape_of
from rabbet_lowering.pipeline import clone
from rabbet_runtime.extent import evaluate as extent_value

TO_LOOPS = """builtin.module(
    convert-elementwise-to-linalg, one-shot-bufferize{bufferize-function-boundaries
    copy-before-write function-boundary-type-conversion=identity-layout-map})"""
TO_LLVM = """builtin.module(
    func.func(math-expand-ops{ops=fpowi,rsqrt}), convert-math-to-llvm, convert-math-to-libm,
    arith-expand, expand-strided-metadata, lower-affine, convert-scf-to-cf, convert-to-llvm,
    reconcile-unrealized-casts)"""
NOT_LINALG = (
    "rabbet.attention",
    "rabbet.scan",
    "rabbet.sort",
    "rabbet.scatter",
    "rabbet.compact",
    "rabbet.suppress",
)
CHECKS = ("rabbet.require", "rabbet.check_index", "rabbet.target", "rabbet.allow_tf32")


class Undefined(Exception):
    """On these inputs the text does something that MLIR gives no meaning, or fails an assertion."""


def evaluate(text, inputs):
    """The results of `text` for a list of arrays. A `tensor.empty` holds zeros, as in Rabbet."""
    return Oracle(text, inputs).run(inputs)


class Oracle:
    """Compiled once, for inputs of these shapes."""

    def __init__(self, text, inputs):
        with create_context(), ir.Location.unknown():
            text = re.sub(r"rabbet\.kernel @", "func.func private @", text)
            text = text.replace("rabbet.launch", "func.call").replace("rabbet.yield", "func.return")
            self._module = ir.Module.parse(text)
            entry = entry_function(self._module)
            self._dtypes = [numpy_dtype(t.element_type) for t in entry.type.results]
            self._symbols = {}
            if "#rabbet.shape" in text:
                self._symbols = input_signature(entry).solve([x.shape for x in inputs])
            run_passes(self._module, "builtin.module(inline{default-pipeline=}, symbol-dce)")
            self._cuts = find(self._module, *NOT_LINALG)
            module = self._upstream_only(clone(self._module))
            self._types = [
                (t.rank, numpy_dtype(t.element_type)) for t in entry_function(module).type.results
            ]
            self._engine, self._is_undefined = compile_guarded(module), ctypes.c_bool()
            address = ctypes.c_void_p(ctypes.addressof(self._is_undefined))
            self._engine.raw_register_runtime("is_undefined", address)

    def _upstream_only(self, module):
        entry = entry_function(module)
        block = entry.body.blocks[0]
        *_, returned = block.operations
        for op in find(module, "rabbet.dim"):
            size = extent_value(extent_of(op.attributes["value"]), self._symbols)
            with ir.InsertionPoint(op):
                op.result.replace_all_uses_with(arith.constant(ir.IndexType.get(), size))
        for op in find(module, *NOT_LINALG):
            for result in op.results:
                result.replace_all_uses_with(block.add_argument(result.type, op.location))
        results = [
            *returned.operands,
            *(x for op in find(module, *NOT_LINALG) for x in op.operands),
        ]
        ir.Operation.create("func.return", [], results, ip=ir.InsertionPoint(returned))
        signature = ir.FunctionType.get(block.arguments.types, [x.type for x in results])
        plain = {"function_type": ir.TypeAttr.get(signature), "sym_name": ir.StringAttr.get("main")}
        function = ir.Operation.create("func.func", attributes=plain, regions=1, ip=False)
        function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        returned.erase()
        for op in find(module, "rabbet.dim", *CHECKS, *NOT_LINALG):
            op.erase()
        block.append_to(function.regions[0])
        module.body.append(function)
        entry.erase()
        text = re.sub(r", #rabbet\.shape<\[.*?\]>", "", str(module))
        return ir.Module.parse(re.sub(r"(?<=[x <(])ui(\d+)\b", r"i\1", text))

    def run(self, inputs):
        given = [
            np.zeros(
                concrete_shape(result.type, self._symbols), numpy_dtype(result.type.element_type)
            )
            for op in self._cuts
            for result in op.results
        ]
        for _ in self._cuts:  # Each round settles at least one more of them.
            operands = iter(self._call(inputs + given)[0][len(self._dtypes) :])
            given = [
                result
                for op in self._cuts
                for result in reference.evaluate(
                    op, [next(operands) for _ in range(len(op.operands))], self._symbols
                )
            ]
        outputs, is_undefined = self._call(inputs + given)
        if is_undefined:
            raise Undefined
        return [x.view(dtype) for x, dtype in zip(outputs, self._dtypes, strict=False)]

    def _call(self, arrays):
        arrays = [np.array(x, order="C") for x in arrays]
        fields = [(f"r{i}", descriptor_type(rank)) for i, (rank, _) in enumerate(self._types)]
        results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
        descriptors = [results, *map(descriptor_of, arrays)]
        flag = self._is_undefined
        flag.value = False
        self._engine.invoke("main", *(ctypes.pointer(ctypes.pointer(x)) for x in descriptors))
        pairs = zip(fields, self._types, strict=True)
        return [array_of(getattr(results, f[0]), dtype) for f, (_, dtype) in pairs], flag.value


def concrete_shape(type_, symbols):
    return [extent_value(extent, symbols) for extent in shape_of(type_)]


def run_passes(module, pipeline):
    PassManager.parse(pipeline).run(module.operation)


def find(module, *names):
    found = []

    def visit(op):
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def compile_guarded(module):
    for op in find(module, "tensor.empty"):
        with ir.InsertionPoint.after(op):
            element = op.result.type.element_type
            zero = arith.constant(element, 0.0 if isinstance(element, ir.FloatType) else 0)
            filled = linalg.fill(zero, outs=[op.result])
            op.result.replace_all_uses_except(filled, filled.owner.operation)
    for op in find(module, "linalg.generic"):
        keep_unwritten_elements(op)
    run_passes(module, TO_LOOPS)
    for op in find(module, "memref.copy"):  # A strided one would call a support library.
        with ir.InsertionPoint(op):
            linalg.copy(op.operands[0], outs=[op.operands[1]])
        op.erase()
    run_passes(module, "builtin.module(convert-linalg-to-loops, lower-affine)")
    with ir.InsertionPoint(module.body):
        flag = ir.MemRefType.get([], ir.IntegerType.get_signless(1))
        memref.GlobalOp("is_undefined", flag)
    for op in find(module, *GUARDS):
        with ir.InsertionPoint(op):
            GUARDS[op.name](op)
    for op in find(module, "memref.load", "memref.store"):
        access_bit_as_byte(op)
    run_passes(module, TO_LLVM)
    return ExecutionEngine(module, opt_level=0, enable_pic=True)


def keep_unwritten_elements(op):
    """Bufferisation drops the old value of a result unless the body mentions it."""
    block = op.regions[0].blocks[0]
    *_, end = block.operations
    with ir.InsertionPoint(end):
        for i, old in enumerate(list(block.arguments)[-len(op.results) :]):
            same = arith.constant(ir.IntegerType.get_signless(1), 1)
            end.operands[i] = arith.select(same, end.operands[i], old)


def access_bit_as_byte(op):
    """This build of MLIR asserts that what is loaded or stored has eight bits or more."""
    position = int(op.name == "memref.store")
    buffer, byte = op.operands[position], ir.IntegerType.get_signless(8)
    if str(bit := buffer.type.element_type) != "i1":
        return
    with ir.InsertionPoint(op):
        type_ = ir.MemRefType.get(buffer.type.shape, byte, buffer.type.layout)
        op.operands[position] = builtin.unrealized_conversion_cast([type_], [buffer])
        if op.name == "memref.store":
            op.operands[0] = arith.extui(byte, op.operands[0])
        else:
            loaded = memref.load(op.operands[0], list(op.operands)[1:])
            op.result.replace_all_uses_with(arith.trunci(bit, loaded))
            op.erase()


def index(number):
    return arith.constant(ir.IndexType.get(), number)


def expect(holds):
    """Note at run time if `holds` does not."""
    bit = ir.IntegerType.get_signless(1)
    with ir.InsertionPoint(scf.IfOp(arith.xori(holds, arith.constant(bit, 1))).then_block):
        flag = memref.get_global(ir.MemRefType.get([], bit), "is_undefined")
        memref.store(arith.constant(bit, 1), flag, [])
        scf.yield_([])


def keep_operand(op, position, holds, otherwise):
    expect(holds)
    value = op.operands[position]
    op.operands[position] = arith.select(holds, value, arith.constant(value.type, otherwise))


def guard_access(op):
    first = 1 if op.name == "memref.load" else 2
    for axis, position in enumerate(range(first, len(op.operands))):
        size = memref.dim(op.operands[first - 1], index(axis))
        keep_operand(op, position, arith.cmpi(CmpIPredicate.ult, op.operands[position], size), 0)


def width_of(value):
    return getattr(value.type, "width", 64)


def guard_division(op):
    a, b = op.operands
    holds = arith.cmpi(CmpIPredicate.ne, b, arith.constant(b.type, 0))
    if op.name.endswith("si"):
        is_lowest = arith.cmpi(CmpIPredicate.eq, a, arith.constant(a.type, -(1 << width_of(a) - 1)))
        overflows = arith.andi(
            is_lowest, arith.cmpi(CmpIPredicate.eq, b, arith.constant(b.type, -1))
        )
        holds = arith.cmpi(CmpIPredicate.ugt, holds, overflows)
    keep_operand(op, 1, holds, 1)


def guard_shift(op):
    count = op.operands[1]
    keep_operand(
        op, 1, arith.cmpi(CmpIPredicate.ult, count, arith.constant(count.type, width_of(count))), 0
    )


def guard_conversion(op):
    x, size = op.operands[0], 2.0 ** width_of(op.result)
    low, high = (-size / 2 - 1, size / 2) if op.name == "arith.fptosi" else (-1.0, size)
    above = arith.cmpf(CmpFPredicate.OGT, x, arith.constant(x.type, low))
    keep_operand(
        op,
        0,
        arith.andi(above, arith.cmpf(CmpFPredicate.OLT, x, arith.constant(x.type, high))),
        0.0,
    )


def guard_assertion(op):
    expect(op.operands[0])
    op.erase()


GUARDS = {
    **dict.fromkeys(("memref.load", "memref.store"), guard_access),
    **{f"arith.{op}{s}i": guard_division for op in ("div", "rem", "ceildiv") for s in "su"},
    "arith.floordivsi": guard_division,
    **dict.fromkeys(("arith.shli", "arith.shrsi", "arith.shrui"), guard_shift),
    **dict.fromkeys(("arith.fptosi", "arith.fptoui"), guard_conversion),
    "cf.assert": guard_assertion,
}


def descriptor_type(rank):
    words = ctypes.c_int64 * rank
    fields = [("base", ctypes.c_void_p), ("data", ctypes.c_void_p), ("offset", ctypes.c_int64)]
    fields += [("shape", words), ("strides", words)]
    return type("Descriptor", (ctypes.Structure,), {"_fields_": fields})


def descriptor_of(array):
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return descriptor_type(array.ndim)(
        array.ctypes.data, array.ctypes.data, 0, array.shape, strides
    )


def array_of(descriptor, dtype):
    shape = tuple(descriptor.shape)
    data = ctypes.string_at(descriptor.data, int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)
