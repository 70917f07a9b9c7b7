// RUN: rabbet-opt %s --canonicalize | FileCheck %s

!m = tensor<2x3xf32>
// CHECK-LABEL: @views_that_undo_each_other_go
// CHECK-NEXT: return %arg0
func.func @views_that_undo_each_other_go(%x: !m, %fill: tensor<f32>) -> !m {
  %0 = rabbet.transpose %x {permutation = [1, 0]} : !m
  %1 = rabbet.transpose %0 {permutation = [1, 0]} : tensor<3x2xf32>
  %2 = rabbet.reshape %1 {shape = [6]} : !m
  %3 = rabbet.reshape %2 {shape = [2, 3]} : tensor<6xf32>
  %4 = rabbet.reverse %3 {axes = [0, 1]} : !m
  %5 = rabbet.reverse %4 {axes = [1, 0]} : !m
  %6 = rabbet.slice %5 {starts = [0, 0], sizes = [2, 3], strides = [1, 1]} : !m
  %7 = rabbet.pad %6, %fill {low = [0, 0], high = [0, 0], interior = [0, 0]} : !m, tensor<f32>
  %8 = rabbet.broadcast %7 {shape = [2, 3]} : !m
  return %8 : !m
}

!cube = tensor<2x2x2xf32>
// CHECK-LABEL: @views_of_one_shape_are_not_identities
// CHECK-NEXT: %[[T:.*]] = rabbet.transpose %arg0 {permutation = [1, 2, 0]}
// CHECK-NEXT: %[[R:.*]] = rabbet.reverse %[[T]] {axes = [0]}
// CHECK-NEXT: rabbet.reverse %[[R]] {axes = [1]}
func.func @views_of_one_shape_are_not_identities(%x: !cube) -> !cube {
  %0 = rabbet.transpose %x {permutation = [1, 0, 2]} : !cube
  %1 = rabbet.transpose %0 {permutation = [0, 2, 1]} : !cube
  %2 = rabbet.reverse %1 {axes = [0]} : !cube
  %3 = rabbet.reverse %2 {axes = [1]} : !cube
  return %3 : !cube
}

!n = tensor<?xf32, #rabbet.shape<[n]>>
// CHECK-LABEL: @a_slice_with_a_bound_to_check_stays
// CHECK-COUNT-2: rabbet.slice
func.func @a_slice_with_a_bound_to_check_stays(%x: !n) -> !n {
  %0 = rabbet.slice %x {starts = [1], sizes = [n], strides = [1]} : !n
  %1 = rabbet.slice %0 {starts = [0], sizes = [n], strides = [2]} : !n
  return %1 : !n
}

// CHECK-LABEL: @only_exact_identities_go
// CHECK: %[[SUM:.*]] = rabbet.add %arg0
// CHECK-NEXT: %[[PRODUCT:.*]] = rabbet.mul %[[SUM]]
// CHECK-NEXT: return %[[PRODUCT]]
func.func @only_exact_identities_go(%x: !m) -> !m {
  %scalar = rabbet.constant dense<1.0> : tensor<f32>
  %one = rabbet.broadcast %scalar {shape = [2, 3]} : tensor<f32>
  %zero = rabbet.constant dense<0.0> : !m
  %0 = rabbet.mul %one, %x : !m
  %1 = rabbet.sub %0, %zero : !m
  %2 = rabbet.max %1, %1 : !m
  %3 = rabbet.cast %2 {dtype = f64} : !m
  %4 = rabbet.cast %3 {dtype = f32} : tensor<2x3xf64>
  %5 = rabbet.add %4, %zero : !m
  %6 = rabbet.mul %5, %zero : !m
  return %6 : !m
}

// CHECK-LABEL: @a_negated_condition_swaps_the_choices
// CHECK-NEXT: rabbet.select %arg0, %arg2, %arg1
func.func @a_negated_condition_swaps_the_choices(%p: tensor<2x3xi1>, %a: !m, %b: !m) -> !m {
  %0 = rabbet.not %p : tensor<2x3xi1>
  %1 = rabbet.select %0, %a, %b : tensor<2x3xi1>, !m, !m
  return %1 : !m
}

// CHECK-LABEL: @a_known_extent_is_a_constant
// CHECK-NEXT: %[[SEVEN:.*]] = rabbet.constant dense<7> : tensor<1xi64>
// CHECK-NEXT: return %[[SEVEN]]
func.func @a_known_extent_is_a_constant() -> tensor<1xi64> {
  %0 = rabbet.extent {value = 7}
  %1 = rabbet.reshape %0 {shape = [1]} : tensor<i64>
  return %1 : tensor<1xi64>
}

// CHECK-LABEL: @a_weight_is_not_copied
// CHECK-NEXT: rabbet.constant dense_resource<w> : tensor<2xi32>
// CHECK-NEXT: rabbet.reshape
func.func @a_weight_is_not_copied() -> tensor<1x2xi32> {
  %0 = rabbet.constant dense_resource<w> : tensor<2xi32>
  %1 = rabbet.reshape %0 {shape = [1, 2]} : tensor<2xi32>
  return %1 : tensor<1x2xi32>
}

{-# dialect_resources: { builtin: { w: "0x040000000100000002000000" } } #-}
