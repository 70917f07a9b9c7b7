// RUN: rabbet-opt %s | FileCheck %s
// RUN: rabbet-opt %s --emit-bytecode -o %t.mlirbc && rabbet-opt %t.mlirbc | FileCheck %s

!past = tensor<?x8xf32, #rabbet.shape<[past, 8]>>
!seq = tensor<?x8xf32, #rabbet.shape<[seq, 8]>>
!tokens = tensor<?x?x384xf32, #rabbet.shape<[batch, seq, 384]>>
!signal = tensor<1x1x?xf32, #rabbet.shape<[1, 1, n]>>

// CHECK-LABEL: @normal_form
func.func @normal_form(%x: tensor<?x?x?xf32, #rabbet.shape<[a, b, "batch size"]>>) {
  // CHECK-NEXT: {value = a * a - b * b}
  %0 = rabbet.extent {value = (b + a) * (a - b)}
  // CHECK-NEXT: {value = 3}
  %1 = rabbet.extent {value = a + 3 - a}
  // CHECK-NEXT: {value = 2 * a + 1}
  %2 = rabbet.extent {value = (8 * a + 7) floordiv 4}
  // CHECK-NEXT: {value = a floordiv 6}
  %3 = rabbet.extent {value = a floordiv 2 floordiv 3}
  // CHECK-NEXT: {value = 12 * a}
  %4 = rabbet.extent {value = (384 * a * b) floordiv (32 * b)}
  // CHECK-NEXT: {value = -4}
  %5 = rabbet.extent {value = -7 floordiv 2 + a floordiv 0}
  // CHECK-NEXT: {value = 2 * "batch size"}
  %6 = rabbet.extent {value = "batch size" + "batch size"}
  return
}

// CHECK-LABEL: @concat_adds
// CHECK: -> tensor<?x8xf32, #rabbet.shape<[past + seq, 8]>>
func.func @concat_adds(%past: !past, %seq: !seq) {
  %0 = rabbet.concat %seq, %past {axis = 0} : !seq, !past
  return
}

// CHECK-LABEL: @reshape_multiplies
// CHECK: -> tensor<?x?x32xf32, #rabbet.shape<[12 * batch, seq, 32]>>
func.func @reshape_multiplies(%x: !tokens) {
  %0 = rabbet.reshape %x {shape = [batch * 12, seq, 32]} : !tokens
  return
}

// CHECK-LABEL: @windows_divide
// CHECK: rabbet.pad {{.*}} -> tensor<1x1x?xf32, #rabbet.shape<[1, 1, n + 2]>>
// CHECK: rabbet.conv {{.*}} -> tensor<1x4x?xf32, #rabbet.shape<[1, 4, (n + 1) floordiv 2]>>
func.func @windows_divide(%x: !signal, %zero: tensor<f32>, %w: tensor<4x1x3xf32>) {
  %0 = rabbet.pad %x, %zero {low = [0, 0, 1], high = [0, 0, 1], interior = [0, 0, 0]} : !signal, tensor<f32>
  %1 = rabbet.conv %0, %w {strides = [2], dilations = [1], groups = 1, channels_last = false}
      : tensor<1x1x?xf32, #rabbet.shape<[1, 1, n + 2]>>, tensor<4x1x3xf32>
  return
}

// CHECK-LABEL: @a_static_result_has_no_encoding
// CHECK: -> tensor<384xf32>{{$}}
func.func @a_static_result_has_no_encoding(%x: !tokens) {
  %0 = rabbet.reduce %x {kind = "sum", axes = [0, 1]} : !tokens
  return
}

// CHECK-LABEL: @unproved_bounds_wait_for_the_call
// CHECK: -> tensor<?x8xf32, #rabbet.shape<[seq, 8]>>
func.func @unproved_bounds_wait_for_the_call(%table: tensor<512x8xf32>, %x: !seq) {
  %0 = rabbet.slice %table {starts = [0, 0], sizes = [seq, 8], strides = [1, 1]} : tensor<512x8xf32>
  return
}

// CHECK-LABEL: @size_from_data
// CHECK: rabbet.iota {dtype = i64, size = count} : tensor<?xi64, #rabbet.shape<[count]>>
func.func @size_from_data(%size: tensor<i64>) {
  rabbet.bind %size {symbol = "count"} : tensor<i64>
  %0 = rabbet.iota {size = count, dtype = i64}
  return
}
