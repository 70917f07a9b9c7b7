// RUN: rabbet-opt %s --convert-rabbet-to-linalg --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: @broadcast_and_transpose_are_maps
// CHECK: affine_map<(d0, d1, d2) -> (d1, 0)>
// CHECK: affine_map<(d0, d1, d2) -> (d1, d2, d0)>
func.func @broadcast_and_transpose_are_maps(%x: tensor<3x1xf32>) -> tensor<4x2x3xf32> {
  %0 = rabbet.broadcast %x {shape = [2, 3, 4]} : tensor<3x1xf32>
  %1 = rabbet.transpose %0 {permutation = [2, 0, 1]} : tensor<2x3x4xf32>
  return %1 : tensor<4x2x3xf32>
}

// CHECK-LABEL: @reshape_to_rank_zero
// CHECK: %[[SHAPE:.*]] = tensor.from_elements : tensor<0xindex>
// CHECK: tensor.reshape %arg0(%[[SHAPE]])
func.func @reshape_to_rank_zero(%x: tensor<1x1xf32>) -> tensor<f32> {
  %0 = rabbet.reshape %x {shape = []} : tensor<1x1xf32>
  return %0 : tensor<f32>
}

!n = tensor<?xf32, #rabbet.shape<[n]>>
// CHECK-LABEL: @unproved_slice_bound_is_required_once
// CHECK: rabbet.require {lhs = 6, {{.*}}rhs = n}
// CHECK: arith.muli
// CHECK: arith.addi
// CHECK: tensor.extract %arg0
// CHECK-NOT: rabbet.require
func.func @unproved_slice_bound_is_required_once(%x: !n) -> (tensor<3xf32>, tensor<6xf32>) {
  %0 = rabbet.slice %x {starts = [1], sizes = [3], strides = [2]} : !n
  %1 = rabbet.slice %x {starts = [0], sizes = [6], strides = [1]} : !n
  return %0, %1 : tensor<3xf32>, tensor<6xf32>
}

// CHECK-LABEL: @reverse_counts_down
// CHECK: %[[LAST:.*]] = rabbet.dim {value = n - 1}
// CHECK: arith.subi %[[LAST]]
func.func @reverse_counts_down(%x: !n) -> !n {
  %0 = rabbet.reverse %x {axes = [0]} : !n
  return %0 : !n
}

// CHECK-LABEL: @pad_guards_its_read
// CHECK: %[[VALUE:.*]] = tensor.extract %arg1[]
// CHECK: arith.remui
// CHECK: scf.if
// CHECK-NEXT: tensor.extract %arg0
// CHECK: scf.yield %[[VALUE]]
func.func @pad_guards_its_read(%x: tensor<3xf32>, %value: tensor<f32>) -> tensor<8xf32> {
  %0 = rabbet.pad %x, %value {low = [1], high = [2], interior = [1]} : tensor<3xf32>, tensor<f32>
  return %0 : tensor<8xf32>
}

// CHECK-LABEL: @concat_is_a_flat_sequence_of_reads
// CHECK: %[[FIRST:.*]] = scf.if
// CHECK-NEXT: tensor.extract %arg0
// CHECK: scf.if
// CHECK-NEXT: tensor.extract %arg2
// CHECK: scf.yield %[[FIRST]]
func.func @concat_is_a_flat_sequence_of_reads(%x: tensor<2xi8>, %empty: tensor<0xi8>, %y: tensor<3xi8>) -> tensor<5xi8> {
  %0 = rabbet.concat %x, %empty, %y {axis = 0} : tensor<2xi8>, tensor<0xi8>, tensor<3xi8>
  return %0 : tensor<5xi8>
}

// CHECK-LABEL: @iota_and_extent_cast_an_index
// CHECK: linalg.index 0
// CHECK-NEXT: arith.index_cast
// CHECK-NEXT: arith.sitofp
// CHECK: rabbet.dim {value = 2 * n}
// CHECK-NEXT: arith.index_cast
func.func @iota_and_extent_cast_an_index(%x: !n) -> (!n, tensor<i64>) {
  %0 = rabbet.iota {size = n, dtype = f32}
  %1 = rabbet.extent {value = 2 * n}
  return %0, %1 : !n, tensor<i64>
}
