// RUN: rabbet-opt %s --rabbet-simplify | FileCheck %s

// The counter decides the trips, and %b feeds the result. %c and %d feed only each other.
// CHECK-LABEL: @main
// CHECK: rabbet.while_loop %arg0, %arg1, %arg1 :
// CHECK-NOT: rabbet.exp
// CHECK: rabbet.sin
// CHECK-NOT: rabbet.exp
func.func @main(%n: tensor<i64>, %x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = rabbet.constant dense<0> : tensor<i64>
  %one = rabbet.constant dense<1> : tensor<i64>
  %r:5 = rabbet.while_loop %n, %x, %x, %x, %x
      : (tensor<i64>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>)
     -> (tensor<i64>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>) {
  ^bb0(%i: tensor<i64>, %c: tensor<4xf32>, %a: tensor<4xf32>, %b: tensor<4xf32>, %d: tensor<4xf32>):
    %more = rabbet.compare %i, %zero {predicate = "gt"} : (tensor<i64>, tensor<i64>) -> tensor<i1>
    rabbet.yield %more : tensor<i1>
  } do {
  ^bb0(%i: tensor<i64>, %c: tensor<4xf32>, %a: tensor<4xf32>, %b: tensor<4xf32>, %d: tensor<4xf32>):
    %next = rabbet.sub %i, %one : tensor<i64>
    %grown = rabbet.exp %d : tensor<4xf32>
    %sum = rabbet.add %a, %b : tensor<4xf32>
    %wave = rabbet.sin %b : tensor<4xf32>
    %mixed = rabbet.add %c, %a : tensor<4xf32>
    rabbet.yield %next, %grown, %sum, %wave, %mixed
        : tensor<i64>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xf32>
  }
  return %r#2 : tensor<4xf32>
}
