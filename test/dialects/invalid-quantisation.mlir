// RUN: rabbet-opt %s --split-input-file --verify-diagnostics

func.func @arithmetic_on_nibbles(%x: tensor<2xi4>) {
  // expected-error @+1 {{[op.narrow-dtype] it cannot compute in i4}}
  %0 = rabbet.add %x, %x : tensor<2xi4>, tensor<2xi4>
  return
}

// -----

func.func @bytes_summed_in_a_float(%a: tensor<2x2xi8>, %b: tensor<2x2xui8>) {
  // expected-error @+1 {{[accumulator.dtype] it cannot sum products of i8 and ui8 in f32}}
  %0 = rabbet.matmul %a, %b {accumulator = f32} : tensor<2x2xi8>, tensor<2x2xui8>
  return
}

// -----

func.func @too_few_scales(%x: tensor<2x65xi4>, %s: tensor<2x2xf32>) {
  // expected-error @+1 {{[scale.shape] scales of shape [2, 2] do not cover [2, 65] in blocks of 32}}
  %0 = rabbet.dequantize %x, %s {block = 32} : tensor<2x65xi4>, tensor<2x2xf32>
  return
}

// -----

func.func @empty_blocks(%x: tensor<4xi8>, %s: tensor<f32>) {
  // expected-error @+1 {{[scale.block] the block is 0}}
  %0 = rabbet.dequantize %x, %s {block = 0} : tensor<4xi8>, tensor<f32>
  return
}

// -----

func.func @one_zero_point_for_many_scales(%x: tensor<4xf32>, %z: tensor<i8>) {
  // expected-error @+1 {{[scale.zero-shape] the scale is [4], but the zero point is []}}
  %0 = rabbet.quantize %x, %x, %z : tensor<4xf32>, tensor<4xf32>, tensor<i8>
  return
}

// -----

func.func @dequantizing_a_half(%x: tensor<4xf16>, %s: tensor<f32>) {
  // expected-error @+1 {{[dequantize.dtype] it cannot scale f16 by f32}}
  %0 = rabbet.dequantize %x, %s : tensor<4xf16>, tensor<f32>
  return
}

// -----

func.func @zero_point_of_the_other_sign(%x: tensor<4xi8>, %s: tensor<f32>, %z: tensor<ui8>) {
  // expected-error @+1 {{[dequantize.same-dtype] the dtypes i8 and ui8 differ}}
  %0 = rabbet.dequantize %x, %s, %z : tensor<4xi8>, tensor<f32>, tensor<ui8>
  return
}

// -----

func.func @quantizing_to_a_word(%x: tensor<f32>, %z: tensor<i32>) {
  // expected-error @+1 {{[quantize.dtype] it cannot quantise f32 by f32 to i32}}
  %0 = rabbet.quantize %x, %x, %z : tensor<f32>, tensor<f32>, tensor<i32>
  return
}
