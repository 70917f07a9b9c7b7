// RUN: rabbet-opt %s --rabbet-simplify | FileCheck %s

!t = tensor<4xf32>
// CHECK-LABEL: @neutral_operands_go
// CHECK-NEXT: return %arg0
func.func @neutral_operands_go(%x: !t) -> !t {
  %one = rabbet.constant dense<1.0> : !t
  %minus_zero = rabbet.constant dense<-0.0> : !t
  %0 = rabbet.mul %one, %x : !t
  %1 = rabbet.add %0, %minus_zero : !t
  %2 = rabbet.neg %1 : !t
  %3 = rabbet.neg %2 : !t
  return %3 : !t
}

// CHECK-LABEL: @what_fails_for_nan_or_a_zero_stays
// CHECK: rabbet.add
// CHECK: rabbet.mul
// CHECK: rabbet.sub
// CHECK: rabbet.div
func.func @what_fails_for_nan_or_a_zero_stays(%x: !t) -> (!t, !t, !t, !t) {
  %zero = rabbet.constant dense<0.0> : !t
  %0 = rabbet.add %x, %zero : !t
  %1 = rabbet.mul %x, %zero : !t
  %2 = rabbet.sub %x, %x : !t
  %3 = rabbet.div %x, %x : !t
  return %0, %1, %2, %3 : !t, !t, !t, !t
}

// CHECK-LABEL: @only_a_power_of_two_has_an_exact_reciprocal
// CHECK: dense<1.250000e-01>
// CHECK: rabbet.mul
// CHECK: rabbet.div
func.func @only_a_power_of_two_has_an_exact_reciprocal(%x: !t) -> !t {
  %eight = rabbet.constant dense<8.0> : !t
  %three = rabbet.constant dense<3.0> : !t
  %0 = rabbet.div %x, %eight : !t
  %1 = rabbet.div %0, %three : !t
  return %1 : !t
}

// CHECK-LABEL: @small_powers_multiply
// CHECK: %[[SQUARE:.*]] = rabbet.mul %arg0, %arg0
// CHECK: rabbet.mul %[[SQUARE]], %arg0
// CHECK: rabbet.pow
func.func @small_powers_multiply(%x: !t) -> !t {
  %three = rabbet.constant dense<3.0> : !t
  %other = rabbet.constant dense<2.5> : !t
  %0 = rabbet.pow %x, %three : !t
  %1 = rabbet.pow %0, %other : !t
  return %1 : !t
}

// CHECK-LABEL: @only_a_lossless_cast_is_skipped
// CHECK-NEXT: %[[NARROW:.*]] = rabbet.cast %arg0 {dtype = f16}
// CHECK-NEXT: rabbet.cast %[[NARROW]] {dtype = f32}
func.func @only_a_lossless_cast_is_skipped(%x: !t) -> !t {
  %0 = rabbet.cast %x {dtype = f64} : !t
  %1 = rabbet.cast %0 {dtype = f16} : tensor<4xf64>
  %2 = rabbet.cast %1 {dtype = f32} : tensor<4xf16>
  return %2 : !t
}

// CHECK-LABEL: @a_saturating_cast_does_not_become_a_wrapping_one
// CHECK-COUNT-2: rabbet.cast
func.func @a_saturating_cast_does_not_become_a_wrapping_one(%x: tensor<i16>) -> tensor<i8> {
  %0 = rabbet.cast %x {dtype = f32} : tensor<i16>
  %1 = rabbet.cast %0 {dtype = i8} : tensor<f32>
  return %1 : tensor<i8>
}

// CHECK-LABEL: @work_is_done_before_the_broadcast
// CHECK-NEXT: %[[SMALL:.*]] = rabbet.exp %arg0 : tensor<4xf32>
// CHECK-NEXT: rabbet.broadcast %[[SMALL]]
func.func @work_is_done_before_the_broadcast(%x: !t) -> tensor<8x4xf32> {
  %0 = rabbet.broadcast %x {shape = [8, 4]} : !t
  %1 = rabbet.exp %0 : tensor<8x4xf32>
  return %1 : tensor<8x4xf32>
}
