// RUN: rabbet-opt %s --rabbet-inline-calls | FileCheck %s --implicit-check-not=call

!t = tensor<?xf32>
func.func private @twice(%x: f32) -> f32 attributes {no_inline} {
  %0 = arith.addf %x, %x : f32
  return %0 : f32
}

func.func @layer(%x: !t) -> !t {
  %0 = linalg.map ins(%x : !t) outs(%x : !t) (%in: f32, %out: f32) {
    %1 = func.call @twice(%in) : (f32) -> f32
    linalg.yield %1 : f32
  }
  return %0 : !t
}

// CHECK-NOT: @layer
// CHECK: @main
// CHECK-COUNT-2: arith.addf
func.func @main(%x: !t) -> !t {
  %0 = func.call @layer(%x) : (!t) -> !t
  %1 = func.call @layer(%0) : (!t) -> !t
  return %1 : !t
}
