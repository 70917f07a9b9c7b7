// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=gpu arch=sm_80' | FileCheck %s

// Scores, exponentials and weighted values are one loop, and nothing is stored between them.
// CHECK-LABEL: gpu.func @attention_0
// CHECK:         nvvm.mma.sync
// CHECK-NOT:     .store
// CHECK:         gpu.shuffle xor
// CHECK:         call @llvm.nvvm.ex2
// CHECK-NOT:     .store
// CHECK:         nvvm.mma.sync
!heads = tensor<1x2x256x32xf16>
func.func @tiles(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %0 = rabbet.attention %q, %k, %v {scale = 0.25, zero_masked_rows = false} : !heads, !heads, !heads
  return %0 : !heads
}

// -----

// Tiles need a fixed depth.
// CHECK-LABEL: gpu.func @attention_0
// CHECK-NOT:     nvvm.mma.sync
// CHECK:         gpu.shuffle xor
!heads = tensor<1x2x16x?xf32, #rabbet.shape<[1, 2, 16, depth]>>
func.func @rows(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %0 = rabbet.attention %q, %k, %v {scale = 0.25, zero_masked_rows = false} : !heads, !heads, !heads
  return %0 : !heads
}
