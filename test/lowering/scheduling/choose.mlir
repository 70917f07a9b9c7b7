// Each kind of kernel gets its schedule on each target, and that schedule can be emitted.
// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=scheduled arch=x86-64-v3' -o %t.cpu
// RUN: FileCheck %s --check-prefix=CPU < %t.cpu
// RUN: rabbet-opt %t.cpu --split-input-file --rabbet-emit-schedules | FileCheck %s --check-prefix=LOOPS
// RUN: rabbet-opt %s --split-input-file --rabbet-lower='to=scheduled arch=sm_90a' -o %t.gpu
// RUN: FileCheck %s --check-prefix=GPU < %t.gpu
// RUN: rabbet-opt %t.gpu --split-input-file --rabbet-emit-schedules | FileCheck %s --check-prefix=BLOCKS

// CPU: rabbet.target #rabbet.cpu<name = "x86-64-v3", isa = "x86-64-v3", dot = "none", cores = 2, l2_bytes = 524288>
// GPU: rabbet.target #rabbet.gpu<arch = "sm_90a", sms = 132, index_bits = 32>
// CPU: schedule = #rabbet.vector_loops<loops = [1, 2], lanes = 32>
// GPU: schedule = #rabbet.points<lanes = 4>
// LOOPS-LABEL:  func.func @neg_0
// LOOPS:          arith.negf {{.*}} vector<32xf32>
// BLOCKS-LABEL: gpu.func @neg_0
// BLOCKS:         arith.negf {{.*}} vector<4xf32>
func.func @elementwise(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = rabbet.neg %x : tensor<64x64xf32>
  return %0 : tensor<64x64xf32>
}

// -----

// CPU: schedule = #rabbet.transpose_tiles<axis = 0, rows = 32>
// GPU: schedule = #rabbet.patches<axis = 0, lanes = 4>
// LOOPS-LABEL:  func.func @transpose_0
// LOOPS:          vector.shuffle
func.func @transpose(%x: tensor<64x128xf32>) -> tensor<128x64xf32> {
  %0 = rabbet.transpose %x {permutation = [1, 0]} : tensor<64x128xf32>
  return %0 : tensor<128x64xf32>
}

// -----

// CPU: schedule = #rabbet.vector_loops<loops = [1, 2], lanes = 32>
// GPU: schedule = #rabbet.group_reduction<along = true, lanes = 4, threads = 32, split_k = 1>
func.func @rows(%x: tensor<512x128xf32>) -> tensor<512x128xf32> {
  %0 = rabbet.softmax %x {axis = 1} : tensor<512x128xf32>
  return %0 : tensor<512x128xf32>
}

// -----

// CPU: schedule = #rabbet.register_tiles<rows = 6, vectors = 2, lanes = 8>
// GPU: schedule = #rabbet.warp_tiles<tile = [{{[0-9]+, [0-9]+}}, 16], warps =
func.func @product(%a: tensor<96x16xf32>, %b: tensor<16x96xf32>) -> tensor<96x96xf32> {
  %0 = rabbet.matmul %a, %b : tensor<96x16xf32>, tensor<16x96xf32>
  return %0 : tensor<96x96xf32>
}

// -----

// GPU: schedule = #rabbet.warpgroup_tiles<tile = [64, 64], stages = 5, split_k = 1, store_buffers = 2>
// BLOCKS: nvvm.wgmma.mma_async
func.func @halves(%a: tensor<64x64xf16>, %b: tensor<64x64xf16>) -> tensor<64x64xf16> {
  %0 = rabbet.matmul %a, %b : tensor<64x64xf16>
  return %0 : tensor<64x64xf16>
}

// -----

// CPU: schedule = #rabbet.attention_blocks<queries = 480, keys = 256, split_keys = 0>
// GPU: schedule = #rabbet.attention_tiles<warps = 1, queries = 16, keys = 16, split_keys = 0>
// LOOPS-LABEL:  func.func @attention_0
// LOOPS:          vector.fma
!heads = tensor<1x2x16x16xf32>
func.func @attention(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %0 = rabbet.attention %q, %k, %v {scale = 0.25, zero_masked_rows = false} : !heads
  return %0 : !heads
}

// -----

// GPU: schedule = #rabbet.attention_by_rows
!heads = tensor<1x2x16x?xf32, #rabbet.shape<[1, 2, 16, depth]>>
func.func @free_depth(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %0 = rabbet.attention %q, %k, %v {scale = 0.25, zero_masked_rows = false} : !heads
  return %0 : !heads
}

// -----

// CPU: schedule = #rabbet.axis_loops<lanes = 8>
// GPU: schedule = #rabbet.serial_rows
// LOOPS-LABEL:  func.func @scan_0
// LOOPS:          scf.for {{.*}} -> (vector<8xi32>)
// BLOCKS-LABEL: gpu.func @scan_0
// BLOCKS:         scf.for {{.*}} -> (i32)
func.func @short_scan(%x: tensor<10x8xi32>) -> tensor<10x8xi32> {
  %0 = rabbet.scan %x {kind = "sum", axis = 0} : tensor<10x8xi32>
  return %0 : tensor<10x8xi32>
}

// -----

// GPU: schedule = #rabbet.block_scan<threads = 128>
func.func @long_scan(%x: tensor<100xi32>) -> tensor<100xi32> {
  %0 = rabbet.scan %x {kind = "sum", axis = 0} : tensor<100xi32>
  return %0 : tensor<100xi32>
}

// -----

// GPU: schedule = #rabbet.bitonic_sort<threads = 64>
func.func @sort(%x: tensor<100xf32>) -> tensor<100xf32> {
  %0, %1 = rabbet.sort %x {axis = 0, descending = false} : tensor<100xf32>
  return %0 : tensor<100xf32>
}

// -----

// GPU: schedule = #rabbet.owned_scatter<owners = 4>
// BLOCKS-LABEL: gpu.func @scatter_
// BLOCKS-NOT:     atomic
// BLOCKS:         gpu.return
func.func @scatter(%x: tensor<64xf32>, %u: tensor<4xf32>, %i: tensor<4xi64>) -> tensor<64xf32> {
  %0 = rabbet.scatter %x, %u, %i {kind = "sum", batch_dims = 0} : tensor<64xf32>, tensor<4xf32>, tensor<4xi64>
  return %0 : tensor<64xf32>
}
