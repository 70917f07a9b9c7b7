// Kernels of one's own
// `rabbet.kernel` traces these; [Kernels](kernels.md) shows them in use. Between a `read` and a `write` stand the graph's own ops.

include "mlir/IR/RegionKindInterface.td"

def Rabbet_TiledOp : Rabbet_LateOp<"tiled", [Pure, IsolatedFromAbove, SingleBlock, NoTerminator]> {
  let summary = "Computes its results by loops over tiles, in one launch";
  let description = [{
    The body takes a buffer for each operand, then one of zeros for each new result. The results are
    what those hold in the end, followed by the operands at the positions `updates`, which the body
    may also write. `label` only names the kernel.
  }];
  let arguments = (ins StrAttr:$label, Variadic<AnyType>:$inputs,
                       OptionalAttr<DenseI64ArrayAttr>:$updates);
  let results = (outs Variadic<AnyType>:$outputs);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $label `(` $inputs `)` attr-dict `:` functional-type($inputs, $outputs) $body
  }];
  let rules = [
    Rule<"tiled.updates", "There is a result. `updates` names operands, none twice, and the last results have their types.">,
    Rule<"tiled.arguments", "The body takes a buffer of each operand's type, then of each new result's.">,
    Rule<"tiled.placement", "Loops, locals, reads and writes stand in a `tiled` or in its loops. A `tiled` does not.">
  ];
}

class Rabbet_LoopOp<string mnemonic> : Rabbet_LateOp<mnemonic, [SingleBlock, NoTerminator]> {
  let arguments = (ins StrAttr:$start, StrAttr:$size, Rabbet_ExtentAttr:$extent,
                       OptionalAttr<I64Attr>:$step);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$start `,` $size `of` $extent (`by` $step^)? attr-dict-with-keyword $body";
  let extraClassDefinition = "LogicalResult $cppClass::verify() { return verifyLoopOp(*this); }";
  let rules = [
    Rule<"loop.symbols", "`start` and `size` are two names, which no input, `bind` or loop around it has. The body takes no values.">,
    Rule<"loop.step", "`step` is from 1 to 2^30.">
  ];
}

def Rabbet_TilesOp : Rabbet_LoopOp<"tiles"> {
  let summary = "Runs its body for each tile of `extent`, in any order or at once";
  let description = [{
    The body has the tile's first index and its length as the symbols `start` and `size`. All tiles
    but the last have the size `step`; without one, the schedule chooses. What one tile writes, no
    other may read or write.
  }];
}

def Rabbet_StepsOp : Rabbet_LoopOp<"steps"> {
  let summary = "Runs its body for each tile of `extent`, in order";
  let description = "The tiles are those of `tiles`.";
}

def Rabbet_LocalOp : Rabbet_LateOp<"local"> {
  let summary = "A buffer of zeros, for the rest of the block";
  let results = (outs Res<Rabbet_Buffer, "", [MemAlloc]>:$result);
  let assemblyFormat = "attr-dict `:` qualified(type($result))";
}

defvar accessRules = [
  Rule<"access.rank", "The tensor has the buffer's rank, and `starts` and `strides` an entry for each dimension.">,
  Rule<"access.strides", "Strides are from 1 to 2^30.">,
  Rule<"access.dtype", "The tensor has the buffer's dtype.">
];

def Rabbet_ReadOp : Rabbet_LateOp<"read"> {
  let summary = "What a buffer holds now, from `starts` on and `strides` apart";
  let description = "An element outside the buffer is an error: on compiling if that is certain, or else on a call.";
  let arguments = (ins Arg<Rabbet_Buffer, "", [MemRead]>:$buffer, Rabbet_ShapeAttr:$starts,
                       DenseI64ArrayAttr:$strides);
  let results = (outs AnyType:$result);
  let assemblyFormat = [{
    $buffer `at` $starts `by` $strides attr-dict `:` qualified(type($buffer)) `->` type($result)
  }];
  let rules = accessRules;
}

def Rabbet_WriteOp : Rabbet_LateOp<"write"> {
  let summary = "Stores a tensor in the elements that a `read` would give";
  let arguments = (ins Arg<Rabbet_Buffer, "", [MemWrite]>:$buffer, AnyType:$tile,
                       Rabbet_ShapeAttr:$starts, DenseI64ArrayAttr:$strides);
  let assemblyFormat = [{
    $tile `to` $buffer `at` $starts `by` $strides attr-dict `:` type($tile) `to` qualified(type($buffer))
  }];
  let rules = accessRules # [
    Rule<"write.writable", "The buffer is a local, a new result's, or that of an operand in `updates`.">
  ];
}
