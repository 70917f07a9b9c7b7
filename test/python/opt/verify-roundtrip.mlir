// RUN: rabbet-opt %s --verify-roundtrip --allow-unregistered-dialect | FileCheck %s

// CHECK: dense_resource<w>
func.func @main() -> tensor<2xf32> {
  %0 = arith.constant dense_resource<w> : tensor<2xf32>
  %1 = rabbet.exp %0 : tensor<2xf32>
  "some.op"(%1) : (tensor<2xf32>) -> ()
  return %1 : tensor<2xf32>
}

{-# dialect_resources: { builtin: { w: "0x040000000000803F00000040" } } #-}
