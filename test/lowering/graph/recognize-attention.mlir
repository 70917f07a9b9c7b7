// RUN: rabbet-opt %s --rabbet-simplify --rabbet-recognize-attention | FileCheck %s

!t = tensor<2x3x4x4xf32>
// CHECK: %[[KEY:.*]] = rabbet.transpose %arg1 {permutation = [0, 1, 3, 2]}
// CHECK-NEXT: %[[Y:.*]] = rabbet.attention %arg0, %[[KEY]], %arg2, %arg3 {scale = 5.000000e-01{{.*}}zero_masked_rows = false}
// CHECK-NEXT: return %[[Y]]
func.func @main(%q: !t, %keys: !t, %v: !t, %mask: !t) -> !t {
  %two = rabbet.constant dense<2.0> : !t
  %0 = rabbet.matmul %q, %keys : !t
  %1 = rabbet.div %0, %two : !t
  %2 = rabbet.add %1, %mask : !t
  %3 = rabbet.softmax %2 {axis = 3} : !t
  %4 = rabbet.matmul %3, %v : !t
  return %4 : !t
}
