// Reductions, scans and sorting
// Sums of `f16` and `bf16` accumulate in `f32`.

def Rabbet_ReduceOp : Rabbet_Op<"reduce", "inferReduce"> {
  let summary = "Combines the elements along `axes`, and drops those axes";
  let description = [{
    `kind` is `sum`, `prod`, `max` or `min`. No elements give the identity: 0, 1, the least value
    or the greatest. NaN propagates.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins StrAttr:$kind, DenseI64ArrayAttr:$axes);
  let rules = [kindDtype];
}

def Rabbet_ArgReduceOp : Rabbet_Op<"arg_reduce", "inferArgReduce"> {
  let summary = "The position, as `i64`, of the extreme element along `axis`";
  let description = "`kind` is `max` or `min`. The first occurrence wins, and NaN beats any number.";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins StrAttr:$kind, I64Attr:$axis);
  let rules = [Rule<"arg_reduce.empty-axis", "The axis is not empty.">];
}

def Rabbet_ScanOp : Rabbet_Op<"scan", "inferScan"> {
  let summary = "Combines each element with all before it along `axis`";
  let description = "`kind` is `sum`, `prod`, `max` or `min`.";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins StrAttr:$kind, I64Attr:$axis);
  let rules = [kindDtype];
}

def Rabbet_SortOp : Rabbet_Op<"sort", "inferSort"> {
  let summary = "Sorts along `axis`, and gives the values and their former positions (`i64`)";
  let description = [{
    Equal elements keep their order, in either direction. NaN is the largest value. With `first`,
    only that many entries are found, and any after them are zeros. Top-k is that and a `slice`.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins I64Attr:$axis, BoolAttr:$descending, OptionalAttr<I64Attr>:$first);
  let results = (outs Rabbet_Tensor:$values, Rabbet_Tensor:$indices);
  let rules = [Rule<"sort.first", "`first` is from 1 to 2^31 - 1.">];
}

def Rabbet_CompactOp : Rabbet_Op<"compact", "inferCompact"> {
  let summary = "The first `count` positions, as `i64`, at which each row of `mask` is true";
  let description = "A row lies along the last axis. One with fewer ends in zeros.";
  let inputs = (ins Rabbet_Tensor:$mask);
  let options = (ins Rabbet_ExtentAttr:$count);
  let rules = [Rule<"compact.mask", "`mask` is `i1`, and has an axis.">];
}

def Rabbet_SuppressOp : Rabbet_Op<"suppress", "inferSuppress"> {
  let summary = "Greedy non-maximum suppression: which boxes of each row are kept, as `i1`";
  let description = [{
    `edges` is `[rows..., 4, n]`: two low edges, then the two high ones, of `n` boxes with the best
    first. `eligible` and the result are `[rows..., n]`, and `overlap` and `most` are `[rows...]`.
    An eligible box is kept if fewer than `most` before it were, and its intersection over union
    with none of those is above `overlap`.
  }];
  let inputs = (ins Rabbet_Tensor:$edges, Rabbet_Tensor:$eligible, Rabbet_Tensor:$overlap,
                    Rabbet_Tensor:$most);
  let rules = [
    Rule<"suppress.dtype", "`edges` and `overlap` are `f32`, `eligible` is `i1`, and `most` is `i64`.">,
    Rule<"suppress.shape", "The operands have the shapes above.">
  ];
}

def Rabbet_SoftmaxOp : Rabbet_Op<"softmax", "inferSoftmax"> {
  let summary = "`exp(x - max(x))` divided by its sum, along `axis`";
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins I64Attr:$axis);
  let rules = [Rule<"softmax.dtype", "`input` is a float.">];
}

def Rabbet_NormalizeOp : Rabbet_Op<"normalize", "inferNormalize"> {
  let summary = "Layer or RMS normalisation over the dimensions from `axis` on, with no affine part";
  let description = [{
    Let `d` be `x - mean(x)` if `center`, and `x` otherwise. The result is
    `d / sqrt(mean(d * d) + epsilon)`, computed in `f32` or wider.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins I64Attr:$axis, F64Attr:$epsilon, BoolAttr:$center);
  let rules = [
    Rule<"normalize.dtype", "`input` is a float.">,
    Rule<"normalize.epsilon", "`epsilon` is finite, and not negative.">
  ];
}
