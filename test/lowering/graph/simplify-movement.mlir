// RUN: rabbet-opt %s --rabbet-simplify | FileCheck %s

// CHECK-LABEL: @a_transpose_between_reshapes_is_one_transpose
// CHECK-NEXT: rabbet.transpose %arg0 {permutation = [0, 1, 3, 2]}
// CHECK-NEXT: return
func.func @a_transpose_between_reshapes_is_one_transpose(%x: tensor<2x3x4x5xf32>) -> tensor<2x3x5x4xf32> {
  %0 = rabbet.reshape %x {shape = [6, 4, 5]} : tensor<2x3x4x5xf32>
  %1 = rabbet.transpose %0 {permutation = [0, 2, 1]} : tensor<6x4x5xf32>
  %2 = rabbet.reshape %1 {shape = [2, 3, 5, 4]} : tensor<6x5x4xf32>
  return %2 : tensor<2x3x5x4xf32>
}

// CHECK-LABEL: @a_reshape_that_mixes_copies_and_data_stays
// CHECK-NEXT: rabbet.broadcast
// CHECK-NEXT: rabbet.reshape
func.func @a_reshape_that_mixes_copies_and_data_stays(%x: tensor<3xf32>) -> tensor<3x2xf32> {
  %0 = rabbet.broadcast %x {shape = [2, 3]} : tensor<3xf32>
  %1 = rabbet.reshape %0 {shape = [3, 2]} : tensor<2x3xf32>
  return %1 : tensor<3x2xf32>
}

!n = tensor<?xf32, #rabbet.shape<[n]>>
// CHECK-LABEL: @slices_merge_and_keep_their_bounds
// CHECK-NEXT: rabbet.require {lhs = 18, {{.*}}rhs = n}
// CHECK: rabbet.slice %arg0 {sizes = [2], starts = [5], strides = [6]}
func.func @slices_merge_and_keep_their_bounds(%x: !n) -> tensor<2xf32> {
  %0 = rabbet.slice %x {starts = [1], sizes = [9], strides = [2]} : !n
  %1 = rabbet.slice %0 {starts = [2], sizes = [2], strides = [3]} : tensor<9xf32>
  return %1 : tensor<2xf32>
}

// CHECK-LABEL: @only_pads_with_one_value_merge
// CHECK-NEXT: %[[BOTH:.*]] = rabbet.pad %arg0, %arg1 {high = [1], interior = [0], low = [1]}
// CHECK-NEXT: rabbet.pad %[[BOTH]], %arg2
func.func @only_pads_with_one_value_merge(%x: tensor<2xf32>, %a: tensor<f32>, %b: tensor<f32>) -> tensor<5xf32> {
  %0 = rabbet.pad %x, %a {low = [1], high = [0], interior = [0]} : tensor<2xf32>, tensor<f32>
  %1 = rabbet.pad %0, %a {low = [0], high = [1], interior = [0]} : tensor<3xf32>, tensor<f32>
  %2 = rabbet.pad %1, %b {low = [1], high = [0], interior = [0]} : tensor<4xf32>, tensor<f32>
  return %2 : tensor<5xf32>
}

!positions = tensor<?xi64, #rabbet.shape<[n]>>
// CHECK-LABEL: @a_gather_of_a_range_is_a_slice
// CHECK-NEXT: rabbet.require {lhs = n, {{.*}}rhs = 512}
// CHECK-NEXT: rabbet.slice %arg1 {sizes = [n], starts = [0]
func.func @a_gather_of_a_range_is_a_slice(%x: !n, %table: tensor<512xf32>) -> !n {
  %0 = rabbet.iota {size = n, dtype = i64}
  %1 = rabbet.gather %table, %0 {batch_dims = 0} : tensor<512xf32>, !positions
  return %1 : !n
}

// CHECK-LABEL: @a_range_that_wraps_around_stays_a_gather
// CHECK: rabbet.gather
func.func @a_range_that_wraps_around_stays_a_gather(%x: tensor<5xf32>) -> tensor<3xf32> {
  %0 = rabbet.constant dense<[-1, 0, 1]> : tensor<3xi64>
  %1 = rabbet.gather %x, %0 {batch_dims = 0} : tensor<5xf32>, tensor<3xi64>
  return %1 : tensor<3xf32>
}

// CHECK-LABEL: @a_broadcast_weight_is_shared
// CHECK-NEXT: rabbet.matmul %arg0, %arg1
func.func @a_broadcast_weight_is_shared(%x: tensor<2x3x4xf32>, %w: tensor<4x4xf32>) -> tensor<2x3x4xf32> {
  %0 = rabbet.broadcast %w {shape = [2, 4, 4]} : tensor<4x4xf32>
  %1 = rabbet.matmul %x, %0 : tensor<2x3x4xf32>, tensor<2x4x4xf32>
  return %1 : tensor<2x3x4xf32>
}

!part = tensor<?xf32, #rabbet.shape<[m]>>
// CHECK-LABEL: @slices_that_must_fail_together_fail_at_run_time
// CHECK-COUNT-2: rabbet.slice
func.func @slices_that_must_fail_together_fail_at_run_time(%x: tensor<4xf32>, %size: !part) -> tensor<2xf32> {
  %0 = rabbet.slice %x {starts = [1], sizes = [m], strides = [1]} : tensor<4xf32>
  %1 = rabbet.slice %0 {starts = [5], sizes = [2], strides = [1]} : !part
  return %1 : tensor<2xf32>
}
