// RUN: rabbet-opt %s --rabbet-simplify | FileCheck %s

// CHECK-LABEL: @constants_fold
// CHECK-NEXT: rabbet.constant dense<[0, 1, 4]>
// CHECK-NEXT: return
func.func @constants_fold() -> tensor<3xi32> {
  %0 = rabbet.iota {size = 3, dtype = i32}
  %1 = rabbet.mul %0, %0 : tensor<3xi32>
  return %1 : tensor<3xi32>
}

!huge = tensor<1000000x1000000xf32>
// CHECK-LABEL: @a_splat_stays_a_splat
// CHECK-NEXT: %[[NINE:.*]] = rabbet.constant dense<9.000000e+00> : tensor<f32>
// CHECK-NEXT: rabbet.broadcast %[[NINE]]
func.func @a_splat_stays_a_splat() -> !huge {
  %0 = rabbet.constant dense<3.0> : !huge
  %1 = rabbet.mul %0, %0 : !huge
  return %1 : !huge
}

// CHECK-LABEL: @no_huge_tensor_is_built
// CHECK: rabbet.iota
func.func @no_huge_tensor_is_built() -> tensor<1000000000xi64> {
  %0 = rabbet.iota {size = 1000000000, dtype = i64}
  return %0 : tensor<1000000000xi64>
}

// CHECK-LABEL: @a_bad_index_is_left_for_run_time
// CHECK: rabbet.gather
func.func @a_bad_index_is_left_for_run_time() -> tensor<i64> {
  %0 = rabbet.constant dense<[1, 2]> : tensor<2xi64>
  %1 = rabbet.constant dense<2> : tensor<i64>
  %2 = rabbet.gather %0, %1 {batch_dims = 0} : tensor<2xi64>, tensor<i64>
  return %2 : tensor<i64>
}

!t = tensor<2x2xf32>
// CHECK-LABEL: @equal_ops_merge_and_dead_ones_go
// CHECK-NEXT: %[[ROWS:.*]] = rabbet.softmax %arg0 {axis = 1}
// CHECK-NEXT: %[[COLUMNS:.*]] = rabbet.softmax %arg0 {axis = 0}
// CHECK-NEXT: return %[[ROWS]], %[[ROWS]], %[[COLUMNS]]
func.func @equal_ops_merge_and_dead_ones_go(%x: !t) -> (!t, !t, !t) {
  %0 = rabbet.softmax %x {axis = 1} : !t
  %1 = rabbet.softmax %x {axis = 1} : !t
  %2 = rabbet.softmax %x {axis = 0} : !t
  %3 = rabbet.exp %2 : !t
  return %0, %1, %2 : !t, !t, !t
}

// CHECK-LABEL: @a_decided_branch_is_inlined
// CHECK-NEXT: %[[TAKEN:.*]] = rabbet.neg %arg0
// CHECK-NEXT: return %[[TAKEN]]
func.func @a_decided_branch_is_inlined(%x: !t) -> !t {
  %false = rabbet.constant dense<false> : tensor<i1>
  %0 = rabbet.cond %false : tensor<i1> {
    rabbet.yield %x : !t
  } else {
    %1 = rabbet.neg %x : !t
    rabbet.yield %1 : !t
  }
  return %0 : !t
}

// CHECK-LABEL: @requirements_are_kept_once_and_only_if_unproved
// CHECK-NEXT: message = "first"
// CHECK-NEXT: rabbet.cond
// CHECK-NEXT: message = "in a branch"
// CHECK: message = "after the branch"
func.func @requirements_are_kept_once_and_only_if_unproved(%x: tensor<?xf32, #rabbet.shape<[n]>>, %p: tensor<i1>) {
  rabbet.require {lhs = n, rhs = 2 * n, predicate = "le", message = "provable"}
  rabbet.require {lhs = n, rhs = 8, predicate = "le", message = "first"}
  rabbet.require {lhs = n + 1, rhs = 9, predicate = "le", message = "the same"}
  rabbet.cond %p : tensor<i1> {
    rabbet.require {lhs = n, rhs = 4, predicate = "eq", message = "in a branch"}
    rabbet.yield
  } else {
    rabbet.yield
  }
  rabbet.require {lhs = n, rhs = 4, predicate = "eq", message = "after the branch"}
  return
}
