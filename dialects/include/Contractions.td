// Contractions and windows
// Sums of `f16` and `bf16` accumulate in `f32`. A `matmul` or a `conv` may name a wider
// `accumulator`: its operands are converted to that dtype, which the result has.

defvar workLimit = Rule<"contraction.work-limit", "It combines at most 2^56 terms in all.">;
defvar accumulatorRule = Rule<"accumulator.dtype",
    "It is `i32` for two 8-bit integers of either sign, or `f32` for two 8-bit floats.">;

def Rabbet_MatmulOp : Rabbet_Op<"matmul", "inferMatmul"> {
  let summary = "The matrix product";
  let description = [{
    `lhs` is `[B.., M, K]`. `rhs` is `[B.., K, N]`, or `[K, N]` for the whole batch. The result is
    `[B.., M, N]`. `may_round_lhs` lets the compiler round `lhs` to 8 bits, in blocks of at most
    32 along `K`, to multiply it with a quantised `rhs`.
  }];
  let inputs = (ins Rabbet_Tensor:$lhs, Rabbet_Tensor:$rhs);
  let options = (ins OptionalAttr<TypeAttr>:$accumulator, OptionalAttr<BoolAttr>:$may_round_lhs);
  let rules = [
    Rule<"matmul.dtype", "The operands are floats or integers.">,
    Rule<"matmul.same-dtype", "Without an accumulator, the operands have one dtype.">,
    accumulatorRule,
    Rule<"matmul.rank", "Both operands have at least two dimensions.">,
    Rule<"matmul.batch-dims", "`rhs` has the batch dimensions of `lhs`, or none.">,
    Rule<"matmul.contracting-dims", "`lhs` has as many columns as `rhs` has rows.">,
    workLimit
  ];
}

defvar windowRules = [
  Rule<"window.rank", "Each list has one entry for each dimension that the window slides along.">,
  Rule<"window.positive", "Window sizes, strides and dilations are positive.">,
  Rule<"window.fits", "A dilated window wider than 1 is no wider than the input.">,
  workLimit
];

def Rabbet_ConvOp : Rabbet_Op<"conv", "inferConv"> {
  let summary = "Cross-correlation in one to three dimensions, with no padding";
  let description = [{
    `input` is `[N, C, S..]`, or `[N, S.., C]` if `channels_last`, and the result has the same
    layout. `weight` is always `[O, C / groups, K..]`. An extent `S` becomes
    `(S - (K - 1) * dilation - 1) floordiv stride + 1`. A transposed convolution is an interior
    `pad`, then a `conv` with the weight reversed.
  }];
  let inputs = (ins Rabbet_Tensor:$input, Rabbet_Tensor:$weight);
  let options = (ins DenseI64ArrayAttr:$strides, DenseI64ArrayAttr:$dilations, I64Attr:$groups,
                     BoolAttr:$channels_last, OptionalAttr<TypeAttr>:$accumulator);
  let rules = [
    Rule<"conv.dtype", "The operands are floats or integers.">,
    Rule<"conv.same-dtype", "Without an accumulator, the operands have one dtype.">,
    accumulatorRule,
    Rule<"conv.rank", "The operands have one rank, which is 3, 4 or 5.">,
    Rule<"conv.groups", "`groups` is positive, and divides the number of output channels.">,
    Rule<"conv.channels", "`input` has `groups` times as many channels as `weight` reads.">
  ] # windowRules;
}

def Rabbet_PoolOp : Rabbet_Op<"pool", "inferPool"> {
  let summary = "Combines the elements under a sliding window, with no padding";
  let description = [{
    `kind` is `sum`, `max` or `min`. The lists have an entry for every dimension of `input`, so a
    batch or channel dimension has a window of 1. Extents shrink as in `conv`.
  }];
  let inputs = (ins Rabbet_Tensor:$input);
  let options = (ins StrAttr:$kind, DenseI64ArrayAttr:$window, DenseI64ArrayAttr:$strides,
                     DenseI64ArrayAttr:$dilations);
  let rules = [kindDtype] # windowRules;
}

def Rabbet_AttentionOp : Rabbet_Op<"attention", "inferAttention"> {
  let summary = "`softmax(scale * query @ key.T + bias) @ value`, for each head";
  let description = [{
    `query` is `[B, H, M, D]`, `key` is `[B, Hk, N, D]`, `value` is `[B, Hk, N, Dv]`, and the result
    is `[B, H, M, Dv]`. Head `h` uses key head `h floordiv (H / Hk)`.

    `masks` are a float bias, a bool mask, both in that order, or neither. Where the bool mask is
    false, `fill` replaces the scaled product, before the bias is added. By default it is minus
    infinity. With `causal_offset`, query `i` sees key `j` only if `j <= i + causal_offset`, and
    neither the other keys nor their values reach its result.

    A row whose scores are all minus infinity gives NaN, or zeros if `zero_masked_rows`. With
    `zero_nan_rows`, every row whose softmax is NaN weighs the values by zeros instead. With no
    keys at all, the result is zero.
  }];
  let inputs = (ins Rabbet_Tensor:$query, Rabbet_Tensor:$key, Rabbet_Tensor:$value,
                    Variadic<Rabbet_Tensor>:$masks);
  let options = (ins F64Attr:$scale, OptionalAttr<Rabbet_ExtentAttr>:$causal_offset,
                     BoolAttr:$zero_masked_rows, OptionalAttr<BoolAttr>:$zero_nan_rows,
                     OptionalAttr<F64Attr>:$fill);
  let minOperands = 3;
  let maxOperands = 5;
  let rules = [
    Rule<"attention.dtype", "`query` is a float.">,
    Rule<"attention.same-dtype", "The operands have one dtype, but for a bool mask, and for a float32 bias on halves.">,
    Rule<"attention.rank", "The operands have four dimensions.">,
    Rule<"attention.batch", "`query` and `key` have the same batch.">,
    Rule<"attention.heads", "`Hk` divides `H`.">,
    Rule<"attention.depth", "`query` and `key` have the same last extent.">,
    Rule<"attention.values", "`key` and `value` have the same first three extents.">,
    Rule<"attention.bias", "There is at most one bias, and it and the mask are `[B, H, M, N]`.">,
    Rule<"attention.scale", "`scale` is finite.">,
    workLimit
  ];
}
