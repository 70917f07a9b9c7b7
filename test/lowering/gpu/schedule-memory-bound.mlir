// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=gpu arch=sm_80' | FileCheck %s

// Each thread moves 128 aligned bits.
// CHECK-LABEL: gpu.func @neg_0
// CHECK:         vector.load {{.*}} {alignment = 16 : i64} : memref<4096xf16>, vector<8xf16>
// CHECK:         vector.store {{.*}} {alignment = 16 : i64}
func.func @elementwise(%x: tensor<64x64xf16>) -> tensor<64x64xf16> {
  %0 = rabbet.neg %x : tensor<64x64xf16>
  return %0 : tensor<64x64xf16>
}

// -----

// A symbolic size is checked against the 32-bit indices before the launch.
// CHECK-LABEL: func.func @symbolic
// CHECK:         rabbet.require {{.*}}32-bit indices
// CHECK-NEXT:    rabbet.launch @neg_0
!list = tensor<?xf32, #rabbet.shape<[n]>>
func.func @symbolic(%x: !list) -> !list {
  %0 = rabbet.neg %x : !list
  return %0 : !list
}

// -----

// A thread reads four rows of one column, and writes them as one vector.
// CHECK-LABEL: gpu.func @transpose_0
// CHECK-COUNT-4: memref.load
// CHECK:         vector.store {{.*}} vector<4xf32>
func.func @transpose(%x: tensor<64x128xf32>) -> tensor<128x64xf32> {
  %0 = rabbet.transpose %x {permutation = array<i64: 1, 0>} : tensor<64x128xf32>
  return %0 : tensor<128x64xf32>
}

// -----

// A warp loads its row once, and combines twice by shuffles.
// CHECK-LABEL: gpu.func @softmax_0
// CHECK:          vector.load
// CHECK-NOT:      {{vector.load|scf.for|gpu.barrier}}
// CHECK-COUNT-10: gpu.shuffle xor
// CHECK-NOT:      {{vector.load|scf.for|gpu.barrier}}
// CHECK:          vector.store
func.func @softmax(%x: tensor<512x128xf32>) -> tensor<512x128xf32> {
  %0 = rabbet.softmax %x {axis = 1} : tensor<512x128xf32>
  return %0 : tensor<512x128xf32>
}

// -----

// Too few columns to fill the chip, so the rows are split, and a second launch adds the parts.
// CHECK-LABEL: func.func @columns
// CHECK:         %[[PARTS:.*]] = rabbet.launch @reduce_0({{.*}}) {{.*}} -> tensor<{{[0-9]+}}x32xf32>
// CHECK-NEXT:    rabbet.launch @reduce_0_totals(%[[PARTS]])
func.func @columns(%x: tensor<100000x32xf32>) -> tensor<32xf32> {
  %0 = rabbet.reduce %x {kind = "sum", axes = array<i64: 0>} : tensor<100000x32xf32>
  return %0 : tensor<32xf32>
}

// -----

// CHECK-LABEL: gpu.func @scan_0
// CHECK-COUNT-5: gpu.shuffle up
// CHECK:         gpu.barrier
func.func @scan(%x: tensor<1000xi32>) -> tensor<1000xi32> {
  %0 = rabbet.scan %x {kind = "sum", axis = 0} : tensor<1000xi32>
  return %0 : tensor<1000xi32>
}

// -----

// CHECK-LABEL: rabbet.kernel @sort_0({{.*}}threads = 512
// CHECK:         scf.while
// CHECK:         gpu.barrier
func.func @sort(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %0, %1 = rabbet.sort %x {axis = 0, descending = false} : tensor<1000xf32>
  return %0 : tensor<1000xf32>
}
