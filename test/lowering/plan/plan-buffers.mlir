// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=plan arch=x86-64-v3' | FileCheck %s

// A chain takes turns between two slots, and its last result is computed in the output.
// CHECK-LABEL: func.func @chain(%arg0: !rabbet.buffer<tensor<8x8xf32>>,
// CHECK-NEXT:    %[[A:.*]] = rabbet.slot 0
// CHECK-NEXT:    rabbet.launch @[[K:.*]](%arg0, %arg1) outs(%[[A]] :
// CHECK-NEXT:    %[[B:.*]] = rabbet.slot 1
// CHECK-NEXT:    rabbet.launch @[[K]](%[[A]], %arg1) outs(%[[B]] :
// CHECK-NEXT:    %[[C:.*]] = rabbet.slot 0
// CHECK-NEXT:    rabbet.launch @[[K]](%[[B]], %arg1) outs(%[[C]] :
// CHECK-NEXT:    %[[Y:.*]] = rabbet.output
// CHECK-NEXT:    rabbet.launch @[[K]](%[[C]], %arg1) outs(%[[Y]] :
// CHECK-NEXT:    return %[[Y]]
!m = tensor<8x8xf32>
func.func @chain(%x: !m, %w: !m) -> !m {
  %0 = rabbet.matmul %x, %w : !m
  %1 = rabbet.matmul %0, %w : !m
  %2 = rabbet.matmul %1, %w : !m
  %3 = rabbet.matmul %2, %w : !m
  return %3 : !m
}

// -----

// A weight is packed as its kernel reads it, and an input that is returned is copied.
// CHECK-LABEL: func.func @weights
// CHECK:         rabbet.weight({{.*}}) {packing = #rabbet.packing<{{.*}}panel = 4
// CHECK:         rabbet.copy %arg0 to
func.func @weights(%x: tensor<8x2xf32>) -> (tensor<8x3xf32>, tensor<8x2xf32>) {
  %w = rabbet.constant dense<[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]> : tensor<2x3xf32>
  %0 = rabbet.matmul %x, %w : tensor<8x2xf32>, tensor<2x3xf32>
  return %0, %x : tensor<8x3xf32>, tensor<8x2xf32>
}

// -----

// Both sides of a branch compute its result in one place.
// CHECK-LABEL: func.func @branch
// CHECK:         %[[FLAG:.*]] = rabbet.load %arg0
// CHECK:         %[[Y:.*]] = rabbet.output
// CHECK:         scf.if
// CHECK-NEXT:      rabbet.launch {{.*}} outs(%[[Y]] :
// CHECK-NEXT:    } else {
// CHECK-NEXT:      rabbet.launch {{.*}} outs(%[[Y]] :
!v = tensor<8xf32>
func.func @branch(%flag: tensor<i1>, %x: !v) -> !v {
  %0 = rabbet.cond %flag : tensor<i1> -> !v {
    %1 = rabbet.neg %x : !v
    rabbet.yield %1 : !v
  } else {
    %1 = rabbet.abs %x : !v
    rabbet.yield %1 : !v
  }
  return %0 : !v
}

// -----

// A loop carries nothing: its state is in buffers. A kernel overwrites one only element by element.
// CHECK-LABEL: func.func @loop
// CHECK:         rabbet.copy %arg0 to %[[COUNT:[0-9]+]]
// CHECK:         scf.while : () -> () {
// CHECK:           scf.condition
// CHECK-DAG:       rabbet.launch @{{.*}}(%[[COUNT]]) outs(%[[COUNT]] :
// CHECK-DAG:       rabbet.launch @reverse{{.*}}(%[[ROW:[0-9]+]]) outs(%[[NEXT:[0-9]+]] :
// CHECK:           rabbet.copy %[[NEXT]] to %[[ROW]]
!n = tensor<i64>
!v = tensor<8xf32>
func.func @loop(%x: !n, %limit: !n, %v: !v) -> (!n, !v) {
  %0:2 = rabbet.while_loop %x, %v : !n, !v {
  ^bb0(%i: !n, %row: !v):
    %go = rabbet.compare %i, %limit {predicate = "lt"} : !n
    rabbet.yield %go : tensor<i1>
  } do {
  ^bb0(%i: !n, %row: !v):
    %next = rabbet.add %i, %i : !n
    %turned = rabbet.reverse %row {axes = [0]} : !v
    rabbet.yield %next, %turned : !n, !v
  }
  return %0#0, %0#1 : !n, !v
}
