// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

// The rules that every op shares.

func.func @whole_message(%a: tensor<2xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{'rabbet.add' op [elementwise.same-shape] the shapes [2] and [3] differ; its operands are (tensor<2xf32>, tensor<3xf32>). Broadcast or reshape them to one shape.}}
  %0 = rabbet.add %a, %b : tensor<2xf32>, tensor<3xf32>
  return
}

// -----

func.func @too_few_operands(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.operand-count] it takes 2 operand(s), not 1}}
  %0 = rabbet.add %a : tensor<2xf32>
  return
}

// -----

func.func @no_operands() {
  // expected-error @+1 {{[op.operand-count] it takes at least 1 operand(s), not 0}}
  %0 = rabbet.concat {axis = 0}
  return
}

// -----

func.func @misspelt_attribute(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.unknown-attribute] it has no attribute "axis"}}
  %0 = rabbet.neg %a {axis = 0} : tensor<2xf32>
  return
}

// -----

func.func @missing_attribute(%a: tensor<2xf32>) {
  // expected-error @+1 {{requires attribute 'axes'}}
  %0 = rabbet.reduce %a {kind = "sum"} : tensor<2xf32>
  return
}

// -----

func.func @mistyped_attribute(%a: tensor<2xf32>) {
  // expected-error @+1 {{attribute 'axis' failed to satisfy constraint}}
  %0 = rabbet.softmax %a {axis = "last"} : tensor<2xf32>
  return
}

// -----

func.func @scalar(%a: f32) {
  // expected-error @+1 {{[op.tensor] f32 is not a ranked tensor}}
  %0 = rabbet.neg %a : f32
  return
}

// -----

func.func @unranked(%a: tensor<*xf32>) {
  // expected-error @+1 {{[op.tensor] tensor<*xf32> is not a ranked tensor}}
  %0 = rabbet.neg %a : tensor<*xf32>
  return
}

// -----

func.func @odd_width(%a: tensor<2xi2>) {
  // expected-error @+1 {{[op.dtype] i2 is not a dtype of this dialect}}
  %0 = rabbet.neg %a : tensor<2xi2>
  return
}

// -----

func.func @explicit_sign(%a: tensor<2xsi32>) {
  // expected-error @+1 {{[op.dtype] si32 is not a dtype}}
  %0 = rabbet.neg %a : tensor<2xsi32>
  return
}

// -----

func.func @cast_to_tensor(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.dtype] tensor<f32> is not a dtype}}
  %0 = rabbet.cast %a {dtype = tensor<f32>} : tensor<2xf32>
  return
}

// -----

func.func @unnamed(%a: tensor<?xf32>) {
  // expected-error @+1 {{[op.named-extents] the encoding of tensor<?xf32> does not name its extents}}
  %0 = rabbet.neg %a : tensor<?xf32>
  return
}

// -----

func.func @static_with_encoding(%a: tensor<2xf32, #rabbet.shape<[2]>>) {
  // expected-error @+1 {{[op.named-extents]}}
  %0 = rabbet.neg %a : tensor<2xf32, #rabbet.shape<[2]>>
  return
}

// -----

func.func @foreign_encoding(%a: tensor<?xf32, "n">) {
  // expected-error @+1 {{[op.named-extents]}}
  %0 = rabbet.neg %a : tensor<?xf32, "n">
  return
}

// -----

func.func @encoding_too_short(%a: tensor<?x2xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[op.named-extents]}}
  %0 = rabbet.neg %a : tensor<?x2xf32, #rabbet.shape<[n]>>
  return
}

// -----

func.func @encoding_disagrees(%a: tensor<?x2xf32, #rabbet.shape<[n, 3]>>) {
  // expected-error @+1 {{[op.named-extents]}}
  %0 = rabbet.neg %a : tensor<?x2xf32, #rabbet.shape<[n, 3]>>
  return
}

// -----

func.func @negative_extent() {
  // expected-error @+1 {{[op.negative-extent] the shape [-1] has a negative extent}}
  %0 = rabbet.iota {size = -1, dtype = i64}
  return
}

// -----

func.func @rank_33(%a: tensor<f32>) {
  // expected-error @+1 {{[op.rank-limit] a tensor has rank 33, and the limit is 32}}
  %0 = rabbet.broadcast %a {shape = [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]} : tensor<f32>
  return
}

// -----

func.func @too_many_elements(%a: tensor<f32>) {
  // expected-error @+1 {{[op.element-limit] the shape [4294967296, 4294967296] is past the limit of 2^47 elements}}
  %0 = rabbet.broadcast %a {shape = [4294967296, 4294967296]} : tensor<f32>
  return
}

// -----

func.func @empty_but_vast(%a: tensor<0x4294967296x4294967296xf32>) {
  // expected-error @+1 {{[op.element-limit]}}
  %0 = rabbet.neg %a : tensor<0x4294967296x4294967296xf32>
  return
}

// -----

func.func @inferred_extent_overflows(%a: tensor<4xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{[op.extent-limit] an extent overflows}}
  %0 = rabbet.pad %a, %b {low = [0], high = [0], interior = [9223372036854775807]} : tensor<4xf32>, tensor<f32>
  return
}

// -----

func.func @written_extent_overflows() {
  // expected-error @+1 {{[op.extent-limit] an extent overflows}}
  %0 = rabbet.iota {size = 4294967296 * 4294967296, dtype = i64}
  return
}

// -----

func.func @too_many_terms() {
  // expected-error @+1 {{[op.extent-limit]}}
  %0 = rabbet.extent {value = (a + 1) * (b + 1) * (c + 1) * (d + 1) * (e + 1) * (f + 1) * (g + 1) * (h + 1) * (i + 1) * (j + 1) * (k + 1)}
  return
}

// -----

func.func @too_many_terms_in_a_shape(%a: tensor<f32>) {
  // expected-error @+1 {{[op.shape-limit] the shape [a + 1, b + 1, c + 1, d + 1, e + 1, f + 1, g + 1, h + 1, i + 1] is too complex}}
  %0 = rabbet.broadcast %a {shape = [a + 1, b + 1, c + 1, d + 1, e + 1, f + 1, g + 1, h + 1, i + 1]} : tensor<f32>
  return
}

// -----

func.func @vast_coefficients(%a: tensor<f32>) {
  // expected-error @+1 {{[op.element-limit] the shape [4294967296 * n, n + 4294967296] is past the limit}}
  %0 = rabbet.broadcast %a {shape = [4294967296 * n, n + 4294967296]} : tensor<f32>
  return
}

// -----

func.func @axis_past_rank(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.axis] a tensor of rank 1 has no axis 1}}
  %0 = rabbet.softmax %a {axis = 1} : tensor<2xf32>
  return
}

// -----

func.func @negative_axis(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.axis] a tensor of rank 1 has no axis -1}}
  %0 = rabbet.softmax %a {axis = -1} : tensor<2xf32>
  return
}

// -----

func.func @repeated_axis(%a: tensor<2x2xf32>) {
  // expected-error @+1 {{[op.repeated-axis] axis 1 is repeated}}
  %0 = rabbet.reverse %a {axes = [1, 1]} : tensor<2x2xf32>
  return
}

// -----

func.func @unknown_kind(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.choice] there is no kind "mean"}}
  %0 = rabbet.reduce %a {kind = "mean", axes = [0]} : tensor<2xf32>
  return
}

// -----

func.func @wrong_result(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-type] it gives (tensor<2xf32>), but is declared to give (tensor<3xf32>)}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tensor<3xf32>
  return
}

// -----

func.func @less_precise_result(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-type]}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tensor<?xf32>
  return
}

// -----

func.func @unranked_result(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-type]}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tensor<*xf32>
  return
}

// -----

func.func @result_lacks_encoding(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{[op.result-type]}}
  %0 = rabbet.neg %a : tensor<?xf32, #rabbet.shape<[n]>> -> tensor<?xf32>
  return
}

// -----

func.func @tuple_result(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-type]}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tuple<tensor<2xf32>>
  return
}

// -----

func.func @one_of_two_results(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-type]}}
  %0:2 = rabbet.sort %a {axis = 0, descending = false} : tensor<2xf32> -> tensor<2xf32>
  return
}

// -----

func.func @wrong_result_dtype(%a: tensor<2xf32>) {
  // expected-error @+1 {{[op.result-dtype] it gives (tensor<2xf32>), but is declared to give (tensor<2xf16>)}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tensor<2xf16>
  return
}

// -----

func.func @generic_form(%a: tensor<2xf32>) {
  // expected-error @+2 {{[op.result-type] it gives (tensor<2xf32>), but is declared to give (tensor<?xf32>)}}
  // expected-error @+1 {{failed to infer returned types}}
  %0 = "rabbet.neg"(%a) : (tensor<2xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @result_lacks_dtype(%a: tensor<2xf32>) {
  // expected-error @+1 {{expected non-function type}}
  %0 = rabbet.neg %a : tensor<2xf32> -> tensor<2x>
  return
}

// -----

func.func @return_is_less_precise(%a: tensor<2xf32>) -> tensor<?xf32> {
  %0 = rabbet.neg %a : tensor<2xf32>
  // expected-error @+1 {{doesn't match function result type}}
  return %0 : tensor<2xf32>
}

// -----

func.func private @callee(tensor<?xf32, #rabbet.shape<[m]>>)

func.func @call_renames_a_symbol(%a: tensor<?xf32, #rabbet.shape<[n]>>) {
  // expected-error @+1 {{operand type mismatch}}
  call @callee(%a) : (tensor<?xf32, #rabbet.shape<[n]>>) -> ()
  return
}
