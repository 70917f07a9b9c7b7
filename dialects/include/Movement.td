// Making and moving data

def Rabbet_ConstantOp : Rabbet_Op<"constant", "inferConstant", [Pure, ConstantLike]> {
  let summary = "A tensor that is known at compile time";
  let description = [{
    A small or uniform value is `dense`. A large one is a `dense_resource`, which refers to memory
    outside the IR and is never copied. A resource of bool has one byte for each element.
  }];
  let options = (ins AnyAttr:$value);
  let rules = [Rule<"constant.value", "`value` is `dense` or `dense_resource`, of a static type.">];
  let folder = "foldConstant";
}

def Rabbet_IotaOp : Rabbet_Op<"iota", "inferIota"> {
  let summary = "The vector 0, 1, ..., `size` - 1";
  let options = (ins Rabbet_ExtentAttr:$size, TypeAttr:$dtype);
  let rules = [Rule<"iota.dtype", "`dtype` is not bool.">];
}

def Rabbet_ExtentOp : Rabbet_Op<"extent", "inferExtent"> {
  let summary = "The value of an extent, as a `tensor<i64>`";
  let options = (ins Rabbet_ExtentAttr:$value);
  let folder = "foldExtent";
}

def Rabbet_BroadcastOp : Rabbet_Op<"broadcast", "inferBroadcast"> {
  let summary = "Repeats a tensor to fill `shape`, as `numpy.broadcast_to` does";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins Rabbet_ShapeAttr:$shape);
  let rules = [
    Rule<"broadcast.rank", "`shape` has at least the rank of `input`.">,
    Rule<"broadcast.extents", "Aligned at the end, each extent of `input` is 1 or that of `shape`.">
  ];
  let folder = "foldBroadcast";
}

def Rabbet_ReshapeOp : Rabbet_Op<"reshape", "inferReshape"> {
  let summary = "The same elements, in row-major order, in another shape";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins Rabbet_ShapeAttr:$shape);
  let rules = [Rule<"reshape.element-count", "The numbers of elements are provably equal.">];
  let folder = "foldReshape";
}

def Rabbet_TransposeOp : Rabbet_Op<"transpose", "inferTranspose"> {
  let summary = "Reorders dimensions: dimension `i` of the result is `permutation[i]` of `input`";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins DenseI64ArrayAttr:$permutation);
  let rules = [Rule<"transpose.permutation", "`permutation` lists every axis.">];
  let folder = "foldTranspose";
}

def Rabbet_ReverseOp : Rabbet_Op<"reverse", "inferReverse"> {
  let summary = "Reverses the order of elements along `axes`";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins DenseI64ArrayAttr:$axes);
  let folder = "foldReverse";
}

def Rabbet_SliceOp : Rabbet_Op<"slice", "inferSlice"> {
  let summary = "Takes `sizes` elements along each axis, from `starts`, `strides` apart";
  let description = [{
    Bounds that are not provably wrong are accepted, and checked on each call. So a `require` that
    `n` equals `m`, followed by a slice of size `m`, turns the extent `n` into `m`.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins Rabbet_ShapeAttr:$starts, Rabbet_ShapeAttr:$sizes, DenseI64ArrayAttr:$strides);
  let rules = [
    Rule<"slice.rank", "`starts`, `sizes` and `strides` have one entry for each dimension.">,
    Rule<"slice.strides", "Strides are positive.">,
    Rule<"slice.limit", "The last position fits in 64 bits, and so does its product with a symbolic size.">,
    Rule<"slice.bounds", "No start is negative, and no element taken lies past the end.">
  ];
  let folder = "foldSlice";
}

def Rabbet_PadOp : Rabbet_Op<"pad", "inferPad"> {
  let summary = "Puts `value` before, after and between elements";
  let description = [{
    An extent `n` becomes `low + high + (n - 1) * (interior + 1) + 1`, and the constant extent 0
    becomes `low + high`.
  }];
  let inputs = (ins Rabbet_Tensor:$input, Rabbet_Tensor:$value);
  let options = (ins Rabbet_ShapeAttr:$low, Rabbet_ShapeAttr:$high, DenseI64ArrayAttr:$interior);
  let rules = [
    Rule<"pad.scalar-value", "`value` has rank 0.">,
    Rule<"pad.same-dtype", "`value` has the dtype of `input`.">,
    Rule<"pad.rank", "`low`, `high` and `interior` have one entry for each dimension.">,
    Rule<"pad.amounts", "No amount is negative.">
  ];
  let folder = "foldPad";
}

def Rabbet_ConcatOp : Rabbet_Op<"concat", "inferConcat"> {
  let summary = "Joins one or more tensors along `axis`";
  let inputs = (ins Variadic<Rabbet_Tensor>:$inputs);
  let options = (ins I64Attr:$axis);
  let maxOperands = -1;
  let rules = [
    Rule<"concat.same-dtype", "The inputs have one dtype.">,
    Rule<"concat.other-dims", "The inputs have one rank, and the same extents but for `axis`.">
  ];
}

defvar indexingRules = [
  Rule<"indexing.index-dtype", "Indices are integers, of any width.">,
  Rule<"indexing.index-shapes", "The index tensors have one shape.">,
  Rule<"indexing.rank", "`input` has the batch dimensions, and one more for each index tensor.">,
  Rule<"indexing.batch-dims", "`input` and the indices share their first `batch_dims` extents.">
];

def Rabbet_GatherOp : Rabbet_Op<"gather", "inferGather"> {
  let summary = "Reads elements or slices at computed positions";
  let description = [{
    `input` is `[B.., A1..Ak, R..]`, with `batch_dims` dimensions in `B`. Each of the k index
    tensors is `[B.., S..]`, and the result is `[B.., S.., R..]`. A negative index counts from the
    end. One that is out of range is an `InputError`.
  }];
  let inputs = (ins Rabbet_Tensor:$input, Variadic<Rabbet_Tensor>:$indices);
  let options = (ins I64Attr:$batch_dims);
  let maxOperands = -1;
  let rules = indexingRules;
}

def Rabbet_ScatterOp : Rabbet_Op<"scatter", "inferScatter"> {
  let summary = "A copy of `input`, with `updates` combined into it at computed positions";
  let description = [{
    The positions are those that `gather` would read. `kind` is `set`, `sum`, `prod`, `max` or
    `min`. Updates apply in row-major order, so with `set` the last one wins.

    `disjoint` promises that the positions are in range and all differ, as those of a slice do. They
    are then not checked, and updates apply in any order.
  }];
  let inputs = (ins Rabbet_Tensor:$input, Rabbet_Tensor:$updates, Variadic<Rabbet_Tensor>:$indices);
  let options = (ins I64Attr:$batch_dims, StrAttr:$kind, OptionalAttr<BoolAttr>:$disjoint);
  let maxOperands = -1;
  let rules = indexingRules # [
    Rule<"scatter.same-dtype", "`updates` has the dtype of `input`.">,
    Rule<"scatter.updates", "`updates` has the shape that `gather` would give.">,
    kindDtype
  ];
}
