// The ops and attributes of the later phases read back from their text, generic form and bytecode.
//
// RUN: rabbet-opt %s --split-input-file --verify-roundtrip | FileCheck %s
// RUN: rabbet-opt %s --split-input-file --cse --canonicalize | FileCheck %s --check-prefix=TIDY

!t = tensor<4x4xf32>
// CHECK: rabbet.target #rabbet.gpu<arch = "sm_80", sms = 108, index_bits = 32>
rabbet.target #rabbet.gpu<index_bits = 32, sms = 108, arch = "sm_80">
// CHECK: rabbet.allow_tf32
// TIDY:  rabbet.allow_tf32
rabbet.allow_tf32
// CHECK: rabbet.state {input = 0 : i64, output = 1 : i64}
// TIDY:  rabbet.state
rabbet.state {input = 0, output = 1}

// CHECK:      rabbet.kernel @same(%arg0: tensor<4x4xf32>) -> tensor<4x4xf32>
// CHECK-SAME:   schedule = #rabbet.warp_tiles<tile = [64, 64, 16], warps = [2, 2], stages = 3, split_k = 1>
rabbet.kernel @same(%x: !t) -> !t attributes {
    schedule = #rabbet.warp_tiles<tile = [64, 64, 16], warps = [2, 2], stages = 3, split_k = 1>} {
  rabbet.yield %x : !t
}

// On tensors a launch is pure.
// TIDY:      %[[Y:.*]] = rabbet.launch
// TIDY-NEXT: return %[[Y]], %[[Y]]
func.func @main(%x: !t) -> (!t, !t) {
  // CHECK: rabbet.launch @same(%arg0) {tied = array<i64: 0>} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %0 = rabbet.launch @same(%x) {tied = array<i64: 0>} : (!t) -> !t
  %1 = rabbet.launch @same(%x) : (!t) -> !t
  %2 = rabbet.launch @same(%x) : (!t) -> !t
  return %1, %2 : !t, !t
}

// -----

!t = tensor<i64>
!b = !rabbet.buffer<tensor<i64>>
rabbet.kernel @add(!t, !t) -> !t attributes {
    grid = #rabbet.shape<[1]>, scratch = #rabbet.extent<0>, extents = #rabbet.shape<[]>}

// On buffers it is not.
// TIDY-COUNT-2: rabbet.launch
func.func @main(%x: !b) -> !b {
  // CHECK: %[[W:.*]] = rabbet.weight(dense<7> : tensor<i64>) : !rabbet.buffer<tensor<i64>>
  %w = rabbet.weight(dense<7> : !t) : !b
  // CHECK: %[[T:.*]] = rabbet.slot 0 : !rabbet.buffer<tensor<i64>>
  %t = rabbet.slot 0 : !b
  // CHECK: %[[Y:.*]] = rabbet.output
  %y = rabbet.output : !b
  // CHECK: rabbet.launch @add(%arg0, %[[W]]) outs(%[[T]] : !rabbet.buffer<tensor<i64>>)
  rabbet.launch @add(%x, %w) outs(%t : !b) : (!b, !b) -> ()
  rabbet.launch @add(%x, %w) outs(%t : !b) : (!b, !b) -> ()
  // CHECK: rabbet.load %[[T]]
  %size = rabbet.load %t : !b
  rabbet.bind %size {symbol = "n"} : !t
  // CHECK: rabbet.copy %[[T]] to %[[Y]]
  rabbet.copy %t to %y : !b
  return %y : !b
}
