// RUN: rabbet-opt %s --rabbet-assign-layouts | FileCheck %s

!x = tensor<2x3x8xf32>
!w = tensor<3x3x1xf32>
// CHECK: rabbet.transpose %arg0 {permutation = [0, 2, 1]}
// CHECK-NEXT: rabbet.conv {{.*}}channels_last = true
// CHECK-NEXT: rabbet.add
// CHECK-NEXT: rabbet.conv {{.*}}channels_last = true
// CHECK-NEXT: rabbet.reduce {{.*}}axes = [1]
// CHECK-NEXT: return
func.func @main(%x: !x, %w: !w) -> tensor<2x3xf32> {
  %0 = rabbet.conv %x, %w {strides = [1], dilations = [1], groups = 1, channels_last = false} : !x, !w
  %1 = rabbet.add %0, %x : !x
  %2 = rabbet.conv %1, %w {strides = [1], dilations = [1], groups = 1, channels_last = false} : !x, !w
  %3 = rabbet.reduce %2 {kind = "sum", axes = [2]} : !x
  return %3 : tensor<2x3xf32>
}
