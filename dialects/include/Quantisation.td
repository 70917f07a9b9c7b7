// Quantisation
// The *narrow* dtypes are `i4`, `ui4`, `f8E4M3FN`, `f8E4M3FNUZ`, `f8E5M2` and `f8E5M2FNUZ`. They can be
// moved, selected, cast and dequantised, but not computed in.
//
// A `scale` has rank 0, or the rank of `input`. Along each axis it has one entry in all, one for each
// index, or one for each `block` of indices, of which the last may be short. `zero` has its shape.

defvar scaleRules = [
  Rule<"scale.shape", "`scale` has rank 0, or each of its extents is 1, that of `input`, or that divided by `block` and rounded up.">,
  Rule<"scale.block", "`block` is from 1 to 2^31 - 1.">,
  Rule<"scale.zero-shape", "`zero` has the shape of `scale`.">
];

def Rabbet_DequantizeOp : Rabbet_Op<"dequantize", "inferDequantize"> {
  let summary = "`(input - zero) * scale`";
  let description = [{
    The operands are converted to `f32`, or to `i32` if that is the scale's dtype, and the result
    has that dtype. Without `zero`, nothing is subtracted.
  }];
  let inputs = (ins Rabbet_Tensor:$input, Rabbet_Tensor:$scale, Variadic<Rabbet_Tensor>:$zero);
  let options = (ins OptionalAttr<I64Attr>:$block);
  let minOperands = 2;
  let maxOperands = 3;
  let rules = [
    Rule<"dequantize.dtype", "`input` is an integer of up to 32 bits or an 8-bit float, and `scale` is `f16`, `bf16`, `f32` or, for an integer, `i32`.">,
    Rule<"dequantize.same-dtype", "`zero` has the dtype of `input`.">
  ] # scaleRules;
}

def Rabbet_QuantizeOp : Rabbet_Op<"quantize", "inferQuantize"> {
  let summary = "`round(input / scale) + zero`, clamped to the dtype of `zero`";
  let description = "Halves round to even. NaN gives the dtype's lowest value.";
  let inputs = (ins Rabbet_Tensor:$input, Rabbet_Tensor:$scale, Rabbet_Tensor:$zero);
  let options = (ins OptionalAttr<I64Attr>:$block);
  let rules = [
    Rule<"quantize.dtype", "`input` and `scale` are `f32`, and `zero` is an integer of up to 16 bits.">
  ] # scaleRules;
}
