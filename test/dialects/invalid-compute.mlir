// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

// Elementwise ops, reductions and contractions.

func.func @no_broadcast(%a: tensor<2x3xf32>, %b: tensor<3xf32>) {
  // expected-error @+1 {{[elementwise.same-shape] the shapes [2, 3] and [3] differ}}
  %0 = rabbet.mul %a, %b : tensor<2x3xf32>, tensor<3xf32>
  return
}

// -----

func.func @no_promotion(%a: tensor<2xf32>, %b: tensor<2xf16>) {
  // expected-error @+1 {{[elementwise.same-dtype] the dtypes f32 and f16 differ}}
  %0 = rabbet.add %a, %b : tensor<2xf32>, tensor<2xf16>
  return
}

// -----

func.func @exp_of_integer(%a: tensor<2xi32>) {
  // expected-error @+1 {{[elementwise.dtype] it takes floats, not i32}}
  %0 = rabbet.exp %a : tensor<2xi32>
  return
}

// -----

func.func @add_of_bool(%a: tensor<2xi1>, %b: tensor<2xi1>) {
  // expected-error @+1 {{[elementwise.dtype] it takes floats or integers, not i1}}
  %0 = rabbet.add %a, %b : tensor<2xi1>
  return
}

// -----

func.func @and_of_float(%a: tensor<2xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{[elementwise.dtype] it takes bool or integers, not f32}}
  %0 = rabbet.and %a, %b : tensor<2xf32>
  return
}

// -----

func.func @shift_of_bool(%a: tensor<2xi1>, %b: tensor<2xi1>) {
  // expected-error @+1 {{[elementwise.dtype] it takes integers, not i1}}
  %0 = rabbet.shift_left %a, %b : tensor<2xi1>
  return
}

// -----

func.func @unknown_predicate(%a: tensor<2xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{[op.choice] there is no predicate "<"}}
  %0 = rabbet.compare %a, %b {predicate = "<"} : tensor<2xf32>
  return
}

// -----

func.func @integer_condition(%a: tensor<2xi8>, %b: tensor<2xf32>, %c: tensor<2xf32>) {
  // expected-error @+1 {{[select.condition-dtype] the condition is i8, not bool}}
  %0 = rabbet.select %a, %b, %c : tensor<2xi8>, tensor<2xf32>, tensor<2xf32>
  return
}

// -----

func.func @select_of_two_dtypes(%a: tensor<2xi1>, %b: tensor<2xf32>, %c: tensor<2xi32>) {
  // expected-error @+1 {{[select.same-dtype] the dtypes f32 and i32 differ}}
  %0 = rabbet.select %a, %b, %c : tensor<2xi1>, tensor<2xf32>, tensor<2xi32>
  return
}

// -----

func.func @scalar_condition(%a: tensor<i1>, %b: tensor<2xf32>, %c: tensor<2xf32>) {
  // expected-error @+1 {{[elementwise.same-shape] the shapes [] and [2] differ}}
  %0 = rabbet.select %a, %b, %c : tensor<i1>, tensor<2xf32>, tensor<2xf32>
  return
}

// -----

func.func @bitcast_widens(%a: tensor<2xf32>) {
  // expected-error @+1 {{[bitcast.dtype] it cannot read f32 as i64}}
  %0 = rabbet.bitcast %a {dtype = i64} : tensor<2xf32>
  return
}

// -----

func.func @sum_of_bool(%a: tensor<2xi1>) {
  // expected-error @+1 {{[combine.dtype] it takes floats or integers, not i1}}
  %0 = rabbet.reduce %a {kind = "sum", axes = [0]} : tensor<2xi1>
  return
}

// -----

func.func @compact_numbers(%a: tensor<4xf32>) {
  // expected-error @+1 {{[compact.mask] it takes rows of bools}}
  %0 = rabbet.compact %a {count = 2} : tensor<4xf32>
  return
}

// -----

func.func @suppress_halves(%e: tensor<4x9xf16>, %b: tensor<9xi1>, %o: tensor<f32>, %m: tensor<i64>) {
  // expected-error @+1 {{[suppress.dtype] it takes float32}}
  %0 = rabbet.suppress %e, %b, %o, %m : tensor<4x9xf16>, tensor<9xi1>, tensor<f32>, tensor<i64>
  return
}

// -----

func.func @suppress_edges_last(%e: tensor<9x4xf32>, %b: tensor<9xi1>, %o: tensor<f32>, %m: tensor<i64>) {
  // expected-error @+1 {{[suppress.shape] the shapes are not}}
  %0 = rabbet.suppress %e, %b, %o, %m : tensor<9x4xf32>, tensor<9xi1>, tensor<f32>, tensor<i64>
  return
}

// -----

func.func @sort_of_no_entries(%a: tensor<4xf32>) {
  // expected-error @+1 {{[sort.first] first is 0}}
  %0:2 = rabbet.sort %a {axis = 0, descending = false, first = 0} : tensor<4xf32>
  return
}

// -----

func.func @argmax_of_nothing(%a: tensor<2x0xf32>) {
  // expected-error @+1 {{[arg_reduce.empty-axis] axis 1 is empty}}
  %0 = rabbet.arg_reduce %a {kind = "max", axis = 1} : tensor<2x0xf32>
  return
}

// -----

func.func @softmax_of_integer(%a: tensor<2xi32>) {
  // expected-error @+1 {{[softmax.dtype] it takes floats, not i32}}
  %0 = rabbet.softmax %a {axis = 0} : tensor<2xi32>
  return
}

// -----

func.func @normalize_of_integer(%a: tensor<2xi32>) {
  // expected-error @+1 {{[normalize.dtype] it takes floats, not i32}}
  %0 = rabbet.normalize %a {axis = 0, epsilon = 0.0, center = true} : tensor<2xi32>
  return
}

// -----

func.func @negative_epsilon(%a: tensor<2xf32>) {
  // expected-error @+1 {{[normalize.epsilon] epsilon is negative, or not finite}}
  %0 = rabbet.normalize %a {axis = 0, epsilon = -1.0, center = true} : tensor<2xf32>
  return
}

// -----

func.func @matmul_of_bool(%a: tensor<2x2xi1>, %b: tensor<2x2xi1>) {
  // expected-error @+1 {{[matmul.dtype] it takes floats or integers, not i1}}
  %0 = rabbet.matmul %a, %b : tensor<2x2xi1>
  return
}

// -----

func.func @matmul_of_two_dtypes(%a: tensor<2x2xi8>, %b: tensor<2x2xui8>) {
  // expected-error @+1 {{[matmul.same-dtype] the dtypes i8 and ui8 differ}}
  %0 = rabbet.matmul %a, %b : tensor<2x2xi8>, tensor<2x2xui8>
  return
}

// -----

func.func @matmul_of_vector(%a: tensor<2x2xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{[matmul.rank] it multiplies matrices, but the ranks are 2 and 1}}
  %0 = rabbet.matmul %a, %b : tensor<2x2xf32>, tensor<2xf32>
  return
}

// -----

func.func @batched_rhs_only(%a: tensor<2x2xf32>, %b: tensor<4x2x2xf32>) {
  // expected-error @+1 {{[matmul.batch-dims] the batches [] and [4] differ}}
  %0 = rabbet.matmul %a, %b : tensor<2x2xf32>, tensor<4x2x2xf32>
  return
}

// -----

func.func @inner_extents(%a: tensor<2x3xf32>, %b: tensor<4x5xf32>) {
  // expected-error @+1 {{[matmul.contracting-dims] lhs has 3 columns, but rhs has 4 rows}}
  %0 = rabbet.matmul %a, %b : tensor<2x3xf32>, tensor<4x5xf32>
  return
}

// -----

func.func @conv_of_bool(%a: tensor<1x1x4xi1>, %b: tensor<1x1x2xi1>) {
  // expected-error @+1 {{[conv.dtype] it takes floats or integers, not i1}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 1, channels_last = false} : tensor<1x1x4xi1>, tensor<1x1x2xi1>
  return
}

// -----

func.func @conv_of_two_dtypes(%a: tensor<1x1x4xf16>, %b: tensor<1x1x2xf32>) {
  // expected-error @+1 {{[conv.same-dtype] the dtypes f16 and f32 differ}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 1, channels_last = false} : tensor<1x1x4xf16>, tensor<1x1x2xf32>
  return
}

// -----

func.func @conv_without_batch(%a: tensor<1x4xf32>, %b: tensor<1x1x2xf32>) {
  // expected-error @+1 {{[conv.rank] the input has rank 2 and the weight rank 3}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 1, channels_last = false} : tensor<1x4xf32>, tensor<1x1x2xf32>
  return
}

// -----

func.func @uneven_groups(%a: tensor<1x2x4xf32>, %b: tensor<3x1x2xf32>) {
  // expected-error @+1 {{[conv.groups] 3 output channels do not split into 2 groups}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 2, channels_last = false} : tensor<1x2x4xf32>, tensor<3x1x2xf32>
  return
}

// -----

func.func @no_groups(%a: tensor<1x2x4xf32>, %b: tensor<3x1x2xf32>) {
  // expected-error @+1 {{[conv.groups]}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 0, channels_last = false} : tensor<1x2x4xf32>, tensor<3x1x2xf32>
  return
}

// -----

func.func @wrong_channels(%a: tensor<1x3x4xf32>, %b: tensor<2x1x2xf32>) {
  // expected-error @+1 {{[conv.channels] the input has 3 channels, but the weight reads 1 in each of 2 groups}}
  %0 = rabbet.conv %a, %b {strides = [1], dilations = [1], groups = 2, channels_last = false} : tensor<1x3x4xf32>, tensor<2x1x2xf32>
  return
}

// -----

func.func @short_window(%a: tensor<4x4xf32>) {
  // expected-error @+1 {{[window.rank] the window slides along 2 dimensions, but has 1 sizes}}
  %0 = rabbet.pool %a {kind = "max", window = [2], strides = [1, 1], dilations = [1, 1]} : tensor<4x4xf32>
  return
}

// -----

func.func @zero_stride(%a: tensor<4xf32>) {
  // expected-error @+1 {{[window.positive] a window has size 2, stride 0 and dilation 1}}
  %0 = rabbet.pool %a {kind = "max", window = [2], strides = [0], dilations = [1]} : tensor<4xf32>
  return
}

// -----

func.func @dilated_past_the_end(%a: tensor<4xf32>) {
  // expected-error @+1 {{[window.fits] a window that spans 5 does not fit in an extent of 4}}
  %0 = rabbet.pool %a {kind = "max", window = [3], strides = [1], dilations = [2]} : tensor<4xf32>
  return
}

// -----

func.func @attention_of_integer(%a: tensor<1x1x2x2xi32>, %b: tensor<1x1x2x2xi32>, %c: tensor<1x1x2x2xi32>) {
  // expected-error @+1 {{[attention.dtype] it takes floats, not i32}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x2xi32>
  return
}

// -----

func.func @two_biases(%a: tensor<1x1x2x2xf32>) {
  // expected-error @+1 {{[attention.bias] there are two biases}}
  %0 = rabbet.attention %a, %a, %a, %a, %a {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>
  return
}

// -----

func.func @mask_before_bias(%a: tensor<1x1x2x2xf32>, %d: tensor<1x1x2x2xi1>) {
  // expected-error @+1 {{[attention.same-dtype] the dtypes f32 and i1 differ}}
  %0 = rabbet.attention %a, %a, %a, %d, %a {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xi1>, tensor<1x1x2x2xf32>
  return
}

// -----

func.func @no_heads(%a: tensor<1x2x2xf32>, %b: tensor<1x2x2xf32>, %c: tensor<1x2x2xf32>) {
  // expected-error @+1 {{[attention.rank] an operand has rank 3, not 4}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<1x2x2xf32>
  return
}

// -----

func.func @two_batches(%a: tensor<2x1x2x2xf32>, %b: tensor<1x1x2x2xf32>, %c: tensor<1x1x2x2xf32>) {
  // expected-error @+1 {{[attention.batch] the query has a batch of 2, and the key of 1}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<2x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>
  return
}

// -----

func.func @uneven_heads(%a: tensor<1x3x2x2xf32>, %b: tensor<1x2x2x2xf32>, %c: tensor<1x2x2x2xf32>) {
  // expected-error @+1 {{[attention.heads] 2 key heads do not divide 3 query heads}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<1x3x2x2xf32>, tensor<1x2x2x2xf32>, tensor<1x2x2x2xf32>
  return
}

// -----

func.func @two_depths(%a: tensor<1x1x2x4xf32>, %b: tensor<1x1x2x2xf32>, %c: tensor<1x1x2x2xf32>) {
  // expected-error @+1 {{[attention.depth] the query has depth 4, and the key 2}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x4xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>
  return
}

// -----

func.func @more_values_than_keys(%a: tensor<1x1x2x2xf32>, %b: tensor<1x1x2x2xf32>, %c: tensor<1x1x3x2xf32>) {
  // expected-error @+1 {{[attention.values] the key is [1, 1, 2, 2], but the value is [1, 1, 3, 2]}}
  %0 = rabbet.attention %a, %b, %c {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x3x2xf32>
  return
}

// -----

func.func @bias_needs_broadcast(%a: tensor<1x1x2x2xf32>, %b: tensor<1x1x2x2xf32>, %c: tensor<1x1x2x2xf32>, %d: tensor<1x1x1x2xf32>) {
  // expected-error @+1 {{[attention.bias] the scores are [1, 1, 2, 2], but the bias is [1, 1, 1, 2]}}
  %0 = rabbet.attention %a, %b, %c, %d {scale = 1.0, zero_masked_rows = false} : tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x2x2xf32>, tensor<1x1x1x2xf32>
  return
}

// -----

func.func @infinite_scale(%a: tensor<1x1x2x2xf32>, %b: tensor<1x1x2x2xf32>, %c: tensor<1x1x2x2xf32>) {
  // expected-error @+1 {{[attention.scale] the scale is not finite}}
  %0 = rabbet.attention %a, %b, %c {scale = 0x7FF0000000000000 : f64, zero_masked_rows = false} : tensor<1x1x2x2xf32>
  return
}

// -----

func.func @endless_matmul(%a: tensor<8388608x8388608xf32>) {
  // expected-error @+1 {{[contraction.work-limit] it combines more than 2^56 terms}}
  %0 = rabbet.matmul %a, %a : tensor<8388608x8388608xf32>
  return
}
