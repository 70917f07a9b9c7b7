// Every op is written here with no result type, and printed with the one that was inferred. The
// printed, generic and bytecode forms all parse back to the same thing.
//
// RUN: rabbet-opt %s | FileCheck %s
// RUN: rabbet-opt %s | rabbet-opt | FileCheck %s
// RUN: rabbet-opt %s --mlir-print-op-generic | rabbet-opt | FileCheck %s
// RUN: rabbet-opt %s --emit-bytecode -o %t.mlirbc && rabbet-opt %t.mlirbc | FileCheck %s

// CHECK-LABEL: @unary
func.func @unary(%x: tensor<2xbf16>, %bits: tensor<0xui8>) {
  // CHECK: rabbet.neg %arg0 : tensor<2xbf16>
  %0 = rabbet.neg %x : tensor<2xbf16>
  %1 = rabbet.abs %0 : tensor<2xbf16>
  %2 = rabbet.exp %1 : tensor<2xbf16>
  %3 = rabbet.expm1 %2 : tensor<2xbf16>
  %4 = rabbet.log %3 : tensor<2xbf16>
  %5 = rabbet.log1p %4 : tensor<2xbf16>
  %6 = rabbet.sqrt %5 : tensor<2xbf16>
  %7 = rabbet.tanh %6 : tensor<2xbf16>
  %8 = rabbet.erf %7 : tensor<2xbf16>
  %9 = rabbet.sin %8 : tensor<2xbf16>
  %10 = rabbet.cos %9 : tensor<2xbf16>
  %11 = rabbet.floor %10 : tensor<2xbf16>
  // CHECK: rabbet.round %11 : tensor<2xbf16>
  %12 = rabbet.round %11 : tensor<2xbf16>
  // CHECK: rabbet.not %arg1 : tensor<0xui8>
  %13 = rabbet.not %bits : tensor<0xui8>
  return
}

// CHECK-LABEL: @binary
func.func @binary(%x: tensor<i16>, %y: tensor<f64>) {
  // CHECK-COUNT-3: rabbet.add %arg0, %arg0 : tensor<i16>
  %short = rabbet.add %x, %x : tensor<i16>
  %listed = rabbet.add %x, %x : tensor<i16>, tensor<i16>
  %full = rabbet.add %x, %x : (tensor<i16>, tensor<i16>) -> tensor<i16>
  %0 = rabbet.sub %x, %full : tensor<i16>
  %1 = rabbet.mul %x, %0 : tensor<i16>
  %2 = rabbet.div %x, %1 : tensor<i16>
  %3 = rabbet.rem %x, %2 : tensor<i16>
  %4 = rabbet.pow %x, %3 : tensor<i16>
  %5 = rabbet.max %x, %4 : tensor<i16>
  %6 = rabbet.min %x, %5 : tensor<i16>
  %7 = rabbet.and %x, %6 : tensor<i16>
  %8 = rabbet.or %x, %7 : tensor<i16>
  %9 = rabbet.xor %x, %8 : tensor<i16>
  %10 = rabbet.shift_left %x, %9 : tensor<i16>
  // CHECK: rabbet.shift_right %arg0, %13 : tensor<i16>
  %11 = rabbet.shift_right %x, %10 : tensor<i16>
  // CHECK: rabbet.atan2 %arg1, %arg1 {my.note = "kept"} : tensor<f64>
  %12 = rabbet.atan2 %y, %y {my.note = "kept"} : tensor<f64>
  return
}

// CHECK-LABEL: @conversions
func.func @conversions(%x: tensor<3xf32>) {
  // CHECK: rabbet.compare %arg0, %arg0 {predicate = "lt"} : (tensor<3xf32>, tensor<3xf32>) -> tensor<3xi1>
  %0 = rabbet.compare %x, %x {predicate = "lt"} : tensor<3xf32>
  // CHECK: rabbet.select {{.*}} -> tensor<3xf32>
  %1 = rabbet.select %0, %x, %x : tensor<3xi1>, tensor<3xf32>, tensor<3xf32>
  // CHECK: rabbet.cast %arg0 {dtype = ui8} : (tensor<3xf32>) -> tensor<3xui8>
  %2 = rabbet.cast %x {dtype = ui8} : tensor<3xf32>
  // CHECK: rabbet.bitcast {{.*}} -> tensor<3xi32>
  %3 = rabbet.bitcast %x {dtype = i32} : tensor<3xf32>
  return
}

// CHECK-LABEL: @sources
func.func @sources() {
  // CHECK: rabbet.constant dense<[1, 2]> : tensor<2xi32>
  %0 = rabbet.constant dense<[1, 2]> : tensor<2xi32>
  // CHECK: rabbet.constant dense_resource<table> : tensor<2xf32>
  %1 = rabbet.constant dense_resource<table> : tensor<2xf32>
  // CHECK: rabbet.iota {dtype = f16, size = 5} : tensor<5xf16>
  %2 = rabbet.iota {size = 5, dtype = f16}
  // CHECK: rabbet.extent {value = -7} : tensor<i64>
  %3 = rabbet.extent {value = #rabbet.extent<-7>}
  return
}

// CHECK-LABEL: @movement
func.func @movement(%x: tensor<4x6xf32>, %zero: tensor<f32>, %i: tensor<4x2xi32>) {
  // CHECK: rabbet.broadcast %arg0 {shape = [2, 4, 6]} : (tensor<4x6xf32>) -> tensor<2x4x6xf32>
  %0 = rabbet.broadcast %x {shape = #rabbet.shape<[2, 4, 6]>} : tensor<4x6xf32>
  // CHECK: rabbet.reshape {{.*}} -> tensor<24xf32>
  %1 = rabbet.reshape %x {shape = [24]} : tensor<4x6xf32>
  // CHECK: rabbet.transpose %0 {permutation = [2, 0, 1]} {{.*}} -> tensor<6x2x4xf32>
  %2 = rabbet.transpose %0 {permutation = array<i64: 2, 0, 1>} : tensor<2x4x6xf32>
  // CHECK: rabbet.reverse %arg0 {axes = []} : tensor<4x6xf32>
  %3 = rabbet.reverse %x {axes = []} : tensor<4x6xf32>
  // CHECK: rabbet.slice {{.*}} -> tensor<0x3xf32>
  %4 = rabbet.slice %x {starts = [4, 1], sizes = [0, 3], strides = [1, 2]} : tensor<4x6xf32>
  // CHECK: rabbet.pad {{.*}} -> tensor<3x7xf32>
  %5 = rabbet.pad %4, %zero {low = [1, 0], high = [2, 0], interior = [5, 2]} : tensor<0x3xf32>, tensor<f32>
  // CHECK: rabbet.concat {{.*}} -> tensor<4x18xf32>
  %6 = rabbet.concat %x, %x, %x {axis = 1} : tensor<4x6xf32>
  // CHECK: rabbet.gather {{.*}} -> tensor<4x2x6xf32>
  %7 = rabbet.gather %x, %i {batch_dims = 0} : tensor<4x6xf32>, tensor<4x2xi32>
  // CHECK: rabbet.gather {{.*}} -> tensor<4x2xf32>
  %8 = rabbet.gather %x, %i {batch_dims = 1} : tensor<4x6xf32>, tensor<4x2xi32>
  // CHECK: rabbet.scatter {{.*}} -> tensor<4x6xf32>
  %9 = rabbet.scatter %x, %8, %i, %i {batch_dims = 0, kind = "sum"} : tensor<4x6xf32>, tensor<4x2xf32>, tensor<4x2xi32>, tensor<4x2xi32>
  return
}

// CHECK-LABEL: @reductions
func.func @reductions(%x: tensor<2x3x4xf16>) {
  // CHECK: rabbet.reduce {{.*}} -> tensor<3xf16>
  %0 = rabbet.reduce %x {kind = "sum", axes = [0, 2]} : tensor<2x3x4xf16>
  // CHECK: rabbet.arg_reduce {{.*}} -> tensor<2x4xi64>
  %1 = rabbet.arg_reduce %x {kind = "min", axis = 1} : tensor<2x3x4xf16>
  // CHECK: rabbet.scan %arg0 {axis = 0, kind = "prod"} : tensor<2x3x4xf16>
  %2 = rabbet.scan %x {kind = "prod", axis = 0} : tensor<2x3x4xf16>
  // CHECK: rabbet.sort {{.*}} -> (tensor<2x3x4xf16>, tensor<2x3x4xi64>)
  %3:2 = rabbet.sort %x {axis = 2, descending = true} : tensor<2x3x4xf16>
  // CHECK: rabbet.softmax %arg0 {axis = 2} : tensor<2x3x4xf16>
  %4 = rabbet.softmax %x {axis = 2} : tensor<2x3x4xf16>
  // CHECK: rabbet.normalize %arg0 {axis = 1, center = false, epsilon = 1.000000e-05 : f64}
  %5 = rabbet.normalize %x {axis = 1, epsilon = 1.0e-5, center = false} : tensor<2x3x4xf16>
  return
}

// CHECK-LABEL: @selection
func.func @selection(%e: tensor<2x4x9xf32>, %b: tensor<2x9xi1>, %o: tensor<2xf32>, %m: tensor<2xi64>) {
  // CHECK: rabbet.suppress {{.*}} -> tensor<2x9xi1>
  %0 = rabbet.suppress %e, %b, %o, %m : tensor<2x4x9xf32>, tensor<2x9xi1>, tensor<2xf32>, tensor<2xi64>
  // CHECK: rabbet.compact %0 {count = 3} : (tensor<2x9xi1>) -> tensor<2x3xi64>
  %1 = rabbet.compact %0 {count = 3} : tensor<2x9xi1>
  return
}

// CHECK-LABEL: @quantisation
func.func @quantisation(%x: tensor<2x70xf32>, %s: tensor<2x3xf32>, %z: tensor<2x3xui4>,
                        %a: tensor<2x8xui8>, %b: tensor<8x3xi8>) {
  // CHECK: rabbet.quantize {{.*}} -> tensor<2x70xui4>
  %0 = rabbet.quantize %x, %s, %z {block = 32} : tensor<2x70xf32>, tensor<2x3xf32>, tensor<2x3xui4>
  // CHECK: rabbet.dequantize {{.*}} -> tensor<2x70xf32>
  %1 = rabbet.dequantize %0, %s {block = 32} : tensor<2x70xui4>, tensor<2x3xf32>
  // CHECK: rabbet.matmul {{.*}} -> tensor<2x3xi32>
  %2 = rabbet.matmul %a, %b {accumulator = i32} : tensor<2x8xui8>, tensor<8x3xi8>
  return
}

// CHECK-LABEL: @contractions
func.func @contractions(%x: tensor<1x4x9x8xf32>, %w: tensor<6x2x3x3xf32>, %m: tensor<8x5xf32>,
                        %k: tensor<1x2x7x8xf32>, %v: tensor<1x2x7x3xf32>) {
  // CHECK: rabbet.matmul {{.*}} -> tensor<1x4x9x5xf32>
  %0 = rabbet.matmul %x, %m : tensor<1x4x9x8xf32>, tensor<8x5xf32>
  // CHECK: rabbet.conv {{.*}} -> tensor<1x6x4x4xf32>
  %1 = rabbet.conv %x, %w {strides = [2, 1], dilations = [1, 2], groups = 2, channels_last = false} : tensor<1x4x9x8xf32>, tensor<6x2x3x3xf32>
  // CHECK: rabbet.conv {{.*}} -> tensor<1x2x7x6xf32>
  %nhwc = rabbet.slice %x {starts = [0, 0, 0, 0], sizes = [1, 4, 9, 2], strides = [1, 1, 1, 1]} : tensor<1x4x9x8xf32>
  %2 = rabbet.conv %nhwc, %w {strides = [1, 1], dilations = [1, 1], groups = 1, channels_last = true} : tensor<1x4x9x2xf32>, tensor<6x2x3x3xf32>
  // CHECK: rabbet.pool {{.*}} -> tensor<4x2xf32>
  %3 = rabbet.pool %m {kind = "max", window = [2, 2], strides = [2, 2], dilations = [1, 1]} : tensor<8x5xf32>
  // CHECK: rabbet.attention {{.*}}causal_offset = -2{{.*}} -> tensor<1x4x9x3xf32>
  %4 = rabbet.attention %x, %k, %v {scale = 0.5, causal_offset = -2, zero_masked_rows = true} : tensor<1x4x9x8xf32>, tensor<1x2x7x8xf32>, tensor<1x2x7x3xf32>
  return
}

// CHECK-LABEL: @control
func.func @control(%p: tensor<i1>, %n: tensor<i64>) {
  // CHECK: rabbet.cond %arg0 : (tensor<i1>) -> (tensor<i64>, tensor<i1>) {
  // CHECK: } else {
  %0:2 = rabbet.cond %p : tensor<i1> {
    rabbet.yield %n, %p : tensor<i64>, tensor<i1>
  } else {
    %negated = rabbet.neg %n : tensor<i64>
    rabbet.yield %negated, %p : tensor<i64>, tensor<i1>
  }
  // CHECK: rabbet.while_loop %arg1 : (tensor<i64>) -> tensor<i64> {
  // CHECK: } do {
  %1 = rabbet.while_loop %n : tensor<i64> {
  ^bb0(%i: tensor<i64>):
    rabbet.yield %p : tensor<i1>
  } do {
  ^bb0(%i: tensor<i64>):
    rabbet.yield %i : tensor<i64>
  }
  // CHECK: rabbet.while_loop : () -> () {
  rabbet.while_loop : () {
    rabbet.yield %p : tensor<i1>
  } do {
    rabbet.yield
  }
  // CHECK: rabbet.bind %arg1 {symbol = "count"} : tensor<i64>
  rabbet.bind %n {symbol = "count"} : tensor<i64>
  // CHECK: rabbet.require {lhs = count, message = "too many", predicate = "le", rhs = 512}
  rabbet.require {lhs = count, rhs = 512, predicate = "le", message = "too many"}
  // CHECK: rabbet.dim {value = 2 * count} : index
  %2 = rabbet.dim {value = 2 * count}
  // CHECK: rabbet.check_index %arg1 {bound = count} : tensor<i64>
  rabbet.check_index %n {bound = count} : tensor<i64>
  return
}

// CHECK: table: "0x040000000000803F00000040"
{-# dialect_resources: { builtin: { table: "0x040000000000803F00000040" } } #-}
