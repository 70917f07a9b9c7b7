// Control flow, symbols and checks
// Calls are `func.call`.

defvar regionRules = [
  Rule<"region.block", "A region is one block, which ends in `yield`.">,
  Rule<"region.arguments", "A loop's regions take its carried values, and a branch takes none.">,
  Rule<"region.predicate", "A predicate has rank 0.">,
  Rule<"region.predicate-dtype", "A predicate is bool.">,
  Rule<"region.depth", "Regions nest at most 32 deep.">
];

def Rabbet_CondOp : Rabbet_Op<"cond", "inferCond", [RecursiveMemoryEffects]> {
  let summary = "Runs one of two regions, and gives what it yields";
  let description = "The regions may use values from outside.";
  let inputs = (ins Rabbet_Tensor:$predicate);
  let results = (outs Variadic<Rabbet_Tensor>:$outputs);
  let regions = (region AnyRegion:$then_region, AnyRegion:$else_region);
  let rules = regionRules # [
    Rule<"cond.branches", "The branches yield the same number of values, of the same shapes.">,
    Rule<"cond.branches-dtype", "The branches yield the same dtypes.">
  ];
}

def Rabbet_WhileLoopOp : Rabbet_Op<"while_loop", "inferWhileLoop", [RecursiveMemoryEffects]> {
  let summary = "Replaces the carried values by what `body` yields, while `condition` yields true";
  let description = "Both regions take the carried values, and may use values from outside.";
  let inputs = (ins Variadic<Rabbet_Tensor>:$inits);
  let results = (outs Variadic<Rabbet_Tensor>:$outputs);
  let regions = (region AnyRegion:$condition, AnyRegion:$body);
  let minOperands = 0;
  let maxOperands = -1;
  let rules = regionRules # [
    Rule<"while_loop.condition", "`condition` yields one value, the predicate.">,
    Rule<"while_loop.carried", "`body` yields as many values as it takes, of the same shapes.">,
    Rule<"while_loop.carried-dtype", "`body` yields the dtypes that it takes.">
  ];
}

def Rabbet_YieldOp : Rabbet_Op<"yield", "inferNothing",
                               [Pure, Terminator, ParentOneOf<["CondOp", "WhileLoopOp", "KernelOp"]>]> {
  let summary = "Ends a region of `cond`, `while_loop` or `kernel`";
  let inputs = (ins Variadic<Rabbet_Tensor>:$values);
  let results = (outs);
  let minOperands = 0;
  let maxOperands = -1;
}

defvar scalarRules = [
  Rule<"scalar.rank", "The operand has rank 0.">,
  Rule<"scalar.dtype", "The operand is `i64`.">
];

def Rabbet_BindOp : Rabbet_Op<"bind", "inferBind", []> {
  let summary = "Makes a computed size the value of a new symbol, for the rest of the block";
  let description = "A negative size is an `InputError`.";
  let inputs = (ins Rabbet_Tensor:$size);
  let options = (ins StrAttr:$symbol);
  let results = (outs);
  let rules = scalarRules # [
    Rule<"bind.name", "`symbol` is UTF-8 text, and not empty.">,
    Rule<"bind.fresh", "Neither the entry's arguments nor another `bind` in the module binds `symbol`.">
  ];
}

def Rabbet_RequireOp : Rabbet_Op<"require", "inferRequire", []> {
  let summary = "Checks a relation between two extents on each call";
  let description = "`predicate` is `eq` or `le`. A failure is an `InputError` that quotes `message`.";
  let options = (ins Rabbet_ExtentAttr:$lhs, Rabbet_ExtentAttr:$rhs, StrAttr:$predicate,
                     StrAttr:$message);
  let results = (outs);
}

def Rabbet_DimOp : Rabbet_Op<"dim", "inferDim"> {
  let summary = "The value of an extent, as an `index`";
  let description = "Made by the lowering to `linalg`; a source program uses `extent`.";
  let options = (ins Rabbet_ExtentAttr:$value);
  let results = (outs AnyType:$result);
}

def Rabbet_CheckIndexOp : Rabbet_Op<"check_index", "inferCheckIndex", []> {
  let summary = "Reports an index that is out of range for an extent of `bound`";
  let description = [{
    Made by the lowering of `gather` and `scatter`. `worst` is an offending index, which raises an
    `InputError`, or the least `i64` if there is none.
  }];
  let inputs = (ins Rabbet_Tensor:$worst);
  let options = (ins Rabbet_ExtentAttr:$bound);
  let results = (outs);
  let rules = scalarRules;
}
