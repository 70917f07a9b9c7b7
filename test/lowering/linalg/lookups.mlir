// RUN: rabbet-opt %s --convert-rabbet-to-linalg | FileCheck %s

// CHECK-LABEL: @gather_checks_under_a_broadcast_then_clamps
// CHECK: %[[WORST:.*]] = linalg.generic {{.*}}["reduction"]} ins(%arg1 :
// CHECK: rabbet.check_index %[[WORST]] {bound = 5}
// CHECK: arith.minsi
// CHECK: arith.maxsi
// CHECK-NEXT: arith.index_cast
// CHECK: tensor.extract %arg0
func.func @gather_checks_under_a_broadcast_then_clamps(%x: tensor<2x5xf32>, %i: tensor<3xi32>) -> tensor<2x3xf32> {
  %0 = rabbet.broadcast %i {shape = [2, 3]} : tensor<3xi32>
  %1 = rabbet.gather %x, %0 {batch_dims = 1} : tensor<2x5xf32>, tensor<2x3xi32>
  return %1 : tensor<2x3xf32>
}

// CHECK-LABEL: @constant_indices_in_range_need_no_check
// CHECK-NOT: rabbet.check_index
func.func @constant_indices_in_range_need_no_check(%x: tensor<5xf32>) -> tensor<2xf32> {
  %0 = rabbet.constant dense<[4, -5]> : tensor<2xi64>
  %1 = rabbet.gather %x, %0 {batch_dims = 0} : tensor<5xf32>, tensor<2xi64>
  return %1 : tensor<2xf32>
}

// CHECK-LABEL: @scatter_is_checked_and_kept
// CHECK: rabbet.check_index
// CHECK-NEXT: rabbet.scatter
func.func @scatter_is_checked_and_kept(%x: tensor<5xf32>, %updates: tensor<2xf32>) -> tensor<5xf32> {
  %0 = rabbet.constant dense<[5, 0]> : tensor<2xi64>
  %1 = rabbet.scatter %x, %updates, %0 {batch_dims = 0, kind = "sum"} : tensor<5xf32>, tensor<2xf32>, tensor<2xi64>
  return %1 : tensor<5xf32>
}
