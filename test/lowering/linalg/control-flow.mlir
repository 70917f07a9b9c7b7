// RUN: rabbet-opt %s --convert-rabbet-to-linalg | FileCheck %s

!t = tensor<4xf32>
// CHECK-LABEL: @cond_becomes_if
// CHECK: %[[P:.*]] = tensor.extract %arg0[]
// CHECK: scf.if %[[P]]
// CHECK: linalg.generic
// CHECK: } else {
// CHECK-NEXT: scf.yield %arg1
func.func @cond_becomes_if(%p: tensor<i1>, %x: !t) -> !t {
  %0 = rabbet.cond %p : tensor<i1> {
    %1 = rabbet.neg %x : !t
    rabbet.yield %1 : !t
  } else {
    rabbet.yield %x : !t
  }
  return %0 : !t
}

// CHECK-LABEL: @loop_forwards_its_state
// CHECK: scf.while (%[[I:.*]] = %arg0)
// CHECK: %[[P:.*]] = tensor.extract
// CHECK-NEXT: scf.condition(%[[P]]) %[[I]]
// CHECK: arith.addi
// CHECK: scf.yield
func.func @loop_forwards_its_state(%start: tensor<i64>, %stop: tensor<i64>) -> tensor<i64> {
  %0 = rabbet.while_loop %start : tensor<i64> {
  ^bb0(%i: tensor<i64>):
    %1 = rabbet.compare %i, %stop {predicate = "lt"} : tensor<i64>
    rabbet.yield %1 : tensor<i1>
  } do {
  ^bb0(%i: tensor<i64>):
    %1 = rabbet.add %i, %i : tensor<i64>
    rabbet.yield %1 : tensor<i64>
  }
  return %0 : tensor<i64>
}
