// One of our passes can run on nested modules, and leaves the outer one alone.
// RUN: rabbet-opt %s -p 'builtin.module(builtin.module(rabbet-simplify))' | FileCheck %s
//
// As a flag, a pass that is restricted to functions nests itself.
// RUN: rabbet-opt %s --affine-loop-invariant-code-motion --dump-pass-pipeline 2>&1 \
// RUN:   | FileCheck %s --check-prefix=FLAG
// FLAG: builtin.module(func.func(affine-loop-invariant-code-motion))

// CHECK-LABEL: @outer
// CHECK-NEXT: rabbet.exp
func.func @outer(%x: tensor<2xf32>) {
  %0 = rabbet.exp %x : tensor<2xf32>
  return
}

// CHECK-LABEL: module @inner
// CHECK-NEXT: @main
// CHECK-NEXT: return
module @inner {
  func.func @main(%x: tensor<2xf32>) {
    %0 = rabbet.exp %x : tensor<2xf32>
    return
  }
}
