// RUN: rabbet-opt %s --inline --cse --canonicalize | FileCheck %s

// CHECK-LABEL: @equal_ops_merge_and_dead_ops_go
// CHECK-NEXT: %[[E:.*]] = rabbet.exp
// CHECK-NEXT: rabbet.add %[[E]], %[[E]]
// CHECK-NEXT: return
func.func @equal_ops_merge_and_dead_ops_go(%x: tensor<2xf32>, %p: tensor<i1>) -> tensor<2xf32> {
  %0 = rabbet.exp %x : tensor<2xf32>
  %1 = rabbet.exp %x : tensor<2xf32>
  %dead = rabbet.cond %p : tensor<i1> {
    rabbet.yield %0 : tensor<2xf32>
  } else {
    rabbet.yield %1 : tensor<2xf32>
  }
  %2 = rabbet.add %0, %1 : tensor<2xf32>
  return %2 : tensor<2xf32>
}

// CHECK-LABEL: @checks_stay
// CHECK-NEXT: rabbet.bind
// CHECK-NEXT: rabbet.check_index
// CHECK-NEXT: rabbet.cond
// CHECK-NEXT: rabbet.require
func.func @checks_stay(%size: tensor<i64>, %p: tensor<i1>) {
  rabbet.bind %size {symbol = "n"} : tensor<i64>
  rabbet.check_index %size {bound = 4} : tensor<i64>
  rabbet.cond %p : tensor<i1> {
    rabbet.require {lhs = n, rhs = 4, predicate = "le", message = "too long"}
    rabbet.yield
  } else {
    rabbet.yield
  }
  return
}

func.func private @square(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = rabbet.mul %x, %x : tensor<2xf32>
  return %0 : tensor<2xf32>
}

// CHECK-LABEL: @calls_inline_into_regions
// CHECK-NEXT: rabbet.cond
// CHECK-NEXT: rabbet.mul %arg0, %arg0
func.func @calls_inline_into_regions(%x: tensor<2xf32>, %p: tensor<i1>) -> tensor<2xf32> {
  %0 = rabbet.cond %p : tensor<i1> {
    %1 = func.call @square(%x) : (tensor<2xf32>) -> tensor<2xf32>
    rabbet.yield %1 : tensor<2xf32>
  } else {
    rabbet.yield %x : tensor<2xf32>
  }
  return %0 : tensor<2xf32>
}
