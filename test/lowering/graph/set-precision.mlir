// RUN: rabbet-opt %s --rabbet-set-precision=precision=float16 | FileCheck %s
// RUN: rabbet-opt %s --rabbet-set-precision=precision=tf32 | FileCheck %s --check-prefix=TF32

!t = tensor<4x4xf32>
// TF32-NOT: f16
// CHECK: @main(%arg0: tensor<4x4xf32>, %arg1: tensor<4x4xf32>) -> tensor<4x4xf32>
// CHECK: rabbet.matmul {{.*}} tensor<4x4xf16>
// CHECK-NEXT: rabbet.add {{.*}} tensor<4x4xf16>
// CHECK: rabbet.softmax {{.*}} tensor<4x4xf32>
// CHECK: rabbet.matmul {{.*}} tensor<4x4xf16>
// CHECK-NEXT: rabbet.cast {{.*}}{dtype = f32}
func.func @main(%x: !t, %w: !t) -> !t {
  %0 = rabbet.matmul %x, %w : !t
  %1 = rabbet.add %0, %x : !t
  %2 = rabbet.softmax %1 {axis = 1} : !t
  %3 = rabbet.matmul %2, %w : !t
  return %3 : !t
}
