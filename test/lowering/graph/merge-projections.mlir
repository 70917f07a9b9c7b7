// RUN: rabbet-opt %s --rabbet-merge-projections | FileCheck %s

// CHECK: %[[W:.*]] = rabbet.constant dense<{{\[\[}}1, 3], [2, 4]]>
// CHECK-NEXT: %[[Y:.*]] = rabbet.matmul %arg0, %[[W]]
// CHECK-NEXT: rabbet.slice %[[Y]] {sizes = [5, 1], starts = [0, 0]
// CHECK-NEXT: rabbet.slice %[[Y]] {sizes = [5, 1], starts = [0, 1]
func.func @main(%x: tensor<5x2xi32>) -> (tensor<5x1xi32>, tensor<5x1xi32>) {
  %a = rabbet.constant dense<[[1], [2]]> : tensor<2x1xi32>
  %0 = rabbet.matmul %x, %a : tensor<5x2xi32>, tensor<2x1xi32>
  %b = rabbet.constant dense<[[3], [4]]> : tensor<2x1xi32>
  %1 = rabbet.matmul %x, %b : tensor<5x2xi32>, tensor<2x1xi32>
  return %0, %1 : tensor<5x1xi32>, tensor<5x1xi32>
}
