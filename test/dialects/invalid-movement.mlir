// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

// Ops that make and move data.

func.func @scalar_constant() {
  // expected-error @+1 {{[constant.value] the value is not a dense tensor of numbers}}
  %0 = rabbet.constant {value = 1.0 : f32}
  return
}

// -----

func.func @sparse_constant() {
  // expected-error @+1 {{[constant.value]}}
  %0 = rabbet.constant {value = sparse<[[0]], [1.0]> : tensor<2xf32>}
  return
}

// -----

func.func @vector_constant() {
  // expected-error @+1 {{[op.tensor] vector<2xf32> is not a ranked tensor}}
  %0 = rabbet.constant {value = dense<1.0> : vector<2xf32>}
  return
}

// -----

func.func @iota_of_bool() {
  // expected-error @+1 {{[iota.dtype] it cannot count in bool}}
  %0 = rabbet.iota {size = 2, dtype = i1}
  return
}

// -----

func.func @broadcast_drops_rank(%a: tensor<1x2xf32>) {
  // expected-error @+1 {{[broadcast.rank] it cannot broadcast [1, 2] to [2], of lower rank}}
  %0 = rabbet.broadcast %a {shape = [2]} : tensor<1x2xf32>
  return
}

// -----

func.func @broadcast_aligns_at_the_end(%a: tensor<2xf32>) {
  // expected-error @+1 {{[broadcast.extents] it cannot broadcast [2] to [2, 3], as 2 is not 3}}
  %0 = rabbet.broadcast %a {shape = [2, 3]} : tensor<2xf32>
  return
}

// -----

func.func @reshape_loses_elements(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{[reshape.element-count] [2, 3] has 6 elements, but [5] has 5}}
  %0 = rabbet.reshape %a {shape = [5]} : tensor<2x3xf32>
  return
}

// -----

func.func @reshape_to_negatives(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{[op.negative-extent]}}
  %0 = rabbet.reshape %a {shape = [-2, -3]} : tensor<2x3xf32>
  return
}

// -----

func.func @short_permutation(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{[transpose.permutation] the permutation has 1 axes, and the input 2}}
  %0 = rabbet.transpose %a {permutation = [0]} : tensor<2x3xf32>
  return
}

// -----

func.func @short_slice(%a: tensor<2x3xf32>) {
  // expected-error @+1 {{[slice.rank] starts, sizes and strides do not all have 2 entries}}
  %0 = rabbet.slice %a {starts = [0], sizes = [1], strides = [1]} : tensor<2x3xf32>
  return
}

// -----

func.func @backward_slice(%a: tensor<4xf32>) {
  // expected-error @+1 {{[slice.strides] the stride -1 is not positive}}
  %0 = rabbet.slice %a {starts = [3], sizes = [2], strides = [-1]} : tensor<4xf32>
  return
}

// -----

func.func @slice_past_the_end(%a: tensor<4xf32>) {
  // expected-error @+1 {{[slice.bounds] 2 elements from 2, 2 apart, do not fit in an extent of 4}}
  %0 = rabbet.slice %a {starts = [2], sizes = [2], strides = [2]} : tensor<4xf32>
  return
}

// -----

func.func @slice_before_the_start(%a: tensor<4xf32>) {
  // expected-error @+1 {{[slice.bounds]}}
  %0 = rabbet.slice %a {starts = [-1], sizes = [1], strides = [1]} : tensor<4xf32>
  return
}

// -----

func.func @pad_with_vector(%a: tensor<4xf32>, %b: tensor<1xf32>) {
  // expected-error @+1 {{[pad.scalar-value] the value has shape [1]}}
  %0 = rabbet.pad %a, %b {low = [1], high = [1], interior = [0]} : tensor<4xf32>, tensor<1xf32>
  return
}

// -----

func.func @pad_with_integer(%a: tensor<4xf32>, %b: tensor<i32>) {
  // expected-error @+1 {{[pad.same-dtype] the dtypes f32 and i32 differ}}
  %0 = rabbet.pad %a, %b {low = [1], high = [1], interior = [0]} : tensor<4xf32>, tensor<i32>
  return
}

// -----

func.func @short_pad(%a: tensor<4xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{[pad.rank] low, high and interior do not all have 1 entries}}
  %0 = rabbet.pad %a, %b {low = [1], high = [1], interior = []} : tensor<4xf32>, tensor<f32>
  return
}

// -----

func.func @negative_pad(%a: tensor<4xf32>, %b: tensor<f32>) {
  // expected-error @+1 {{[pad.amounts] one of low -1, high 1 and interior 0 is negative}}
  %0 = rabbet.pad %a, %b {low = [-1], high = [1], interior = [0]} : tensor<4xf32>, tensor<f32>
  return
}

// -----

func.func @concat_of_two_dtypes(%a: tensor<2xf32>, %b: tensor<2xf64>) {
  // expected-error @+1 {{[concat.same-dtype] the dtypes f32 and f64 differ}}
  %0 = rabbet.concat %a, %b {axis = 0} : tensor<2xf32>, tensor<2xf64>
  return
}

// -----

func.func @ragged_concat(%a: tensor<2x3xf32>, %b: tensor<2x4xf32>) {
  // expected-error @+1 {{[concat.other-dims] the shapes [2, 3] and [2, 4] differ elsewhere than on axis 0}}
  %0 = rabbet.concat %a, %b {axis = 0} : tensor<2x3xf32>, tensor<2x4xf32>
  return
}

// -----

func.func @concat_of_two_ranks(%a: tensor<2x3xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{[concat.other-dims]}}
  %0 = rabbet.concat %a, %b {axis = 1} : tensor<2x3xf32>, tensor<2xf32>
  return
}

// -----

func.func @float_indices(%a: tensor<4xf32>, %b: tensor<2xf32>) {
  // expected-error @+1 {{[indexing.index-dtype] it takes integers, not f32}}
  %0 = rabbet.gather %a, %b {batch_dims = 0} : tensor<4xf32>, tensor<2xf32>
  return
}

// -----

func.func @ragged_indices(%a: tensor<4x4xf32>, %b: tensor<2xi64>, %c: tensor<3xi64>) {
  // expected-error @+1 {{[indexing.index-shapes] the indices have shapes [2] and [3]}}
  %0 = rabbet.gather %a, %b, %c {batch_dims = 0} : tensor<4x4xf32>, tensor<2xi64>, tensor<3xi64>
  return
}

// -----

func.func @too_many_indices(%a: tensor<4xf32>, %b: tensor<2xi64>, %c: tensor<2xi64>) {
  // expected-error @+1 {{[indexing.rank] an input of rank 1 cannot have 0 batch dimensions and 2 indexed ones}}
  %0 = rabbet.gather %a, %b, %c {batch_dims = 0} : tensor<4xf32>, tensor<2xi64>, tensor<2xi64>
  return
}

// -----

func.func @two_batches(%a: tensor<2x4xf32>, %b: tensor<3xi64>) {
  // expected-error @+1 {{[indexing.batch-dims] [2, 4] and [3] differ in their first 1 extents}}
  %0 = rabbet.gather %a, %b {batch_dims = 1} : tensor<2x4xf32>, tensor<3xi64>
  return
}

// -----

func.func @indices_lack_the_batch(%a: tensor<2x4xf32>, %b: tensor<i64>) {
  // expected-error @+1 {{[indexing.batch-dims]}}
  %0 = rabbet.gather %a, %b {batch_dims = 1} : tensor<2x4xf32>, tensor<i64>
  return
}

// -----

func.func @scatter_of_two_dtypes(%a: tensor<4xf32>, %b: tensor<2xf16>, %c: tensor<2xi64>) {
  // expected-error @+1 {{[scatter.same-dtype] the dtypes f32 and f16 differ}}
  %0 = rabbet.scatter %a, %b, %c {batch_dims = 0, kind = "set"} : tensor<4xf32>, tensor<2xf16>, tensor<2xi64>
  return
}

// -----

func.func @scalar_updates(%a: tensor<4xf32>, %b: tensor<f32>, %c: tensor<2xi64>) {
  // expected-error @+1 {{[scatter.updates] the indices select [2], but the updates are []}}
  %0 = rabbet.scatter %a, %b, %c {batch_dims = 0, kind = "set"} : tensor<4xf32>, tensor<f32>, tensor<2xi64>
  return
}
