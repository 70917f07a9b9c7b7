// RUN: rabbet-opt %s --split-input-file --convert-rabbet-to-linalg --rabbet-fuse-kernels | FileCheck %s

// An anchor takes the elementwise ops that follow it, and learns which operands are constant.
// CHECK:       rabbet.kernel @[[K:matmul_add_tanh_0]](
// CHECK-SAME:    constants = array<i64: 1>
// CHECK-LABEL: func.func @epilogue
// CHECK-NOT:     linalg
// CHECK:         %[[Y:.*]] = rabbet.launch @[[K]]
// CHECK-NEXT:    return %[[Y]]
func.func @epilogue(%x: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %w = rabbet.constant dense<[[1.0, 2.0], [3.0, 4.0]]> : tensor<2x2xf32>
  %0 = rabbet.matmul %x, %w : tensor<4x2xf32>, tensor<2x2xf32>
  %1 = rabbet.add %0, %x : tensor<4x2xf32>
  %2 = rabbet.tanh %1 : tensor<4x2xf32>
  return %2 : tensor<4x2xf32>
}

// -----

// A softmax is one kernel again, and equal kernels are merged.
// CHECK:       rabbet.kernel @[[K:softmax_0]](
// CHECK-NOT:   rabbet.kernel @softmax
// CHECK-LABEL: func.func @twice
// CHECK-NEXT:    rabbet.launch @[[K]]
// CHECK-NEXT:    rabbet.launch @matmul
// CHECK-NEXT:    rabbet.launch @[[K]]
func.func @twice(%x: tensor<4x4xf32>, %y: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %0 = rabbet.softmax %x {axis = 1} : tensor<4x4xf32>
  %1 = rabbet.matmul %0, %y : tensor<4x4xf32>
  %2 = rabbet.softmax %1 {axis = 1} : tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// -----

// Fusion moves work earlier, so a condition on the extents moves ahead of it.
// CHECK-LABEL: func.func @condition
// CHECK-NEXT:    rabbet.require
// CHECK-NEXT:    rabbet.launch @matmul_add
!rows = tensor<?x4xf32, #rabbet.shape<[n, 4]>>
func.func @condition(%x: !rows, %w: tensor<4x4xf32>, %table: tensor<9x4xf32>) -> !rows {
  %0 = rabbet.matmul %x, %w : !rows, tensor<4x4xf32>
  %1 = rabbet.slice %table {starts = [0, 0], sizes = [n, 4], strides = [1, 1]} : tensor<9x4xf32>
  %2 = rabbet.add %0, %1 : !rows
  return %2 : !rows
}
