// RUN: rabbet-opt %s --split-input-file --rabbet-normalize-linalg | FileCheck %s

// Sizes that an op needs to be equal share a symbol, and a bias is added after the sum.
// CHECK-LABEL: @product(
// CHECK-SAME:    shape<[{{input._dim0}}, [[K:input._dim.]]]>>, %{{.*}}shape<{{\[}}[[K]], 8]>>
// CHECK:         %[[ZEROS:.*]] = linalg.fill
// CHECK:         %[[SUM:.*]] = linalg.generic {{.*}}"reduction"{{.*}} outs(%[[ZEROS]] :
// CHECK:         linalg.generic {{.*}} ins(%[[SUM]], %arg2 :
func.func @product(%a: tensor<?x?xf32>, %b: tensor<?x8xf32>, %c: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %r = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x8xf32>) outs(%c : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %r : tensor<?x8xf32>
}

// -----

// CHECK-LABEL: @in_order(
// CHECK:         iterator_types = ["parallel"]
// CHECK:         scf.for
// CHECK:         arith.subf
func.func @in_order(%a: tensor<4x8xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %r = linalg.reduce { arith.subf } ins(%a : tensor<4x8xf32>) outs(%b : tensor<4xf32>) dimensions = [1]
  return %r : tensor<4xf32>
}

// -----

// CHECK-LABEL: @slice_must_fit(
// CHECK:         rabbet.require {lhs = 6, {{.*}}rhs = input0_dim0}
func.func @slice_must_fit(%a: tensor<?xf32>) -> tensor<4xf32> {
  %r = tensor.extract_slice %a[2] [4] [1] : tensor<?xf32> to tensor<4xf32>
  return %r : tensor<4xf32>
}
