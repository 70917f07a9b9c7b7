// A convolution's schedule comes with the layout that it wants for the weight.
// RUN: rabbet-opt %s --split-input-file --rabbet-choose-schedules=arch=x86-64-v3 -o %t
// RUN: FileCheck %s < %t
// RUN: rabbet-opt %t --split-input-file --rabbet-emit-schedules | FileCheck %s --check-prefix=CODE

// CHECK:      packings = {arg1 = #rabbet.packing<start = 0, shape = [3, 3, 64, 64], strides = [3, 1, 9, 576], outer = 0, panel = 16, group = 1, winograd = 4>}
// CHECK-SAME: schedule = #rabbet.winograd<outputs = 4, rows = 6, vectors = 2, lanes = 8>
// The function takes the 9 taps of each filter, and then its 36 points.
// CODE: func.func @conv({{.*}} memref<184320xf32>
!image = tensor<1x58x58x64xf32>
!filters = tensor<64x64x3x3xf32>
!result = tensor<1x56x56x64xf32>
rabbet.kernel @conv(%x: !image, %w: !filters) -> !result attributes {constants = array<i64: 1>} {
  %zero = arith.constant dense<0.0> : !result
  %y = linalg.generic {
      indexing_maps = [affine_map<(n, y, x, o, i, j, c) -> (n, y + i, x + j, c)>,
                       affine_map<(n, y, x, o, i, j, c) -> (o, c, i, j)>,
                       affine_map<(n, y, x, o, i, j, c) -> (n, y, x, o)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]}
      ins(%x, %w : !image, !filters) outs(%zero : !result) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %total, %product : f32
    linalg.yield %sum : f32
  } -> !result
  rabbet.yield %y : !result
}
func.func @main(%x: !image) -> !result {
  %w = arith.constant dense<0.1> : !filters
  %y = rabbet.launch @conv(%x, %w) : (!image, !filters) -> !result
  return %y : !result
}

// -----

// CHECK:      packings = {arg1 = #rabbet.packing<{{.*}}panel = 32, group = 1, winograd = 0>}
// CHECK-SAME: schedule = #rabbet.depthwise<channels = 32>
// A run of 8 pixels shares each of a row's 3 taps.
// CODE-LABEL:    func.func @depthwise
// CODE-COUNT-24:   vector.fma
!image = tensor<1x10x10x32xf32>
!filters = tensor<32x1x1x3x3xf32>
!result = tensor<1x8x8x32x1xf32>
rabbet.kernel @depthwise(%x: !image, %w: !filters) -> !result attributes {constants = array<i64: 1>} {
  %zero = arith.constant dense<0.0> : !result
  %y = linalg.generic {
      indexing_maps = [affine_map<(n, y, x, g, o, i, j, c) -> (n, y + i, x + j, g + c)>,
                       affine_map<(n, y, x, g, o, i, j, c) -> (g, o, c, i, j)>,
                       affine_map<(n, y, x, g, o, i, j, c) -> (n, y, x, g, o)>],
      iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel", "reduction", "reduction", "reduction"]}
      ins(%x, %w : !image, !filters) outs(%zero : !result) {
  ^bb0(%a: f32, %b: f32, %total: f32):
    %product = arith.mulf %a, %b : f32
    %sum = arith.addf %total, %product : f32
    linalg.yield %sum : f32
  } -> !result
  rabbet.yield %y : !result
}
func.func @main(%x: !image) -> !result {
  %w = arith.constant dense<1.0> : !filters
  %y = rabbet.launch @depthwise(%x, %w) : (!image, !filters) -> !result
  return %y : !result
}
