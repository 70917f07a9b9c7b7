// Kernels and the plan
// The compiler makes these, from the phase `kernels` on. [Architecture](architecture.md) shows them in use.

include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/FunctionInterfaces.td"

// Their result types are declared, so they have verifiers where the graph's ops have inference.
class Rabbet_LateOp<string mnemonic, list<Trait> traits = []> : Op<Rabbet_Dialect, mnemonic, traits> {
  list<Rule> rules = [];
  let hasVerifier = 1;
}

def Rabbet_Buffer : TypeDef<Rabbet_Dialect, "Buffer"> {
  let mnemonic = "buffer";
  let summary = "memory that holds a tensor";
  let parameters = (ins "::mlir::RankedTensorType":$tensor);
  let assemblyFormat = "`<` $tensor `>`";
}

def Rabbet_AnySchedule : Attr<CPred<"$_self.hasTrait<::rabbet::IsSchedule>()">, "a schedule"> {
  let returnType = "::mlir::Attribute";
  let convertFromStorage = "$_self";
}
def Rabbet_AnyTarget : AnyAttrOf<[Rabbet_CpuAttr, Rabbet_GpuAttr], "a CPU or a GPU">;
def Rabbet_TensorMaps : TypedArrayAttrBase<Rabbet_TensorMapAttr, "tensor maps">;

defvar onceRule = Rule<"module.once", "A module has at most one op of this kind.">;

def Rabbet_AllowTf32Op : Rabbet_LateOp<"allow_tf32", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Lets a GPU round the operands of float32 contractions to TF32";
  let description = "`precision=\"tf32\"` adds it, in the phase `rabbet`.";
  let assemblyFormat = "attr-dict";
  let rules = [onceRule];
}

def Rabbet_TargetOp : Rabbet_LateOp<"target", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Says which machine the module's kernels are scheduled for";
  let arguments = (ins Rabbet_AnyTarget:$machine);
  let assemblyFormat = "$machine attr-dict";
  let rules = [onceRule];
}

def Rabbet_StateOp : Rabbet_LateOp<"state", [HasParent<"::mlir::ModuleOp">]> {
  let summary = "Says that a session feeds the entry's argument `input` from its result `output`";
  let description = [{
    With a `buffer`, the state is updated in place. The argument `input` then only gives its shape.
    Its elements are in the argument `buffer`, in whose memory the result `output` is computed; the
    caller sees that result with the given `shape`. If the state grows along an `axis`, the buffer
    has that axis first, and room for more. It may have a narrower dtype.

    A call that overwrites elements may still fail. So it gets the state twice: in the argument
    `current`, which it only reads, and in `buffer` as it was one call earlier.
  }];
  let arguments = (ins I64Attr:$input, I64Attr:$output, OptionalAttr<I64Attr>:$buffer,
                       OptionalAttr<Rabbet_ShapeAttr>:$shape, OptionalAttr<I64Attr>:$axis,
                       OptionalAttr<I64Attr>:$current);
  let assemblyFormat = "attr-dict";
  let rules = [
    Rule<"state.positions", "Its arguments and its result exist, and belong to no other state.">,
    Rule<"state.types", "The result has the dtype and the rank of `input`; or else the type of `buffer` and `current`, and then `shape` has that rank and `axis` is within it.">
  ];
}

def Rabbet_KernelOp : Rabbet_LateOp<"kernel",
    [FunctionOpInterface, IsolatedFromAbove, HasParent<"::mlir::ModuleOp">]> {
  let summary = "Work that is done in one launch";
  let description = [{
    The arguments at the positions `constants` are weights, which `packings` may lay out anew:
    `{arg1 = #rabbet.packing<...>}`. Emitting the `schedule` replaces the body by a function of the
    same name elsewhere in the module. The kernel then says how to run that: over a `grid` of tasks
    or blocks, with `threads` to a block, and `scratch` bytes for each CPU thread or of shared
    memory. The runtime may cut each task into as many as `parts`, to suit its number of threads.
    A `persistent` grid is cut down to one block for each SM. A `dependent` kernel waits for
    earlier ones itself, so it may start before they end. The function takes the values of
    `extents`, and `tensor_maps`, after its buffers. `tied` is what each of its launches ties.

    On a GPU, a product with a free number of rows may have other schedules for few of them:
    `size_classes = {up_to_256 = ...}`. Each becomes a kernel, and a call launches the one that suits it.
    On a GPU it takes one address for all of `extents`, and one for each tensor map that has a symbol.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, TypeAttrOf<FunctionType>:$function_type,
                       OptionalAttr<DictArrayAttr>:$arg_attrs, OptionalAttr<DictArrayAttr>:$res_attrs,
                       OptionalAttr<DenseI64ArrayAttr>:$constants,
                       OptionalAttr<Rabbet_AnySchedule>:$schedule,
                       OptionalAttr<DictionaryAttr>:$size_classes,
                       OptionalAttr<DictionaryAttr>:$packings,
                       OptionalAttr<Rabbet_ShapeAttr>:$grid, OptionalAttr<I64Attr>:$threads,
                       OptionalAttr<Rabbet_ExtentAttr>:$parts, OptionalAttr<Rabbet_ExtentAttr>:$scratch,
                       OptionalAttr<Rabbet_ShapeAttr>:$extents,
                       OptionalAttr<Rabbet_TensorMaps>:$tensor_maps,
                       OptionalAttr<DenseI64ArrayAttr>:$tied, OptionalAttr<Rabbet_ExtentAttr>:$flops,
                       UnitAttr:$persistent, UnitAttr:$dependent, UnitAttr:$flush_denormals);
  let regions = (region MaxSizedRegion<1>:$body);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    ::mlir::Region *getCallableRegion() { return isExternal() ? nullptr : &getBody(); }
    ::llvm::ArrayRef<::mlir::Type> getArgumentTypes() { return getFunctionType().getInputs(); }
    ::llvm::ArrayRef<::mlir::Type> getResultTypes() { return getFunctionType().getResults(); }
    /// Null if the argument is read as it is.
    PackingAttr getPacking(unsigned argument);
  }];
  let rules = [
    Rule<"kernel.name", "The name is an identifier of letters, digits and `_`.">,
    Rule<"kernel.yield", "There is a result, and a body ends by yielding the results' types.">,
    Rule<"kernel.emitted", "A kernel has a body and perhaps a `schedule`, or else `grid`, `scratch`, `extents` and the rest.">,
    Rule<"kernel.argument", "`constants`, `packings` and `tensor_maps` name arguments that exist, and only constants are packed.">,
    Rule<"packing.bounds", "A packing's view lies within its constant, and is no larger. A group fills a word.">
  ];
}

def Rabbet_LaunchOp : Rabbet_LateOp<"launch",
    [DeclareOpInterfaceMethods<SymbolUserOpInterface>,
     DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Runs a kernel: on tensors, or in the plan on buffers, the last `outs` of which get the results";
  let description = [{
    `tied` has an entry for each result: the position of the operand in whose memory it is computed,
    or -1. On tensors this changes no value, as the planner copies an operand that is read later.
    The kernel must read such an operand only at the element that it is about to store, or as the
    input of a scatter, which then touches only the elements that it updates.
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, Variadic<AnyType>:$arguments,
                       OptionalAttr<I64Attr>:$outs, OptionalAttr<DenseI64ArrayAttr>:$tied);
  let results = (outs Variadic<AnyRankedTensor>:$outputs);
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    ::mlir::OperandRange getInputs() { return getArguments().drop_back(getOuts().value_or(0)); }
    ::mlir::OperandRange getDestinations() { return getArguments().take_back(getOuts().value_or(0)); }
  }];
  let rules = [
    Rule<"launch.kernel", "The symbol is a `rabbet.kernel`.">,
    Rule<"launch.signature", "Operands and results have the kernel's shapes, and are all tensors or all buffers.">,
    Rule<"launch.signature-dtype", "Operands and results have the kernel's dtypes.">,
    Rule<"launch.constant", "What the kernel takes as a constant is one, and a weight has the packing that the kernel reads.">,
    Rule<"launch.tied", "A result is tied to an operand of its type that is not a constant, and no two to the same. An emitted kernel has the same ties.">,
    Rule<"launch.overlap", "A buffer that is written is no other operand, unless the two are tied.">,
    Rule<"buffer.writable", "What is written is a `slot`, an `output` or the `buffer` of a state.">
  ];
}

class Rabbet_BufferOp<string mnemonic> : Rabbet_LateOp<mnemonic> {
  let results = (outs Rabbet_Buffer:$result);
  let extraClassDefinition = "LogicalResult $cppClass::verify() { return verifyBufferOp(*this); }";
}

def Rabbet_SlotOp : Rabbet_BufferOp<"slot"> {
  let summary = "A buffer at the start of the arena's slot `number`";
  let description = "Buffers use a slot in turn, and it is as large as the largest of them.";
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$number);
  let assemblyFormat = "$number attr-dict `:` qualified(type($result))";
}

def Rabbet_OutputOp : Rabbet_BufferOp<"output"> {
  let summary = "A buffer that is returned to the caller";
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

def Rabbet_WeightOp : Rabbet_LateOp<"weight"> {
  let summary = "A buffer that holds a constant, laid out by `packing` if there is one";
  let arguments = (ins ElementsAttr:$value, OptionalAttr<Rabbet_PackingAttr>:$packing);
  let results = (outs Rabbet_Buffer:$result);
  let assemblyFormat = "`(` $value `)` attr-dict `:` qualified(type($result))";
  let rules = [Rule<"buffer.contents", "A buffer holds a tensor of its own type. Only a launch reads a packed one.">];
}

def Rabbet_CopyOp : Rabbet_LateOp<"copy", [AllTypesMatch<["source", "destination"]>]> {
  let summary = "Copies one buffer to another";
  let arguments = (ins Rabbet_Buffer:$source, Rabbet_Buffer:$destination);
  let assemblyFormat = "$source `to` $destination attr-dict `:` qualified(type($source))";
}

def Rabbet_LoadOp : Rabbet_LateOp<"load",
    [TypesMatchWith<"the result is the buffer's tensor", "buffer", "result",
                    "::llvm::cast<::rabbet::BufferType>($_self).getTensor()">]> {
  let summary = "What a buffer holds now, for the branch, `bind` or `check_index` that follows";
  let arguments = (ins Rabbet_Buffer:$buffer);
  let results = (outs AnyRankedTensor:$result);
  let assemblyFormat = "$buffer attr-dict `:` qualified(type($buffer))";
}
