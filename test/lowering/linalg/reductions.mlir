// RUN: rabbet-opt %s --convert-rabbet-to-linalg --mlir-print-local-scope | FileCheck %s

// CHECK-LABEL: @reduction_loops_come_last
// CHECK: arith.constant -128 : i8
// CHECK: linalg.fill
// CHECK: (d0, d1) -> (d1, d0)>, affine_map<(d0, d1) -> (d0)>], iterator_types = ["parallel", "reduction"]
// CHECK: arith.maxsi %out, %in
func.func @reduction_loops_come_last(%x: tensor<2x3xi8>) -> tensor<3xi8> {
  %0 = rabbet.reduce %x {kind = "max", axes = [0]} : tensor<2x3xi8>
  return %0 : tensor<3xi8>
}

// CHECK-LABEL: @half_matmul_accumulates_in_f32
// CHECK: (d0, d1, d3)>, {{.*}} -> (d3, d2)>{{.*}} outs(%{{.*}} : tensor<2x3x5xf32>) {{.*}}"matmul"
// CHECK: arith.mulf
// CHECK-NEXT: arith.addf %out
// CHECK: rabbet.op = "cast"
// CHECK: arith.truncf
func.func @half_matmul_accumulates_in_f32(%x: tensor<2x3x4xf16>, %w: tensor<4x5xf16>) -> tensor<2x3x5xf16> {
  %0 = rabbet.matmul %x, %w : tensor<2x3x4xf16>, tensor<4x5xf16>
  return %0 : tensor<2x3x5xf16>
}

// CHECK-LABEL: @grouped_conv_has_a_group_loop
// CHECK: tensor.reshape %arg1{{.*}} -> tensor<2x4x3x2xf32>
// CHECK: -> (d0, d1 * 2 + d4 * 3, d2 * 3 + d5)>, {{.*}} -> (d2, d3, d5, d4)>{{.*}}"conv"
// CHECK: tensor.reshape {{.*}} -> tensor<1x3x8xf32>
func.func @grouped_conv_has_a_group_loop(%x: tensor<1x9x6xf32>, %w: tensor<8x3x2xf32>) -> tensor<1x3x8xf32> {
  %0 = rabbet.conv %x, %w {strides = [2], dilations = [3], groups = 2, channels_last = true} : tensor<1x9x6xf32>, tensor<8x3x2xf32>
  return %0 : tensor<1x3x8xf32>
}

!n = tensor<2x?xf32, #rabbet.shape<[2, n]>>
!pooled = tensor<2x?xf32, #rabbet.shape<[2, n - 2]>>
// CHECK-LABEL: @pool_requires_that_its_window_fits
// CHECK: rabbet.require {lhs = 3, {{.*}}rhs = n}
// CHECK: %[[WINDOW:.*]] = tensor.empty() : tensor<3xf32>
// CHECK: -> (d0, d1 + d2)>{{.*}} ins(%arg0, %[[WINDOW]]
func.func @pool_requires_that_its_window_fits(%x: !n) -> !pooled {
  %0 = rabbet.pool %x {kind = "max", window = [1, 3], strides = [1, 1], dilations = [1, 1]} : !n
  return %0 : !pooled
}

// CHECK-LABEL: @softmax_is_two_reductions
// CHECK: arith.maximumf %out
// CHECK: math.exp
// CHECK: arith.addf %out
// CHECK: arith.mulf
func.func @softmax_is_two_reductions(%x: !n) -> !n {
  %0 = rabbet.softmax %x {axis = 1} : !n
  return %0 : !n
}

// CHECK-LABEL: @half_normalize_keeps_f32_statistics
// CHECK: arith.subf %{{.*}} : f32
// CHECK: math.sqrt %{{.*}} : f32
// CHECK: arith.truncf
func.func @half_normalize_keeps_f32_statistics(%x: tensor<2x4xf16>) -> tensor<2x4xf16> {
  %0 = rabbet.normalize %x {axis = 1, epsilon = 1.0e-5, center = true} : tensor<2x4xf16>
  return %0 : tensor<2x4xf16>
}

// CHECK-LABEL: @arg_reduce_takes_the_first_position
// CHECK: rabbet.require {lhs = 1, {{.*}}rhs = n}
// CHECK: arith.minimumf %out
// CHECK: arith.cmpf une
// CHECK: arith.minsi %out
func.func @arg_reduce_takes_the_first_position(%x: !n) -> tensor<2xi64> {
  %0 = rabbet.arg_reduce %x {kind = "min", axis = 1} : !n
  return %0 : tensor<2xi64>
}
